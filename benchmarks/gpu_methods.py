"""The speculative configs that are timed on a GPU, with random heads of the published shapes."""

import random
from typing import Any

import transformers
from pydantic import BaseModel

import forerun

Method = dict[str, Any]
PLAIN: Method = {"method": "none"}
DEFAULT: Method = {}
TREE: Method = {"method": "filler_tree", "num_speculative_tokens": 16}
_FOUR_PER_PASS = {"acceptance": "synthetic", "synthetic_acceptance_length": 4}


class FillerTree(forerun.Proposer):
    """Drafts a binary tree of arbitrary tokens, at next to no cost."""

    needs = forerun.Needs(trees=True)

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        tokens = [[node % 2 for node in range(limit)] for limit in proposal.limits]
        return forerun.Draft.from_lists(tokens, [[node // 2 - 1 for node in range(len(one))] for one in tokens])


class Foresight(forerun.Proposer):
    """Knows each answer, and drafts some of it. In a tree, wrong nodes come before the right ones and among them."""

    class Options(BaseModel):
        """The options of the `foresight` proposer."""

        answers: dict[str, list[int]]  # by request id
        trees: bool

    def __init__(self, setup: forerun.Setup) -> None:
        super().__init__(setup)
        self.needs = forerun.Needs(trees=self.options.trees)
        self._vocab_size, self._random = setup.target.vocab_size, random.Random(0)
        self._admissions: dict[int, forerun.Admission] = {}

    def add(self, admission: forerun.Admission) -> None:
        self._admissions[admission.slot] = admission

    def _draft(self, slot: int, position: int, limit: int) -> tuple[list[int], list[int]]:
        admission, draw = self._admissions[slot], self._random
        ahead = self.options.answers[admission.request_id][position + 1 - admission.prompt_length :] + [0] * limit
        right, tokens, parents, tip, depth = draw.randint(1, 6), [], [], -1, 0
        for node in range(limit):
            if self.options.trees and (node == 0 or draw.random() < 0.5):
                tokens.append((ahead[depth] + draw.randrange(1, self._vocab_size)) % self._vocab_size)
                parents.append(draw.choice([tip, draw.randrange(-1, node)]))
            else:
                tokens.append((ahead[depth] + (depth >= right)) % self._vocab_size)
                parents.append(tip)
                tip, depth = node, depth + 1
        return tokens, parents

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        drafts = map(self._draft, proposal.slots, proposal.positions, proposal.limits)
        return forerun.Draft.from_lists(*zip(*drafts, strict=True))


class Plugins:
    """Registers the two proposers above."""

    @forerun.hookimpl
    def register_proposers(self, register: forerun.Register) -> None:
        register("filler_tree", FillerTree)
        register("foresight", Foresight)


def chain(nodes: int) -> Method:
    return {"method": "filler", "num_speculative_tokens": nodes}


def _layers(shape: dict[str, Any], count: int) -> dict[str, Any]:
    """Both published heads for Qwen3-8B have layers of the target's own sizes."""
    return {key: value for key, value in shape.items() if key != "model_type"} | {"num_hidden_layers": count}


def eagle3(shape: dict[str, Any], nodes: int, **options: Any) -> Method:
    """One layer, three taps and a vocabulary of 32,000, as in RedHatAI's head for Qwen3-8B."""
    depth, vocabulary = shape["num_hidden_layers"], min(32000, shape["vocab_size"] - 1)
    head = transformers.LlamaConfig(
        **_layers(shape, 1),
        draft_vocab_size=vocabulary,
        norm_before_residual=True,
        bos_token_id=None,
        eos_token_id=None,
    )
    taps = [min(2, depth), depth // 2, max(depth - 3, 0)]
    return {"method": "eagle3", "model": head, "layer_ids": taps, "num_speculative_tokens": nodes, **options}


def dflash(shape: dict[str, Any], nodes: int, **options: Any) -> Method:
    """Five layers, five taps and blocks of 16, with the target's output layer, as in z-lab's head for Qwen3-8B."""
    layers = min(5, shape["num_hidden_layers"])
    head = transformers.Qwen3Config(**_layers(shape, layers), block_size=16, dflash_config={"mask_token_id": 1})
    return {"method": "dflash", "model": head, "num_speculative_tokens": nodes, **options}


def fixed_methods(shape: dict[str, Any], rows: list[int]) -> dict[str, Method]:
    """The methods whose every step is alike. Plain decoding, which the others are compared with, comes first."""
    return {
        "plain": PLAIN,
        "chain of 16": chain(16),
        "tree of 16": TREE,
        "EAGLE3, 3 drafted": eagle3(shape, 3, **_FOUR_PER_PASS),
        "DFlash, 15 drafted": dflash(shape, 15, **_FOUR_PER_PASS),
        "EAGLE3, 5 drafted": eagle3(shape, 5, **_FOUR_PER_PASS),
        "DFlash, 7 drafted": dflash(shape, 7, **_FOUR_PER_PASS),
    } | {f"chain of {count - 1}": chain(count - 1) for count in rows if count > 1}
