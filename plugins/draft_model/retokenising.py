"""Drafts with a model whose tokenizer is not the target's. The two meet in the text's bytes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

import forerun
from forerun.plugins.draft_model.spelling import Spelling, as_text
from forerun.plugins.draft_model.transcript import Rewriter, Transcript

_HEALED = 3  # of the text's last tokens: so many may turn out to be the start of one longer token
_TENTATIVE = 6  # of the text's last tokens: so many may well change as it grows
_SPARE_PASSES = 2  # a draft takes at most so many passes, and two for each node
_CANDIDATES = 32  # that are looked at, of each kind
_LONG_SPAN = 32  # tokens: more than a pass commits


class _Candidate(NamedTuple):
    """A token that the drafter might write next."""

    chance: float
    replaces: int  # the number of tokens before it whose text it begins with
    token: int
    added: bytes  # nothing, if it only joins those tokens


@dataclass
class _Chain:
    """One request's draft while it grows."""

    limit: int
    passes: int  # that it may still take
    settled: list[int]
    tentative: list[int]
    tail: bytes  # the end of the committed text
    before: bytes  # the target's last token, if it is text and ends `tail`
    text: bytes = b""  # what has been drafted
    surprise: list[float] = field(default_factory=list)  # each byte's share of its token's negative log probability
    nodes: Sequence[int] = ()  # `text` in the target's tokens


class RetokenisingDrafter(forerun.Proposer):
    """Has the drafter continue the request's text, and spells what it writes in the target's tokens."""

    def __init__(self, setup: forerun.Setup, model: forerun.Model, max_nodes: int) -> None:
        super().__init__(setup)
        if self.options.sampled:
            raise forerun.ConfigError(
                f"draft model {model.name!r} has another tokenizer than the target, so it gives no distribution over "
                "the target's tokens; drop draft_sample_method, and it still drafts for sampled requests"
            )
        self._model, self._own, self._target = model, Spelling(model), Spelling(setup.target)
        self._rewriter = Rewriter(self._target, self._own)
        self._in_order = torch.tensor(self._own.in_order, device="cpu")
        self._not_text = torch.ones(model.vocab_size, dtype=torch.bool, device="cpu")
        self._not_text[self._in_order] = False
        self._most_passes = 2 * (setup.num_speculative_tokens or max_nodes) + _SPARE_PASSES
        self._transcripts: dict[int, Transcript] = {}
        self.needs = forerun.Needs(kv_layers=model.kv_layers, lookahead=_TENTATIVE + _SPARE_PASSES, max_nodes=max_nodes)

    @functools.cached_property
    def _context(self) -> int:
        return min(self._model.max_context, self.kv_cache.max_length)

    def add(self, admission: forerun.Admission) -> None:
        window = max(self._context - self._most_passes, self._context // 2, 1)
        prompt_length = admission.prompt_length - admission.embedded
        self._transcripts[admission.slot] = Transcript(self._own, self._rewriter, prompt_length, window)

    def remove(self, slot: int) -> None:
        del self._transcripts[slot]

    def observe(self, observation: forerun.Observation) -> None:
        behind = {}
        for span in observation.spans:
            (transcript := self._transcripts[span.slot]).extend(span.new_tokens)
            # A prompt is read here, or the budget would take its cost for that of a draft.
            if len(span.tokens) > _LONG_SPAN and (settled := transcript.tokens()[:-_TENTATIVE]):
                behind[span.slot] = (settled, ())
        self.kv_cache.run(self._model, behind, last=0)

    def propose(self, proposal: forerun.Proposal) -> forerun.Draft:
        rows = zip(proposal.slots, proposal.limits, proposal.last_tokens, strict=True)
        chains = {slot: self._start(self._transcripts[slot], limit, last) for slot, limit, last in rows}
        growing, last = {slot: one for slot, one in chains.items() if one.tentative}, _HEALED + 1
        while growing:
            sequences = {slot: (one.settled, one.tentative) for slot, one in growing.items()}
            probs = self.kv_cache.run(self._model, sequences, last).softmax(2).cpu()
            pairs = zip(growing.items(), probs, strict=True)
            growing = {slot: one for (slot, one), own in pairs if self._grow(one, own, proposal.floors)}
            last = 1
        drafts = [(one.nodes[: one.limit], self._confidence(one)) for one in chains.values()]
        return forerun.Draft.from_lists([nodes for nodes, _ in drafts], None, [chances for _, chances in drafts])

    def _start(self, transcript: Transcript, limit: int, last_token: int) -> _Chain:
        tokens, before = transcript.tokens(), self._target.pieces[last_token]
        is_text = last_token not in self._target.model.special_tokens and transcript.tail.endswith(before)
        passes = min(2 * limit + _SPARE_PASSES, self._context - len(tokens) + 1)
        return _Chain(limit, passes, tokens[:-_TENTATIVE], tokens[-_TENTATIVE:], transcript.tail, before * is_text)

    def _candidates(self, chain: _Chain, probs: Tensor) -> tuple[list[_Candidate], float]:
        """Return the likeliest ways to go on, best first, and the chance of all ways together.

        The target may have stopped in the middle of what the drafter would write as one token. So given `probs` for
        more rows than the last, tokens that replace the last few compete too, each by the chance of its whole path.
        """
        ending = chain.tentative[1:][::-1][: len(probs) - 1] if chain.before else []
        depth = sum(chain.tail.endswith(self._own.decode(ending[:count][::-1])) for count in range(1, len(ending) + 1))
        found: list[_Candidate] = []
        reach, total = 1.0, 0.0
        for replaces in range(depth, -1, -1):
            row, start = probs[-1 - replaces], self._own.decode(ending[:replaces][::-1])
            tokens = self._in_order[self._own.starting_with(start, longer=replaces == 1)] if replaces else None
            chances = row.masked_fill(self._not_text, 0) if tokens is None else row[tokens]
            best, places = chances.topk(min(_CANDIDATES, len(chances)))
            chosen = places if tokens is None else tokens[places]
            for chance, token in zip(best.tolist(), chosen.tolist(), strict=True):
                if reach * chance > 0:
                    found.append(_Candidate(reach * chance, replaces, token, self._own.pieces[token][len(start) :]))
            total += reach * (1.0 if tokens is None else float(chances.sum()))
            reach *= float(row[ending[replaces - 1]]) if replaces else 1.0
        return sorted(found, reverse=True), total

    def _after(self, before: bytes, text: bytes) -> list[int] | None:
        """Spell `text` in the target's tokens, unless the target would then not have ended a token after `before`."""
        tokens = self._target.encode_start(before + text)
        ends = list(accumulate((len(self._target.pieces[token]) for token in tokens), initial=0))
        return tokens[ends.index(len(before)) :] if len(before) in ends else None

    def _grow(self, chain: _Chain, probs: Tensor, floors: Sequence[float]) -> bool:
        """Add the drafter's next token to a chain, and return whether another is wanted."""
        candidates, total = self._candidates(chain, probs)
        if not candidates:
            return False
        possible = total
        for best in candidates:
            if (nodes := self._after(chain.before, chain.text + best.added)) is not None:
                break
            possible -= best.chance
        else:  # the target has split its text as its own tokenizer would not
            best, possible, chain.before = candidates[0], total, b""
            nodes = self._target.encode_start(chain.text + best.added)
        chain.tentative[len(chain.tentative) - best.replaces :] = [best.token]
        chain.surprise += (math.log(max(possible / best.chance, 1)) / len(best.added) for _ in best.added)
        chain.text, chain.nodes, chain.passes = chain.text + best.added, nodes, chain.passes - 1
        whole = len(nodes) - (bool(nodes) and self._may_grow(self._target.pieces[nodes[-1]]))
        return chain.passes > 0 and whole < chain.limit and math.exp(-sum(chain.surprise)) >= floors[whole]

    def _may_grow(self, piece: bytes) -> bool:
        """Whether the drafter's ending a token after `piece` says little of whether the target would."""
        if not self._target.extends(piece):
            return False
        end = as_text(piece)[-1:]
        return end.isspace() or "\udc80" <= end <= "\udcff" or not self._own.extends(piece)

    def _confidence(self, chain: _Chain) -> list[float]:
        ends = accumulate((len(self._target.pieces[token]) for token in chain.nodes[: chain.limit]), initial=0)
        return [math.exp(-sum(chain.surprise[start:end])) for start, end in pairwise(ends)]
