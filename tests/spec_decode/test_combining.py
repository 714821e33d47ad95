"""Several proposers in one tree."""

import random

import pytest
from pydantic import BaseModel

import forerun
from forerun import LLM, ConfigError, SamplingParams
from forerun.core.attention.tree import Tree
from forerun.core.spec_decode.merging import Calibration, Candidates
from oracles import specforge_eagle3, zlab_dflash
from support import PROMPT, WHOLE, Oracle, baseline, greedy, ids, plugin, read_trace, run, tiny


class Fixed(forerun.Proposer):
    class Options(BaseModel):
        tokens: list[int]
        confidence: float = 0.5

    def propose(self, proposal):
        chains = [self.options.tokens[:limit] for limit in proposal.limits]
        return forerun.Draft.from_lists(chains, None, [[self.options.confidence] * len(chain) for chain in chains])


class Broken(forerun.Proposer):
    def observe(self, observation):
        raise RuntimeError("out of order")


PLUGINS = [plugin(fixed=Fixed, oracle=Oracle, broken=Broken)]


def answer(count=60):
    return baseline(tiny(), PROMPT, count)[0]


def paths(line):
    found = []
    for token, parent in zip(line["draft"], line["parents"], strict=True):
        found.append((*(found[parent] if parent >= 0 else ()), token))
    return found


def traced(tmp_path, config, params=None, model=None):
    settings = {"speculative_config": config, "plugins": PLUGINS, "trace": tmp_path / "trace"}
    result = run(model or tiny(), params or greedy(60), **settings)
    return result, read_trace(tmp_path / "trace")


def test_the_tree_is_the_union_with_shared_beginnings_once_and_the_likeliest_kept(tmp_path):
    members = [{"method": "fixed", "tokens": [1, 2, 3], "confidence": 0.6}, {"method": "fixed", "tokens": [1, 4]}]
    _, lines = traced(tmp_path, {"method": members, "num_speculative_tokens": 9})
    assert sorted(paths(lines[0])) == [(1,), (1, 2), (1, 2, 3), (1, 4)]
    _, lines = traced(tmp_path, {"method": members, "num_speculative_tokens": 2})
    assert paths(lines[0]) == [(1,), (1, 2)]


def test_a_boastful_proposer_loses_its_rows_to_one_that_is_right_and_each_token_names_its_source(tmp_path):
    boaster = {"method": "fixed", "tokens": [0, 0, 0], "confidence": 0.99}
    result, lines = traced(tmp_path, {"method": [boaster, "oracle"], "answers": answer(), "num_speculative_tokens": 3})
    assert lines[0]["draft"] == [0, 0, 0] and lines[-3]["accepted"] == 3
    output = result.outputs[0]
    assert output.token_ids == answer() and result.speculation.accepted_by == {"oracle": result.speculation.accepted}
    assert output.drafted_by == [None, *(one for line in lines for one in [*["oracle"] * line["accepted"], None])]


@pytest.mark.parametrize("stated", [lambda p: p, lambda p: p**3, lambda p: 0.5 + p / 2], ids=["true", "shy", "bold"])
def test_chances_come_to_match_how_often_a_node_is_right(stated):
    rng, candidates, errors = random.Random(0), Candidates(Calibration(1)), []
    for _ in range(3000):
        chance = rng.uniform(0.1, 0.9)
        candidates.merge([(0, Tree((1,), (-1,), (stated(chance),)))])
        errors.append(abs(candidates.nodes[0].chance - chance))
        candidates.grade([int(rng.random() < chance)])
    assert sum(errors[1000:]) / 2000 < 0.08


def test_one_members_failure_leaves_the_others_their_drafts(tmp_path):
    result, _ = traced(tmp_path, {"method": ["broken", {"method": "oracle", "answers": answer()}], **WHOLE})
    assert result.speculation.proposer_faults == 1 and result.speculation.tokens_per_pass > 4.5


def test_an_entry_has_limits_of_its_own_and_a_repeated_method_a_number(tmp_path):
    late = {"method": "oracle", "num_speculative_tokens": 1}
    config = {"method": [{"method": "oracle", "max_model_len": 30}, late], "answers": answer(), **WHOLE}
    result, lines = traced(tmp_path, config)
    assert {line["accepted"] for line in lines if line["position"] < 25} == {4}
    assert {line["accepted"] for line in lines if 30 <= line["position"] < 65} == {1}
    assert result.speculation.accepted_by.keys() == {"oracle", "oracle#2"}


def test_heads_in_a_team_draft_what_their_authors_code_does_whoever_was_accepted(tmp_path):
    model, members, predictors = tiny("qwen3", num_hidden_layers=8), [], []
    for name, build, taps, options in (("e", specforge_eagle3, (2, 4, 5), {}), ("d", zlab_dflash, (2, 6), {"size": 3})):
        (tmp_path / name).mkdir()
        predictors.append(build(tmp_path / name, model, taps, **options))
        members.append({"model": tmp_path / name, "num_speculative_tokens": 3})
    text = PROMPT + baseline(model, PROMPT, 60)[0]
    members.append({"method": "oracle", "answers": text[len(PROMPT) :], "right": None, "num_speculative_tokens": 7})
    result, lines = traced(tmp_path, {"method": members, "num_speculative_tokens": 13}, model=model)
    assert result.outputs[0].token_ids == text[len(PROMPT) :] and max(line["accepted"] for line in lines) > 4
    for line in (line for line in lines if line["position"] < 50):
        for predict in predictors:
            draft = []
            while len(draft) < 3:
                draft.append(int(predict(text[: line["position"] + 1], [*draft, 0])[-1].argmax()))
            assert tuple(draft) in paths(line)


def test_the_default_is_suffix_and_recycle_and_drafts_chains_for_an_acceptor_that_needs_them(tmp_path):
    params = SamplingParams(seed=0, temperature=0.2, max_tokens=100)
    result, lines = traced(tmp_path, WHOLE, params)
    assert result.speculation.accepted_by.keys() == {"suffix", "recycle"}
    assert any(line["parents"].count(-1) > 1 for line in lines)
    chained, lines = traced(tmp_path, WHOLE | {"rejection_sample_method": "block"}, params)
    assert all(line["parents"] == list(range(-1, len(line["draft"]) - 1)) for line in lines)
    assert chained.outputs == result.outputs and chained.speculation.accepted > 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": []}, "empty list"),
        ({"method": ["suffix", "none"]}, "cannot be combined"),
        ({"method": ["suffix", "suffix"]}, "twice with the same options"),
        ({"method": ["suffix", "recycel"]}, "did you mean 'recycle'"),
        ({"method": ["suffix", 3]}, "a name, or a table"),
        ({"method": [{"prompt_lookup_max": 3}]}, "a name, or a table"),
        ({"method": [{"method": ["suffix"]}]}, "valid string"),
        ({"method": [{"method": "ngram", "acceptance": "greedy"}]}, "unknown option 'acceptance'"),
        ({"method": ["suffix", "recycle"], "prompt_lookup_max": 3}, "option of proposer 'ngram'"),
        ({"method": [{"method": "ngram", "prompt_lookup_max": 2}], "prompt_lookup_max": 3}, "also set in each entry"),
        ({"method": ["ngram", "filler"], "rejection_sample_method": "block"}, "together draft trees"),
        ({"method": "suffix", "rejection_sample_method": "block"}, "drafts trees"),
        (
            {"method": ["ngram", {"model": tiny(), "draft_sample_method": "probabilistic"}], "acceptance": "rejection"},
            "cannot judge in a merged tree",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_list_that_cannot_be_honoured_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny(), speculative_config=config).generate(ids())
