"""The `dspark` proposer: a DFlash block, whose logits are corrected from left to right by the token before."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

import forerun
from forerun.plugins.dflash.block import BlockProposer
from forerun.plugins.dflash.layouts import Layout
from forerun.plugins.dflash.random_heads import random_dspark


class _MarkovHead:
    """A low-rank bias on a slot's logits: for all of them, or with `shortlist` only for some."""

    def __init__(self, head: forerun.HeadLoader, module: str, layout: Layout, shortlist: bool) -> None:
        width, rank = head.decoder.hidden_size, layout.markov_rank
        self._kind, self._scale = layout.markov_head_type, layout.logit_scale
        self.embed = head.table(f"{module}.markov_w1.weight", rank)
        if shortlist:
            self._rows = head.table(f"{module}.markov_w2.weight", rank, by_logit=True)
        else:
            self._output = head.output(f"{module}.markov_w2", inputs=rank)
        if self._kind == "gated":
            self._mix = head.linear(f"{module}.gate_proj", width + rank, rank, bias=True)
        elif self._kind == "rnn":
            self._mix = head.linear(f"{module}.joint_proj", width + 2 * rank, 3 * rank, bias=True)

    def advance(self, previous: Tensor, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """From the last token's embedding and a slot's state, make the bias's factor and the next slot's `memory`."""
        latent = previous
        if self._kind == "gated":
            latent = self._mix(torch.cat([state, previous], 1)).sigmoid() * previous
        elif self._kind == "rnn":
            kept, fresh, out = self._mix(torch.cat([memory, previous, state], 1)).chunk(3, 1)
            memory, latent = torch.lerp(fresh.tanh(), memory, kept.sigmoid()), out.tanh()
        return latent if self._scale == 1 else latent * self._scale, memory

    def bias(self, latent: Tensor, among: Tensor | None) -> Tensor:
        return self._output.logits(latent) if among is None else (self._rows(among).float() * latent[:, None]).sum(2)


class DSpark(BlockProposer):
    """Drafts a block in one pass of a DSpark head, which links its tokens and says how sure it is of each."""

    method = "dspark"

    class Options(BlockProposer.Options):
        """The options of the `dspark` proposer."""

        dspark_draft_topk: PositiveInt | None = Field(
            default=None, description="Choose each token among this many of its slot's likeliest, which is cheaper."
        )

    @classmethod
    def options_to_check(cls, setup: forerun.CheckSetup) -> list[dict[str, Any]]:
        head = {"model": random_dspark(setup)}
        return [head, head | {"draft_sample_method": "probabilistic", "dspark_draft_topk": 8}]

    def _load_chooser(self, head: forerun.HeadLoader, layout: Layout) -> None:
        # SpecForge once saved both parts inside a `logit_head`.
        prefix = "logit_head." * any(name.startswith("logit_head.") for name in head.tensor_names)
        top_k = self.options.dspark_draft_topk or layout.dspark_draft_topk
        self._top_k = top_k and self._shortlist_size(head, "dspark_draft_topk", top_k)
        self._markov = _MarkovHead(head, f"{prefix}markov_head", layout, bool(top_k)) if layout.markov_rank else None
        self._confidence = None
        if layout.enable_confidence_head:
            inputs = head.decoder.hidden_size + layout.markov_rank * layout.confidence_head_with_markov
            self._confidence = head.linear(f"{prefix}confidence_head.proj", inputs, 1, bias=True)

    def draft(self, frontier: forerun.Frontier, state: None) -> forerun.Draft:
        states, logits = self._run_block(frontier)
        shortlists = self._output.top(logits, self._top_k)[0] if self._top_k else None
        logits = logits if shortlists is None else logits.gather(2, shortlists)
        tokens, memory = frontier.last_tokens, states.new_zeros(len(states), self._layout.markov_rank)
        if self._markov and self._first:  # in training, the memory starts at the anchor even if that gives no token
            memory = self._markov.advance(self._markov.embed(tokens), states[:, 0], memory)[1]
        steps: list[tuple[Tensor, Tensor, Tensor | None]] = []
        for depth in range(frontier.width):
            scores, features = logits[:, depth], states[:, self._first + depth]
            among = None if shortlists is None else shortlists[:, depth]
            if self._markov:
                # A bias for the whole vocabulary reads a large matrix again for each token.
                if depth and among is None and not frontier.promising(torch.stack([step[1] for step in steps], 1)):
                    break
                previous = self._markov.embed(tokens)
                latent, memory = self._markov.advance(previous, features, memory)
                scores = scores + self._markov.bias(latent, among)
                features = torch.cat([features, previous], 1) if self._layout.confidence_head_with_markov else features
            tokens, chances, probs = self._choose(frontier, scores, depth, among)
            confidence = self._confidence(features)[:, 0].float().sigmoid() if self._confidence else chances
            steps.append((tokens, confidence, probs))
        return self._chain(frontier, steps)
