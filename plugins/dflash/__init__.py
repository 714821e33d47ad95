"""The proposers that draft a block at once: `dflash` (Chen et al., arXiv 2602.06036), with DFlash2, and `dspark`."""

from typing import Any

from torch import Tensor

import forerun
from forerun.plugins.dflash.block import BlockProposer
from forerun.plugins.dflash.dspark import DSpark
from forerun.plugins.dflash.layouts import Layout
from forerun.plugins.dflash.random_heads import random_dflash2
from forerun.plugins.dflash.trainer import DFlashTrainer


class DFlash(BlockProposer):
    """Drafts a whole block in one pass of a DFlash or DFlash2 head, which attends to the target's hidden states."""

    method = "dflash"

    class Options(BlockProposer.Options):
        """The options of the `dflash` proposer."""

    @classmethod
    def options_to_check(cls, setup: forerun.CheckSetup) -> list[dict[str, Any]]:
        sampled = {"draft_sample_method": "probabilistic"}
        return [{}, sampled, sampled | {"model": random_dflash2(setup)}]

    def _load_chooser(self, head: forerun.HeadLoader, layout: Layout) -> None:
        if not layout.dflash2:
            return
        self._top_k = self._shortlist_size(head, "selector_top_k", layout.selector_top_k)
        rank = layout.selector_rank
        self._project = head.linear("candidate_selector.hidden_projection", head.decoder.hidden_size, rank)
        # z-lab's code saves the codebooks with this suffix, and its published heads lack it.
        suffix = ".weight" * head.has("candidate_selector.predecessor_codebook.weight")
        self._predecessors = head.table(f"candidate_selector.predecessor_codebook{suffix}", rank)
        self._successors = head.table(f"candidate_selector.successor_codebook{suffix}", rank)

    def draft(self, frontier: forerun.Frontier, state: None) -> forerun.Draft:
        states, logits = self._run_block(frontier)
        if self._layout.dflash2:
            return self._select(frontier, states[:, self._first :], logits)
        if self.needs.probs:
            return self._chain(frontier, [self._choose(frontier, logits[:, one], one) for one in range(frontier.width)])
        tokens, confidence = self._output.best(logits)
        return forerun.Draft(tokens, frontier.limits, confidence=confidence)

    def _select(self, frontier: forerun.Frontier, states: Tensor, logits: Tensor) -> forerun.Draft:
        """DFlash2's selector: among each slot's likeliest tokens, favour those that go with the one before."""
        shortlists, chances = self._output.top(logits, self._top_k)
        own, covered = logits.gather(2, shortlists), chances.sum(2)
        successors = self._successors(self._output.tokens(shortlists)).float() * self._project(states)[:, :, None]
        tokens, steps = frontier.last_tokens, []
        for depth in range(frontier.width):
            scores = own[:, depth] + (successors[:, depth] * self._predecessors(tokens)[:, None]).sum(2)
            tokens, chances, probs = self._choose(frontier, scores, depth, shortlists[:, depth])
            steps.append((tokens, chances * covered[:, depth], probs))
        return self._chain(frontier, steps)


@forerun.hookimpl
def register_proposers(register: forerun.Register) -> None:
    register("dflash", DFlash)
    register("dspark", DSpark)


@forerun.hookimpl
def register_trainers(register: forerun.Register) -> None:
    register("dflash", DFlashTrainer)
