"""vLLM's sampling parameters mean what they mean there, and docs/vllm/sampling.md says which."""

import re

import pytest
import torch

from forerun import LLM, RequestError, SamplingParams, StructuredOutputsParams
from support import PLAIN, PROMPT, ROOT, baseline, greedy, ids, oracle, run, tiny

# Each field of vLLM 0.36.0's two classes and a few older ones, with a value that asks for something.
SAMPLING = {
    **dict.fromkeys(
        ["n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs", "stream_interval", "best_of"],
        2,
    ),
    **dict.fromkeys(["prompt_logprob_start", "thinking_token_budget", "routed_experts_prompt_start"], 2),
    **dict.fromkeys(
        ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"], 0.5
    ),
    **dict.fromkeys(["watermarking", "ignore_eos", "flat_logprobs", "include_stop_str_in_output", "skip_clone"], True),
    **dict.fromkeys(["skip_reading_prefix_cache", "use_beam_search"], True),
    **dict.fromkeys(["detokenize", "skip_special_tokens", "spaces_between_special_tokens"], False),
    **{name: [1] for name in ["stop_token_ids", "logprob_token_ids", "allowed_token_ids", "trace_decode_token_ids"]},
    **{name: ["a"] for name in ("stop", "bad_words")},
    **{name: {"regex": "a"} for name in ("structured_outputs", "guided_decoding", "extra_args")},
    "prompt_logprob_token_ids": [[1]],
    "output_kind": 1,
    "truncate_prompt_tokens": 2,
    "logit_bias": {"1": 2},
    "repetition_detection": {"max_pattern_size": 2, "min_count": 2},
}
FORMS = {"json": {}, "json_object": True, "regex": "a", "choice": ["a"], "grammar": 'root ::= "a"'}
OPTIONS = {"disable_any_whitespace": True, "disable_additional_properties": True, "whitespace_pattern": " ?"}
OPTIONS["structural_tag"] = "{}"


def test_the_table_says_what_becomes_of_every_field():
    rows = re.findall(r"(?m)^\| (`.*?) \| (\w+) \|", (ROOT / "docs/vllm/sampling.md").read_text())
    table = {name: fate for names, fate in rows for name in re.findall(r"`(\w+)`", names)}
    assert table.keys() == {*SAMPLING, *FORMS, *OPTIONS}
    for name, fate in table.items():
        make = SamplingParams if name in SAMPLING else StructuredOutputsParams
        beside = {"json_object": True} if name in OPTIONS else {}
        given = beside | {name: (SAMPLING | FORMS | OPTIONS)[name]}
        if fate == "refused":
            with pytest.raises(RequestError, match=f"'{name}' is not supported; "):
                make(**given)
        else:
            made = make(**given)
            assert fate == "accepted" or made != make.model_construct(**beside)
        if name not in (*FORMS, "max_tokens"):
            assert make(**beside | {name: None}) == make(**beside)


def test_a_seed_of_minus_one_is_no_seed_and_a_top_p_of_zero_is_greedy():
    llm = LLM(tiny(), speculative_config=PLAIN)
    assert len({tuple(llm.generate(ids(), SamplingParams(seed=-1))[0].outputs[0].token_ids) for _ in range(4)}) == 4
    assert llm.generate(ids(), SamplingParams(top_p=0))[0].outputs[0].token_ids == baseline(tiny(), PROMPT, 16)[0]


def test_only_allowed_tokens_are_generated_whatever_is_drafted():
    allowed = [3, 17, 18, 40, 41, 63]
    others = torch.tensor([token not in allowed for token in range(64)])
    expected = baseline(tiny(), PROMPT, 20, lambda _, logits: logits.masked_fill(others, -torch.inf))[0]
    result = run(tiny(), greedy(allowed_token_ids=allowed), **oracle(expected, right=None, trees=True))
    assert result.outputs[0].token_ids == expected and result.speculation.accepted > 0
    for bad, message in (([], "at least 1"), ([64], "outside the vocabulary")):
        with pytest.raises(RequestError, match=message):
            run(tiny(), greedy(allowed_token_ids=bad))


def test_minus_one_logprobs_is_the_whole_vocabulary():
    params = greedy(1, logprobs=-1, prompt_logprobs=-1)
    result = run(tiny(), params, max_logprobs=64)
    row, expected = result.outputs[0].logprobs[0], baseline(tiny(), PROMPT, 1)[1][0].log_softmax(0)
    assert [row[token].logprob for token in range(64)] == pytest.approx(expected.tolist(), abs=1e-4)
    assert len(result.prompt_logprobs[1]) == 64
    with pytest.raises(RequestError, match="max_logprobs"):
        run(tiny(), params)


def test_without_detokenize_there_are_ids_and_no_text(text_model):
    silent, spoken = LLM(text_model, speculative_config=PLAIN).generate(["a"] * 2, [greedy(detokenize=False), greedy()])
    assert silent.outputs[0].token_ids == spoken.outputs[0].token_ids
    assert silent.outputs[0].text == "" != spoken.outputs[0].text
    with pytest.raises(RequestError, match="detokenize"):
        greedy(detokenize=False, stop="a")


def test_a_clone_changes_alone():
    params = SamplingParams.from_optional(temperature=None, logit_bias={1: 2})
    clone = params.clone()
    clone.logit_bias[1], clone.top_k = 3, 4
    assert params == SamplingParams(logit_bias={1: 2}) and params.model_fields_set == {"logit_bias"}


MANY = range(20_000)


@pytest.mark.parametrize(
    "values",
    [
        *({name: [None for _ in MANY]} for name in ("stop", "bad_words", "stop_token_ids", "allowed_token_ids")),
        {"logit_bias": {f"x{index}": "y" for index in MANY}},
        {"structured_outputs": {"choice": list(MANY)}},
        {"structured_outputs": {f"x{index}": 1 for index in MANY}},
    ],
    ids=lambda values: next(iter(values)),
)
def test_a_long_list_of_bad_items_costs_one_error(values):
    with pytest.raises(RequestError, match=next(iter(values))) as caught:
        SamplingParams(**values)
    assert len(str(caught.value)) < 500
