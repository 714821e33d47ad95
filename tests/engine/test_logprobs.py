import pytest
import torch

from forerun import LLM, SamplingParams
from support import PROMPT, baseline, greedy, ids, logits_of, oracle, run, tiny


def assert_row(row, token, values, top):
    best = values.topk(top).indices.tolist()
    assert list(row) == list(dict.fromkeys([token, *best]))
    for one, entry in row.items():
        assert entry.logprob == pytest.approx(float(values[one]), abs=1e-4)
        assert entry.rank == int((values >= values[one]).sum())


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
@pytest.mark.parametrize("top", [0, 4])
def test_accepted_drafts_carry_the_targets_own_logprobs_in_every_mode(mode, top):
    params = SamplingParams(seed=3, temperature=1.5, top_k=12, logit_bias={7: 2}, logprobs=top, prompt_logprobs=top)
    answer = run(tiny(), params).outputs[0].token_ids
    result = run(tiny(), params, logprobs_mode=mode, max_num_batched_tokens=5, **oracle(answer, right=2))
    [output], raw = result.outputs, logits_of(tiny(), PROMPT + answer)
    assert output.token_ids == answer and result.speculation.accepted >= 8

    processed = (raw + 2 * (torch.arange(64) == 7)) / 1.5
    processed[processed < processed.topk(12).values[:, -1:]] = -torch.inf
    values = processed if mode.startswith("processed") else raw
    if mode.endswith("logprobs"):
        values, raw = values.log_softmax(1), raw.log_softmax(1)
    for row, token, expected in zip(output.logprobs, answer, values[len(PROMPT) - 1 : -1], strict=True):
        assert_row(row, token, expected, top)
    assert output.cumulative_logprob == sum(
        row[token].logprob for row, token in zip(output.logprobs, answer, strict=True)
    )
    assert result.prompt_logprobs[0] is None
    for row, token, expected in zip(result.prompt_logprobs[1:], PROMPT[1:], raw[: len(PROMPT) - 1], strict=True):
        assert_row(row, token, expected, top)


def test_none_zero_and_several_alternatives_share_a_batch():
    with LLM(tiny(), **oracle(baseline(tiny(), PROMPT, 10)[0])) as llm:
        none, zero, three = llm.generate([ids()] * 3, [greedy(10, logprobs=top) for top in (None, 0, 3)])
    assert none.outputs[0].logprobs is none.outputs[0].cumulative_logprob is none.prompt_logprobs is None
    assert [list(row) for row in zero.outputs[0].logprobs] == [[token] for token in zero.outputs[0].token_ids]
    assert [len(row) for row in three.outputs[0].logprobs] == [3] * 10


def test_long_prompts_are_scored_whole_though_only_some_rows_fit_a_step():
    model, prompt = tiny(max_position_embeddings=400), (PROMPT * 40)[:300]
    expected = logits_of(model, prompt).log_softmax(1)[range(299), prompt[1:]].tolist()
    for result in LLM(model).generate([ids(prompt)] * 2, greedy(2, prompt_logprobs=0, n=2)):
        scores = [row[token].logprob for row, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
        assert scores == pytest.approx(expected, abs=1e-3)


def test_a_prompt_of_one_token_has_one_empty_row_and_tokens_are_decoded(text_model):
    result = run(text_model, greedy(1, prompt_logprobs=2), "a")
    assert result.prompt_logprobs == [None]
    result = run(text_model, greedy(1, prompt_logprobs=0), "ab")
    assert [entry.decoded_token for entry in result.prompt_logprobs[1].values()] == ["b"]
