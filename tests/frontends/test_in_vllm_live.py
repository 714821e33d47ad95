"""The adapter in the engine of whichever vLLM can be imported. tests/vllm_on_cpu.sh provides one."""

import importlib.util
import json
import math
import os
import random
import string
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from support import TESTS, baseline, build, byte_tokenizer, save

if not (VLLM := importlib.util.find_spec("vllm")):
    pytest.skip("vLLM is not installed; tests/vllm_on_cpu.sh runs these", allow_module_level=True)

SPECULATORS = Path(VLLM.origin).parent / "v1/worker/gpu/spec_decode"
REGISTERS = (SPECULATORS / "speculator_config.py").exists()  # from 0.34
GIVES_PARAMS = REGISTERS and "new_req_data" in (SPECULATORS / "speculator.py").read_text()  # from 0.35
NODES, CONTEXT = 3, 96
LENGTHS = [
    (50, 30),
    (28, 40),
    (25, 45),
    (1, 9),
    (9, 1),
    (80, 16),
]  # of prompt and reply; the last fills the context
METHOD = {"method": "forerun", "num_speculative_tokens": NODES}
WRONG_CONFIGS = {
    "did you mean 'suffix'": METHOD | {"speculator_options": {"method": "sufix"}},
    "move it into 'speculator_options'": METHOD | {"prompt_lookup_max": 3},
    "'suffix_decoding_max_tree_depth' does not reach": METHOD | {"suffix_decoding_max_tree_depth": 5},
    "has no draft model": METHOD | {"model": "forerun.VllmProposer"},
    "needs 'num_speculative_tokens'": {"method": "forerun"},
}
SAMPLED = {
    "temperature": 0.7,
    "presence_penalty": 0.5,
    "seed": 3,
    "max_tokens": 6,
    "stop": ["no such text"],
    "ignore_eos": True,
}

since_034 = pytest.mark.skipif(not REGISTERS, reason="vLLM has only custom_class")
since_035 = pytest.mark.skipif(not GIVES_PARAMS, reason="vLLM shows a speculator no sampling parameters")


def choosing(options):
    if REGISTERS:
        return {"speculative_config": METHOD | {"speculator_options": options}}
    return {
        "speculative_config": METHOD | {"method": "custom_class", "model": "forerun.VllmProposer"},
        "additional_config": {"forerun": {"speculative_config": options}},
    }


def in_vllm(folder, model, batches, wrong_configs=(), **engine):
    (folder / "spy-1.dist-info").mkdir()
    (folder / "spy-1.dist-info/METADATA").write_text("Name: spy\nVersion: 1\n")
    (folder / "spy-1.dist-info/entry_points.txt").write_text("[forerun]\nspy = vllm_driver\n")
    engine |= {
        "model": save(folder / "model", model, byte_tokenizer()),
        "dtype": "float32",
        "enforce_eager": True,
        "max_model_len": CONTEXT,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 32,  # so that prompts are read in pieces
        "block_size": 32,
        "num_gpu_blocks_override": 6,  # so that requests are preempted
        "kv_cache_memory_bytes": 2**24,
        "gpu_memory_utilization": 0.1,
    }
    job = {"engine": engine, "batches": batches, "wrong_configs": list(wrong_configs)}
    (folder / "job.json").write_text(json.dumps(job))
    private = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    paths = os.pathsep.join([str(folder), str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, TESTS / "vllm_driver.py", folder / "job.json"]
    done = subprocess.run(command, env=os.environ | private | {"PYTHONPATH": paths}, capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert done.returncode == 0 and "costs only its drafts" not in said, said[-6000:]
    return json.loads((folder / "job.out").read_text())


@dataclass
class Stay:
    """What the spy saw of a request, from when it was given a slot."""

    admission: dict
    tokens: list = field(default_factory=list)
    steps: list = field(default_factory=list)  # each is the number of tokens drafted right, and of those then committed
    right: int | None = None
    removed: bool = False


def stays(log):
    """Those since the proposer was last started, which leaves out vLLM's warm-up."""
    every, slots = [], {}
    for event in map(json.loads, log.read_text().splitlines()):
        call, stay = event["call"], slots.get(event["slot"])
        if call == "start":
            every, slots = [], {}
        elif call == "add":
            assert stay is None
            every.append(slots.setdefault(event["slot"], Stay(event)))
        elif call == "remove":
            slots.pop(event["slot"]).removed = True
        elif call == "propose":
            stay.right = event["right"]
        else:
            stay.tokens += event["tokens"]
            stay.steps += [(stay.right, len(event["tokens"]))] * (stay.right is not None)
            stay.right = None
    return every


@pytest.fixture(scope="module")
def model():
    return build(vocab_size=257, hidden_size=128, head_dim=32)


@pytest.fixture(scope="module")
def cases(model):
    """Prompts, with transformers' greedy replies."""
    rng = random.Random(0)
    prompts = [[first, *rng.choices(range(256), k=length - 1)] for first, (length, _) in enumerate(LENGTHS)]
    return [(prompt, baseline(model, prompt, count)[0]) for prompt, (_, count) in zip(prompts, LENGTHS, strict=True)]


def greedily(prompt, reply, **params):
    return prompt, {"temperature": 0, "max_tokens": len(reply), "ignore_eos": True} | params


def spying(folder, cases):
    texts = [prompt + reply for prompt, reply in cases]
    return choosing({"method": "spy", "texts": texts, "log": str(folder / "log")})


@pytest.fixture(scope="module")
def watched(tmp_path_factory, model, cases):
    """The results of the greedy requests, a sampled one and the predicted ones, and the stays of the first two."""
    folder = tmp_path_factory.mktemp("vllm")
    batches = [[greedily(*case) for case in cases], [([200, 201], SAMPLED)]]
    prompt, reply = cases[0]
    for prediction in (reply, [-5, 999], 3.5):
        batches.append([greedily(prompt, reply, extra_args={"prediction": prediction, "spy_silent": True, "other": 1})])
    letters = byte_tokenizer().encode(string.ascii_letters)  # so that the reply is a text
    barred = torch.full((257,), -torch.inf).index_fill(0, torch.tensor(letters), 0)
    reply = baseline(model, prompt, len(reply), lambda _, logits: logits + barred)[0]
    extra_args = {"prediction": byte_tokenizer().decode(reply), "spy_silent": True}
    batches.append([greedily(prompt, reply, allowed_token_ids=letters, extra_args=extra_args)])
    result = in_vllm(folder, model, batches, WRONG_CONFIGS.values() if REGISTERS else (), **spying(folder, cases))
    every = stays(folder / "log")
    sampled = next(stay for stay in every if stay.tokens[:1] == [200])
    return result, every[: every.index(sampled)], sampled


def test_replies_equal_transformers_through_chunked_prompts_and_preemption(watched, cases):
    batch = watched[0]["batches"][0]
    assert batch["replies"] == [reply for _, reply in cases] and batch["counts"]["vllm:num_preemptions"]


def test_the_proposer_sees_each_requests_own_tokens_and_what_it_drafts_right_is_accepted(watched, cases):
    seen = [stay for stay in watched[1] if stay.tokens]
    assert {stay.tokens[0] for stay in seen} == set(range(len(cases)))
    for stay in seen:
        prompt, reply = cases[stay.tokens[0]]
        assert stay.removed and stay.tokens[: len(prompt + reply)] == (prompt + reply)[: len(stay.tokens)]
    steps = [step for stay in seen for step in stay.steps]
    assert {right for right, _ in steps} == set(range(NODES + 1))
    assert all(committed > right for right, committed in steps)


@since_034
def test_a_request_keeps_vllms_id_and_its_lengths_when_it_is_resumed(watched, cases):
    ids = watched[0]["batches"][0]["ids"]
    assert len(watched[1]) > len(cases) == len({stay.admission["id"] for stay in watched[1]})
    for stay in watched[1]:
        prompt, reply = cases[ids.index(stay.admission["id"].split("-")[0])]  # vLLM adds a random ending
        assert stay.tokens[: len(prompt)] in ([], prompt)
        assert (stay.admission["prompt_length"], stay.admission["max_length"]) == (len(prompt), len(prompt + reply))


@since_035
def test_the_proposer_is_shown_the_requests_sampling_parameters(watched):
    assert SAMPLED.items() <= watched[2].admission["params"].items()
    assert {stay.admission["params"]["temperature"] for stay in watched[1]} == {0}


@since_035
def test_a_prediction_in_ids_or_text_is_drafted_and_a_wrong_one_harms_nothing(watched, cases):
    batches = watched[0]["batches"]
    assert [batch["replies"] for batch in batches[2:5]] == [[cases[0][1]]] * 3
    totals = [batch["counts"]["vllm:spec_decode_num_drafts"] for batch in batches]
    # The spy is silent, and each pass takes a whole draft and one more token.
    assert totals[2] - totals[1] == totals[5] - totals[4] == math.ceil((len(cases[0][1]) - 1) / (NODES + 1))


@since_034
def test_vllms_config_refuses_what_forerun_cannot_honour(watched):
    for message, refusal in zip(WRONG_CONFIGS, watched[0]["refusals"], strict=True):
        assert message in refusal


@since_034
def test_two_ranks_verify_the_same_drafts_though_the_proposer_draws_at_random(tmp_path, model, cases):
    batches = [[greedily(*case) for case in cases[:2]]]
    [batch] = in_vllm(tmp_path, model, batches, tensor_parallel_size=2, **spying(tmp_path, cases))["batches"]
    assert batch["replies"] == [reply for _, reply in cases[:2]]
    assert batch["counts"]["vllm:spec_decode_num_accepted_tokens"] > 10
