"""Proposers that offer themselves for the default, and what a head costs the prefix cache."""

import pytest
import torch

import forerun
from forerun import LLM
from support import PROMPT, baseline, greedy, ids, plugin, tiny


class Willing(forerun.TokenProposer):
    @classmethod
    def volunteers(cls, checkpoint, setup):
        return checkpoint.config["model_type"] == "llama" and "lm_head.weight" in checkpoint.tensor_names

    def guess(self, tokens, limit):
        return baseline(tiny(), tokens, 1)[0]


class Unloadable(Willing):
    def __init__(self, setup):
        raise OSError("no such head")


class Undecided(Willing):
    @classmethod
    def volunteers(cls, checkpoint, setup):
        return checkpoint.config["absent"]


class Sampling(Willing):
    needs = forerun.Needs(probs=True)


class Huge(Willing, forerun.TensorProposer):
    needs = forerun.Needs(kv_layers=(forerun.KVShape(2**20, 2**10, 2**10),))


def drafters(model, config, **classes):
    with LLM(model, speculative_config={"num_speculative_tokens": 8} | config, plugins=[plugin(**classes)]) as llm:
        [result] = llm.generate([ids()], greedy(6))
    assert result.outputs[0].token_ids == baseline(model, PROMPT, 6)[0]
    return {*result.outputs[0].drafted_by}


def test_a_volunteer_joins_only_the_default_and_only_for_its_own_targets(caplog):
    assert "willing" in drafters(tiny(), {}, willing=Willing)
    assert "willing" not in drafters(tiny(), {"method": ["suffix", "recycle"]}, willing=Willing)
    assert "willing" not in drafters(tiny("qwen2"), {}, willing=Willing)
    assert not caplog.text


@pytest.mark.parametrize(
    ("failing", "reason"),
    [(Unloadable, "no such head"), (Undecided, "absent"), (Sampling, "cannot judge"), (Huge, "KV cache")],
)
def test_one_that_cannot_start_or_does_not_fit_costs_one_warning(failing, reason, caplog):
    assert "willing" in drafters(tiny(), {"acceptance": "rejection"}, failing=failing, willing=Willing)
    [record] = caplog.records
    assert "failing" in record.message and reason in record.message


def test_a_plugin_may_have_other_names_as_a_method():
    class Hooks:
        @forerun.hookimpl
        def register_proposers(self, register):
            register("willing", Willing, spellings={("method", "old_name"): {}})

    for method in ("Old-Name", ["suffix", "old_name"]):
        with LLM(tiny(), speculative_config={"method": method, "num_speculative_tokens": 2}, plugins=[Hooks()]) as llm:
            assert "willing" in llm.generate([ids()], greedy(4))[0].outputs[0].drafted_by


class Head(forerun.TensorProposer):
    """It never offers a node, so the budget leaves it idle."""

    needs = forerun.Needs(taps=(1,))

    def draft(self, frontier, state):
        return forerun.Draft(torch.zeros(len(frontier.limits), 1).long(), frontier.limits * 0)


@pytest.mark.parametrize("reply", [1, 13, 1100])
def test_a_head_however_idle_leaves_every_full_page_in_the_prefix_cache(reply):
    model = tiny(max_position_embeddings=1200, num_hidden_layers=1)
    with LLM(model, speculative_config={"method": "head"}, plugins=[plugin(head=Head)]) as llm:
        [first] = llm.generate([ids(PROMPT * 4)], greedy(reply))
        [second] = llm.generate([ids(text := PROMPT * 4 + first.outputs[0].token_ids)], greedy(3))
    assert second.num_cached_tokens == (len(text) - 1) // 16 * 16
    assert first.speculation.proposer_faults == 0
