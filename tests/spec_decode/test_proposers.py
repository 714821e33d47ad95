"""A wrong drafter still gives the right text, so these tests compare the drafts themselves."""

import copy
import random

import pytest

from forerun import LLM, ConfigError, ModelError, SamplingParams
from forerun.plugins.draft_model import DraftModel
from forerun.plugins.ngram.automaton import SuffixAutomaton
from support import (
    PROMPT,
    WHOLE,
    baseline,
    build,
    byte_tokenizer,
    greedy,
    ids,
    logits_of,
    plugin,
    read_trace,
    run,
    save,
    tiny,
)


def search(tokens, shortest, longest):
    """The length of the longest ending that occurs earlier, and the end of its first occurrence."""
    for length in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        for start in range(len(tokens) - length):
            if tokens[start : start + length] == tokens[-length:]:
                return length, start + length
    return 0, len(tokens)


def test_the_ngram_index_agrees_with_a_plain_search():
    rng = random.Random(0)
    for _ in range(200):
        longest, alphabet = rng.choice([1, 2, 3, 5, 50]), rng.randint(1, 4)
        index = SuffixAutomaton(longest)
        for _ in range(50):
            index.append(rng.randrange(alphabet))
            length, end = search(index.tokens, 1, longest)
            assert index.repeat() == (length, end if length else 0)


def traced(tmp_path, model, prompts, params, config, **settings):
    """For each verification: the request's tokens so far, the most that could be drafted, and the trace's line."""
    with LLM(model, speculative_config=config, trace=tmp_path / "trace", **settings) as llm:
        results = llm.generate(prompts, params)
        assert llm.engine.stats.speculation.proposer_faults == 0
        assert llm.engine.stats.preemptions > 0 or "kv_cache_tokens" not in settings
    for line in read_trace(tmp_path / "trace"):
        prompt, result = prompts[int(line["request"])], results[int(line["request"])]
        embedded = len(prompt.get("prompt_embeds", ()))
        tokens = (result.prompt_token_ids or []) + result.outputs[0].token_ids
        known = line["position"] + 1 - embedded
        yield tokens[:known], min(config["num_speculative_tokens"], len(tokens) - known - 1), line


@pytest.mark.parametrize(
    ("options", "shortest", "longest"),
    [
        ({}, 5, 5),
        ({"prompt_lookup_max": 2}, 2, 2),
        ({"prompt_lookup_min": 3}, 3, 3),
        ({"prompt_lookup_min": 1, "prompt_lookup_max": 4}, 1, 4),
    ],
)
def test_ngram_drafts_by_vllms_rule_from_tokens_and_never_from_embedded_positions(tmp_path, options, shortest, longest):
    model = tiny(vocab_size=3)
    prompts = [ids([0, 1, 2, 0, 1] * 5), {"prompt_embeds": model.model.embed_tokens.weight[[1] * 20]}]
    config, drafted = {"method": "ngram", "num_speculative_tokens": 4, **options}, 0
    params = SamplingParams(seed=0, max_tokens=70)
    for tokens, limit, line in traced(tmp_path, model, prompts, params, config, max_num_batched_tokens=10):
        assert line["draft"] == tokens[search(tokens, shortest, longest)[1] :][:limit]
        drafted += len(line["draft"])
    assert drafted > 20


def similar_drafter(family):
    """Close enough to the target that none, some or all of a draft is accepted."""
    model = build(family)
    model.model.layers[1].mlp.down_proj.weight.data *= 0.6
    return model


@pytest.mark.parametrize(
    "settings", [{}, {"max_num_batched_tokens": 4}, {"max_num_batched_tokens": 3}, {"kv_cache_tokens": 80}], ids=str
)
@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_draft_model_drafts_what_transformers_would_whatever_came_before(tmp_path, family, settings):
    drafter, model = similar_drafter(family), tiny(family)
    prompts = [ids(), ids(PROMPT[::-1] * 3), {"prompt_embeds": model.model.embed_tokens.weight[PROMPT]}]
    config, accepted = {"method": "draft_model", "model": drafter, "num_speculative_tokens": 3}, set()
    for tokens, limit, line in traced(tmp_path, model, prompts, greedy(30), config, **settings):
        if count := len(line["draft"]) if settings else limit:
            assert line["draft"] == baseline(drafter, tokens, count)[0]
            accepted.add(line["accepted"])
    assert 0 in accepted and len(accepted) >= 3


@pytest.mark.parametrize("options", [{"max_model_len": 20}, {}])
def test_past_the_drafters_context_a_request_goes_on_without_drafts(tmp_path, options):
    config = {"model": tiny(max_position_embeddings=128 if options else 20), "num_speculative_tokens": 4, **options}
    lines = [line for *_, line in traced(tmp_path, tiny(), [ids(), ids(PROMPT * 3)], greedy(30), config)]
    assert max(line["position"] + len(line["draft"]) for line in lines if line["draft"]) < 20
    assert (
        run(tiny(), greedy(30, logprobs=1), speculative_config=config).outputs
        == run(tiny(), greedy(30, logprobs=1)).outputs
    )


@pytest.mark.parametrize(("target_size", "draft_size"), [(264, 320), (320, 264)])
@pytest.mark.parametrize("method", ["greedy", "probabilistic"])
def test_vocabularies_that_differ_only_in_padding_work_both_ways(tmp_path, target_size, draft_size, method):
    target = save(tmp_path / "target", build(vocab_size=target_size), byte_tokenizer())
    drafter = save(tmp_path / "drafter", build(vocab_size=draft_size), byte_tokenizer())
    params = SamplingParams(seed=0, temperature=3, max_tokens=60, ignore_eos=True)
    result = run(target, params, speculative_config={"model": drafter, "draft_sample_method": method, **WHOLE})
    assert result.outputs == run(target, params).outputs
    assert result.speculation.drafted > 0 == result.speculation.proposer_faults
    assert max(result.outputs[0].token_ids) >= 264 or target_size == 264


def test_a_draft_model_is_rounded_to_8_bits_when_asked_or_when_the_budget_sets_itself():
    model = build(hidden_size=32, intermediate_size=64, head_dim=8).bfloat16()  # rows of whole blocks
    wide = copy.deepcopy(model).float()
    exact, seen = logits_of(wide, PROMPT + baseline(wide, PROMPT, 1)[0]), []

    class Spy(DraftModel):
        def draft(self, frontier, state):
            seen.append(float((state[0] - exact[-1]).abs().max()))
            return super().draft(frontier, state)

    for options, rounded in (({}, 1), (WHOLE, 0), ({"quantization": "none"}, 0), (WHOLE | {"quantization": "int8"}, 1)):
        seen.clear()
        config = {"method": "spy", "model": model, **options}
        assert (
            run(model, greedy(), speculative_config=config, plugins=[plugin(spy=Spy)]).outputs
            == run(model, greedy()).outputs
        )
        assert (seen[0] > 0.01) == rounded and seen[0] < 1
    with pytest.raises(ConfigError, match="needs the cpu kernels"):
        LLM(model, kernels="reference", speculative_config={"model": model, "quantization": "int8"})


def test_a_draft_model_of_another_size_without_a_tokenizer_is_refused(text_model):
    with pytest.raises(ModelError, match="vocabulary of 64 and the target one of 257"):
        LLM(text_model, speculative_config={"model": tiny()})
