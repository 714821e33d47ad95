"""The two proposers that draft from what has been seen."""

import random
import types

import pytest
import torch

import forerun
from forerun import LLM, ConfigError, SamplingParams
from forerun.plugins.recycle import Recycle, english
from forerun.plugins.recycle.table import Table
from forerun.plugins.suffix.index import END, Index
from support import PROMPT, WHOLE, forcing, greedy, ids, logits_of, plugin, read_trace, run, tiny

SUFFIX = {"method": "suffix", **WHOLE}
TEXT = list(range(20, 50))


def match_length(tokens, place, ending):
    length = 0
    while length < min(place, len(ending)) and tokens[place - 1 - length] == ending[-1 - length]:
        length += 1
    return length


def test_the_index_finds_true_matches_and_the_longest_even_after_its_ring_has_wrapped():
    rng = random.Random(0)
    for _ in range(30):
        index, tokens, alphabet = Index(100), [], rng.choice([4, 12, 50_000])
        for _ in range(40):
            start = rng.randrange(len(tokens) + 1)
            more = tokens[start : start + 9] + [rng.randrange(alphabet) for _ in range(3)]
            index.extend(more), tokens.extend(more)
            kept, ending = tokens[index.oldest - 1 :], tokens[-15:-3]
            found = {place - index.oldest: length for place, length in index.matches(ending).items()}
            assert len(kept) <= 127 and all(length == match_length(kept, at, ending) for at, length in found.items())
            assert max(found.values(), default=0) == len(ending)
            assert all(index.at(place + index.oldest) == kept[place] for place in found)
    assert index.at(index.count) == END


def drafts(tmp_path, config, prompt, reply):
    params = greedy(len(reply), logits_processors=[forcing(reply)])
    run(tiny(), params, ids(prompt), speculative_config=config, trace=tmp_path / "trace")
    return [(line["draft"], line["parents"]) for line in read_trace(tmp_path / "trace")]


def test_suffix_prefers_the_longer_match_and_then_the_commoner_sequel(tmp_path):
    config = SUFFIX | {"num_speculative_tokens": 1}
    assert drafts(tmp_path, config, [1, 2, 3, 4, 0, 3, 5, 0, 3, 5, 1, 2], [3, 0, 0])[0][0] == [4]
    assert drafts(tmp_path, config, [3, 5, 0, 3, 5, 1, 3, 4, 2], [3, 0, 0])[0][0] == [5]
    tokens, parents = drafts(tmp_path, SUFFIX, [1, 3, 4, 0, 1, 3, 5, 2, 1], [3] + [0] * 9)[0]
    assert {token for token, parent in zip(tokens, parents, strict=True) if parent == -1} == {4, 5}


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 8),
        ({"suffix_decoding_max_tree_depth": 3}, 3),
        ({"suffix_decoding_max_spec_factor": 0.5}, 2),
        ({"suffix_decoding_min_token_prob": 0.9}, 0),
    ],
)
def test_vllms_suffix_options_limit_the_draft(tmp_path, options, size):
    config = SUFFIX | {"num_speculative_tokens": 8, **options}
    assert drafts(tmp_path, config, TEXT + TEXT[:3], TEXT[3:])[0][0] == TEXT[4 : 4 + size]


def accepted_by_turn(replies, config, **settings):
    llm = LLM(tiny(), speculative_config=config, **settings)
    params = [greedy(len(reply), logits_processors=[forcing(reply)]) for reply in replies]
    return [llm.generate(ids([1]), one)[0].speculation.accepted for one in params]


def test_earlier_replies_are_drafted_from_unless_history_is_not_shared_or_they_have_been_dropped():
    other = list(range(2, 20))
    assert accepted_by_turn([TEXT, other, TEXT], SUFFIX)[2] > 20
    assert accepted_by_turn([TEXT, TEXT], SUFFIX, share_history=False) == [0, 0]
    for kept, recalled in ((0, False), (1, False), (2, True)):
        config = SUFFIX | {"suffix_decoding_max_cached_requests": kept}
        assert (accepted_by_turn([TEXT, other, TEXT], config)[2] > 0) == recalled
    with pytest.raises(ConfigError, match="needs share_history"):
        LLM(tiny(), speculative_config=config, share_history=False)


@pytest.mark.parametrize("shared", [False, True])
def test_without_shared_history_no_draft_depends_on_another_request(tmp_path, shared):
    llm = LLM(tiny(), speculative_config={"method": "recycle", **WHOLE}, share_history=shared, trace=tmp_path / "trace")
    first, second = (llm.generate(ids(), greedy(40))[0].speculation for _ in range(2))
    assert second.tokens_per_pass > first.tokens_per_pass if shared else second == first


def test_recycle_drafts_the_targets_favourites_from_rows_that_were_rejected(tmp_path):
    # The filler's token 0 is verified and rejected. When the text later reaches a 0, its row has been kept.
    config = {"method": [{"method": "filler", "max_model_len": len(PROMPT) + 2}, "recycle"], **WHOLE}
    reply = [30, 31, 0, *[32] * 9]
    tokens, parents = drafts(tmp_path, config | {"num_speculative_tokens": 1}, PROMPT, reply)[2]
    assert (tokens, parents) == ([int(logits_of(tiny(), [*PROMPT, 30, 0])[-1].argmax())], [-1])


def test_after_a_new_token_recycle_drafts_what_followed_other_new_ones(tmp_path):
    config = {"method": "recycle", **WHOLE, "num_speculative_tokens": 1}
    tokens, _ = drafts(tmp_path, config, PROMPT, [30, 31, *[32] * 9])[1]
    assert tokens == [int(logits_of(tiny(), [*PROMPT, 30])[-1].argmax())]


def test_recycle_drafts_what_would_have_followed_a_rejected_sibling():
    target = types.SimpleNamespace(encode=lambda text: None)
    recycle = Recycle(forerun.Setup(Recycle.Options(), target, None, 1, torch.device("cpu"), False, None))
    recycle.add(types.SimpleNamespace(slot=0))
    # The draft 7 was a close second to the 8 that came, and 9 would have followed it.
    done = forerun.Round(1, (7,), (-1,), (), None, (((8, 0.5), (7, 0.4)), ((9, 0.3),)))
    recycle.observe(forerun.Observation((forerun.Span("a", 0, 0, 0, (1, 2), 8, None, done),)))
    assert recycle.propose(forerun.Proposal((0,), (1,), (2,), (8,), (0.0,), True, None)).tokens.tolist() == [[9]]


def test_common_english_is_spelt_in_any_tokenizer_that_has_words():
    words = {" the": [1], " such": [2], " as": [3], " a": [4], " Zanzibar": [5]}
    entries = dict(english.entries(lambda text: words.get(text, [0, 0])))
    assert max(entries[2,][1], key=lambda pair: pair[1])[0] == 3 and (5,) not in entries
    assert all(0 not in context and sum(dict(mean).values()) < 1.03 for context, (_, mean) in entries.items())
    assert not list(english.entries(lambda text: list(text.encode()))) and not list(english.entries(lambda text: None))


def test_likeliest_tokens_are_the_targets_for_every_row_of_a_tree():
    rounds = []

    class Watcher(forerun.Proposer):
        needs = forerun.Needs(likeliest=3, trees=True)

        def observe(self, observation):
            rounds.extend(span.round for span in observation.spans if span.round)

        def propose(self, proposal):
            return proposal.grow([0] * len(proposal.slots), lambda _: [(5, 0.5, 0), (6, 0.3, 0)])

    params = SamplingParams(seed=0, temperature=2, max_tokens=12)
    result = run(tiny(), params, speculative_config={"method": "w", **WHOLE}, plugins=[plugin(w=Watcher)])
    assert (rounds[0].draft, rounds[0].parents) == ((5, 6, 5, 6), (-1, -1, 0, 0))
    for done in rounds:
        texts = [(PROMPT + result.outputs[0].token_ids)[: done.position + 1]]
        for token, parent in zip(done.draft, done.parents, strict=True):
            texts.append([*texts[parent + 1], token])
        for text, likeliest in zip(texts, done.likeliest, strict=True):
            best = logits_of(tiny(), text)[-1].softmax(0).topk(3)
            torch.testing.assert_close(torch.tensor(likeliest).T, torch.stack([best.indices.float(), best.values]))


def test_the_recycling_table_is_bounded_keeps_what_is_in_use_and_averages():
    table = Table(100)
    for token in range(10, 5000):
        table.learn((token, token, token), ((1, 1.0),))
        table.learn((0,), ((token % 2, 1.0),))
        assert len(table) <= 100
    assert table.get((10,)) is None and dict(table.get((0,))[1]) == pytest.approx({0: 0.5, 1: 0.5}, abs=0.02)
