"""A model that is split over ranks gives the bits of one that is whole."""

import inspect
import itertools

import psutil
import pytest
import torch

import forerun
from forerun import LLM, ConfigError, SamplingParams
from forerun.core.config.settings import load_settings
from forerun.core.engine.assembly import _Builder
from forerun.core.engine.engine import engine_on
from forerun.core.models.shard import divide_heads, divide_outputs
from forerun.core.registry.plugin_set import load_target
from forerun.core.registry.registry import Registry
from forerun.kernels.cpu import CpuKernels
from mtp_heads import with_inner_head
from oracles import specforge_eagle3, speculators_dspark, zlab_dflash
from support import PLAIN, PROMPT, Branching, build, drain, greedy, ids, plugin, read_trace, tiny

LIMITS = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "kv_cache_tokens": 96, "warm_up": False}


class OnTheTarget(Branching):
    """Drafts trees with the target itself."""

    Options = forerun.Proposer.Options

    def __init__(self, setup):
        self.model = setup.target
        self.needs = forerun.Needs(kv_layers=self.model.kv_layers, trees=True)


def loaded(model, ranks):
    return load_target(load_settings(None, {"model": model, "device": "cpu", "tensor_parallel_size": ranks, **LIMITS}))


def outcome(target, config, trace, **settings):
    """The results and the drafts of requests that are batched and chunked, and share a prefix."""
    predicted = {"prediction": list(range(64))} if config["method"] == "prediction" else {}
    requests = [
        (ids(PROMPT * 2), greedy(16, seed=0, logprobs=3, prompt_logprobs=2, **predicted)),
        (
            {"prompt_embeds": target.model.embed(torch.tensor(PROMPT[:5]))},
            SamplingParams(seed=1, max_tokens=5, logprobs=1),
        ),
        (ids(PROMPT * 3), SamplingParams(seed=2, n=2, top_p=0.9, presence_penalty=0.5, max_tokens=8, logprobs=0)),
    ]
    settings = LIMITS | {"model": "m", "speculative_config": config, "trace": trace} | settings
    with engine_on(target, load_settings(None, settings), [plugin(on_the_target=OnTheTarget)]) as engine:
        for number, request in enumerate(requests):
            engine.add_request(str(number), *request)
        results = drain(engine)
        assert engine.stats.speculation.proposer_faults == 0 and not any(one.error for one in results.values())
        assert (engine.stats.speculation.drafted > 0) == (config != PLAIN)
    return {name: (one.outputs, one.prompt_logprobs) for name, one in results.items()}, read_trace(trace)


@pytest.fixture(scope="module")
def targets():
    """One model on one rank and on two. Engines share them, as starting a rank takes seconds."""
    yield loaded(tiny("qwen3"), 1), (split := loaded(tiny("qwen3"), 2))
    split.split.ranks.close()


def drafting(name, folder):
    method, _, variant = name.partition(", ")
    if method == "none":
        return PLAIN
    options = {"ngram": {"prompt_lookup_min": 1}, "draft_model": {"model": tiny("qwen3", 1)}}.get(method, {})
    if method == "eagle3":
        specforge_eagle3(folder, tiny("qwen3"), (0, 1, 2))
        options = {"model": folder, "layer_ids": [0, 1, 2], "draft_tensor_parallel_size": 2}
    elif method == "dflash":
        zlab_dflash(folder, tiny("qwen3"), (1, 2), dflash_config={"target_layer_ids": [0, 1]}, num_target_layers=2)
        options = {"model": folder}
    elif method == "dspark":
        speculators_dspark(folder, tiny("qwen3"), (1, 2))
        options = {"model": folder}
    elif method == "mtp":
        with_inner_head(folder, "qwen3")
        options = {"model": folder, "draft_vocab_size": 24}
    variants = {"trees": {"tree_top_k": 2}, "sampled": {"draft_sample_method": "probabilistic"}}
    return {"method": method, "num_speculative_tokens": 3, **options, **variants.get(variant, {})}


BUILT_IN = sorted(name for name, one in Registry().registered["proposer"].items() if one.package == "forerun")
BUILT_IN = [name for name in BUILT_IN if name not in ("forced", "self_draft")]  # they need a tokenizer, and one rank


@pytest.mark.parametrize("name", ["none", *BUILT_IN, "draft_model, sampled", "eagle3, trees", "on_the_target"])
def test_two_ranks_give_one_ranks_tokens_logprobs_and_drafts(targets, name, tmp_path):
    config = drafting(name, tmp_path)
    whole, split = (outcome(target, config, tmp_path / "trace") for target in targets)
    assert split == whole
    assert split[0] == outcome(targets[0], PLAIN, tmp_path / "trace")[0]


@pytest.mark.parametrize("name", ["none", "dflash", "on_the_target"])
def test_two_ranks_give_the_same_when_steps_overlap(targets, name, tmp_path, monkeypatch):
    config, (whole, split) = drafting(name, tmp_path), targets
    expected, _ = outcome(whole, PLAIN, tmp_path / "trace")
    # The CPU's kernels and gloo claim to be capturable, so steps are padded and queued ahead as on a GPU.
    monkeypatch.setattr(CpuKernels, "capturable", True)
    monkeypatch.setattr(split.split.ranks, "capturable", True)
    monkeypatch.setattr(_Builder, "_overlaps", True)
    overlapped = outcome(split, config, tmp_path / "trace", warm_up=name == "dflash")
    assert overlapped == outcome(whole, config, tmp_path / "trace") and overlapped[0] == expected


def numbers_in_layers(target):
    runs = [one.run for block in target.model.causal_lm._stack._blocks for one in block]
    parts = [part for run in runs for part in inspect.getclosurevars(run).nonlocals.values()]
    return sum(part.outputs * part.inputs for part in parts if hasattr(part, "outputs"))


def test_rank_0_holds_half_of_each_matrix_and_of_the_cache(targets):
    """The other rank holds the rest, or the bits would differ."""
    whole, split = targets
    matrices = [one for one in tiny("qwen3").model.layers.parameters() if one.ndim == 2]
    assert numbers_in_layers(whole) == sum(one.numel() for one in matrices) == 2 * numbers_in_layers(split)
    assert split.split._head.outputs == 32 and split.model.kv_layers == whole.model.kv_layers
    with engine_on(split, load_settings(None, {"model": "m", "speculative_config": PLAIN, **LIMITS})) as engine:
        assert [shape.heads for shape in engine._core.runner.kv.shapes] == [1, 1]


@pytest.mark.parametrize(
    ("family", "heads", "ranks", "dtype", "overrides"),
    [
        ("llama", (9, 3), 2, torch.bfloat16, {"tie_word_embeddings": True, "vocab_size": 601, "hidden_size": 45}),
        ("qwen2", (15, 5), 2, torch.float16, {"intermediate_size": 531}),
        ("mistral", (6, 2), 3, torch.float32, {"sliding_window": 5}),
    ],
)
def test_heads_and_widths_that_do_not_divide_keep_the_bits(family, heads, ranks, dtype, overrides, tmp_path):
    model = build(family, num_attention_heads=heads[0], num_key_value_heads=heads[1], **overrides).to(dtype)
    config = {"method": "on_the_target", "num_speculative_tokens": 5}
    before = psutil.Process().children()
    whole, split = loaded(model, 1), loaded(model, ranks)
    assert outcome(split, config, tmp_path / "trace") == outcome(whole, config, tmp_path / "trace")
    states = torch.randn(2, 3, model.config.hidden_size)
    assert torch.equal(split.model.head(states), whole.model.head(states))
    assert 0.6 < ranks * numbers_in_layers(split) / numbers_in_layers(whole) < 1.2
    others = [child for child in psutil.Process().children() if child not in before]
    del split  # with no engine to close them, the ranks end when their model is dropped
    assert len(others) == ranks - 1 and not any(one.is_running() for one in others)


def test_every_output_has_one_rank_and_every_query_head_is_beside_its_keys():
    for kv_heads, group in itertools.product(range(1, 9), range(1, 8)):
        for ranks in range(1, kv_heads * group + 1):
            queries, keys = divide_heads(kv_heads * group, kv_heads, ranks)
            assert list(itertools.chain(*queries)) == list(range(kv_heads * group)) and len(queries) == ranks
            for own, kept in zip(queries, keys, strict=True):
                assert [head // group for head in own] == sorted([*kept] * (len(own) // len(kept))) != []
    for count, ranks in itertools.product([8, 45, 576, 4099, 151936], range(1, 9)):
        parts = divide_outputs(count, ranks)
        assert list(itertools.chain(*parts)) == list(range(count))
        assert all(0 < len(part) <= count / ranks * 1.07 + 1 for part in parts)


@pytest.mark.parametrize(
    ("family", "ranks", "message"),
    [
        ("gemma2", 2, "cannot be split; set it to 1"),
        ("llama", 5, "attention head.*enough for 4; lower it"),
    ],
)
def test_what_cannot_be_split_is_refused(family, ranks, message):
    with pytest.raises(ConfigError, match=f"'tensor_parallel_size'.*{message}"):
        LLM(tiny(family), tensor_parallel_size=ranks)
