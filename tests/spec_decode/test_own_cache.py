"""`Proposer.kv_cache`, against transformers."""

import random
from types import SimpleNamespace

import pytest
import torch
from hybrids import hybrid

import forerun
from forerun import LLM
from support import PROMPT, greedy, ids, logits_of, plugin, tiny


def engine(drafter, calls, **settings):
    """An engine whose proposer runs `drafter` on each token twice, and notes (tokens, logits, rows run) in `calls`."""
    rng = random.Random(0)

    class Doubling(forerun.Proposer):
        def __init__(self, setup):
            self.model, self.texts, self.rows = setup.load_model(drafter), {}, 0
            self.needs = forerun.Needs(kv_layers=self.model.kv_layers, lookahead=2)

        def add(self, admission):
            self.texts[admission.slot] = []

        def observe(self, observation):
            for span in observation.spans:
                self.texts[span.slot] += [token for token in span.new_tokens for _ in range(2)]

        def run(self, places, tokens, rows):
            self.rows += len(tokens)
            return self.model.run(places, tokens, rows)

        def propose(self, proposal):
            counted = SimpleNamespace(run=self.run, max_context=self.model.max_context, vocab_size=64)
            sequences = {}
            for slot in proposal.slots:
                settled = self.texts[slot][: self.kv_cache.max_length - 8]
                if len(calls) % 7 == 6:
                    settled[rng.randrange(len(settled))] = 0
                sequences[slot] = settled, rng.choices(range(64), k=rng.randrange(9))
            self.rows = 0
            found = self.kv_cache.run(counted, sequences, last=3)
            for (settled, tentative), logits in zip(sequences.values(), found, strict=True):
                calls.append((settled + tentative, logits, self.rows))
            return forerun.Draft.from_lists([] for _ in proposal.slots)

    config = {"method": "doubling", "num_speculative_tokens": 2}
    return LLM(tiny(), speculative_config=config, plugins=[plugin(doubling=Doubling)], **settings)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("settings", [{}, {"kv_cache_tokens": 96, "max_num_batched_tokens": 11}])
def test_logits_are_transformers_through_changes_chunks_and_a_lack_of_pages(family, settings):
    drafter, calls = tiny(seed=1) if family == "llama" else hybrid(family), []
    with engine(drafter, calls, **settings) as llm:
        results = llm.generate([ids(PROMPT * 2), ids(PROMPT * 2 + [1, 2]), ids([7])], greedy(8))
    assert len(calls) > 12 and not any(result.speculation.proposer_faults for result in results)
    for tokens, logits, _ in calls:
        torch.testing.assert_close(logits, logits_of(drafter, tokens)[-3:], atol=2e-3, rtol=0)


@pytest.mark.parametrize(("caching", "salt", "shared"), [(True, "a", True), (True, "b", False), (False, "a", False)])
def test_only_new_tokens_are_run_and_pages_are_shared_as_the_targets_are(caching, salt, shared):
    calls = []
    with engine(tiny(seed=1), calls, enable_prefix_caching=caching) as llm:
        llm.generate([ids(PROMPT * 4) | {"cache_salt": "a"}], greedy(4))
        llm.generate([ids(PROMPT * 4) | {"cache_salt": salt}], greedy(3))
    (first, _, first_rows), (_, _, next_rows), (again, logits, rows) = calls
    assert first_rows == len(first) and next_rows <= 2 + 8
    assert rows == len(again) - 64 * shared
    torch.testing.assert_close(logits, logits_of(tiny(seed=1), again)[-3:], atol=2e-3, rtol=0)
