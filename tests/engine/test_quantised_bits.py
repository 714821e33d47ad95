"""With quantised weights too, nothing about how a request is run changes one bit of its tokens or logprobs."""

import pytest
import torch

import gguf_files
from forerun import LLM, SamplingParams
from quantised_files import FORMATS, mixed, write
from support import PLAIN, PROMPT, build, greedy, ids, logits_of, oracle

GGUF_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
NEAR = 0.05  # the error that rounded activations may cause, as a share of the logprobs' spread
PROMPTS = [ids(PROMPT * 4), ids(PROMPT[:2]), ids(PROMPT[::-1])]
PARAMS = [
    greedy(12, logprobs=3, prompt_logprobs=0),
    greedy(9, logprobs=1),
    SamplingParams(seed=1, logprobs=2, max_tokens=9),
]


def outcome(llm):
    return [(result.outputs, result.prompt_logprobs) for result in llm.generate(PROMPTS, PARAMS)]


def check(model, reference, ranks=1, **settings):
    """Compare plain solo runs with transformers, and then with runs that are drafted for, batched and chunked."""
    with LLM(model, device="cpu", speculative_config=PLAIN, max_num_seqs=1, **settings) as llm:
        alone = outcome(llm)
    tokens, scored = PROMPTS[0]["prompt_token_ids"], alone[0][1][1:]
    found = torch.tensor([row[token].logprob for row, token in zip(scored, tokens[1:], strict=True)])
    expected = logits_of(reference, tokens).log_softmax(1)[range(len(found)), tokens[1:]]
    assert (found - expected).norm() < NEAR * (expected - expected.mean()).norm()
    answers = {(str(number), 0): outputs[0].token_ids for number, (outputs, _) in enumerate(alone)}
    settings |= {"max_num_batched_tokens": 17, "tensor_parallel_size": ranks}
    with LLM(model, device="cpu", **settings, **oracle(answers, 5, trees=True)) as llm:
        assert outcome(llm) == alone and llm.engine.stats.speculation.accepted > 5


def as_gguf(folder, kind, **sizes):
    model = build(**{"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1} | sizes)
    with torch.no_grad():
        for parameter in (one for one in model.parameters() if one.dim() > 1):
            parameter *= 0.25
    return folder / "model.gguf", gguf_files.write_gguf(folder / "model.gguf", model, kind)


@pytest.mark.parametrize("name", FORMATS)
def test_safetensors(name, tmp_path):
    check(*write(tmp_path, name))


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_gguf(kind, tmp_path):
    check(*as_gguf(tmp_path, kind))


@pytest.mark.parametrize("scheme", ["q8_0", "q4_0"])
def test_rounding_at_load(scheme, tmp_path):
    _, reference = as_gguf(tmp_path, lambda name: "Q8_0" if "embed" in name or "head" in name else scheme.upper())
    check(reference, reference, quantization=scheme)


def test_two_ranks_with_every_kind_of_safetensors(tmp_path):
    """GPTQ, AWQ and FP8 are read into the same few kinds of matrix as these are."""
    format = mixed(
        q_proj="W4A16 act-order",
        k_proj="W4A16 with zero points",
        v_proj="compressed fp8 per block",
        o_proj="compressed fp8",
        gate_proj="compressed mxfp4",
        up_proj="W4A16 in groups of 16",
        down_proj="W8A8",
        embed="W4A16",
    )
    options = {"chosen": lambda name: "_proj.weight" in name or "embed" in name, "tie_word_embeddings": True}
    check(*write(tmp_path, format, "qwen2", **options), ranks=2)


def test_two_ranks_with_every_type_of_gguf(tmp_path):
    kinds = iter(GGUF_TYPES * 2)
    check(*as_gguf(tmp_path, lambda _: next(kinds), num_hidden_layers=2), ranks=2)
