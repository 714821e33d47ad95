"""Every call to a proposer's host methods, from the engine or from another stack, goes through here."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from pydantic import ValidationError
from torch import Tensor

from forerun.core.api.observer import Observation, Span
from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import Admission, Arrival, Proposal, Proposer
from forerun.core.api.untrusted import read_draft
from forerun.core.attention.tree import NO_DRAFT, Tree
from forerun.core.errors import RequestError, explain
from forerun.core.scheduler.counters import Faults


class _Request(Protocol):
    """What is needed of a request: its slot, and its committed tokens."""

    slot: int
    tokens: Any


R = TypeVar("R", bound=_Request)
Answer = tuple[Tree, Tensor | None]  # a checked draft, and its distributions if it was sampled


@dataclass(eq=False, kw_only=True)
class GuardedProposer(Generic[R]):
    """Calls a proposer and contains its faults, which cost only the drafts of the requests that met them."""

    proposer: Proposer
    label: str  # its name in results
    name: str  # its name in messages
    vocab_size: int
    max_nodes: int
    max_context: int
    _followed: set[R] = field(default_factory=set)
    _faults: Faults = field(default_factory=Faults)

    def follows(self, request: R) -> bool:
        return request in self._followed

    @property
    def request_keys(self) -> list[str]:
        """The keys that it reads from `extra_args`."""
        return [one.alias or name for name, one in self.proposer.RequestOptions.model_fields.items()]

    def _prepare(self, params: SamplingParams) -> tuple[Any, Any]:
        """Return a request's options for the proposer, and what that has prepared, which is None if it stays out."""
        model, given = self.proposer.RequestOptions, params.extra_args or {}
        try:
            options = model.model_validate({key: given[key] for key in self.request_keys if key in given})
        except ValidationError as error:
            raise RequestError(f"extra_args, for {self.name}: {explain(error, model, 'option')}") from None
        return options, self.proposer.prepare_request(Arrival(params.clone(), options)) if params.speculation else None

    def add(self, request: R, admission: Admission) -> None:
        try:
            if admission.prepared is None:  # another stack does not say when a request arrives
                options, prepared = self._prepare(admission.params)
                if prepared is None:
                    return
                admission = dataclasses.replace(admission, options=options, prepared=prepared)
            self.proposer.add(admission)
            self._followed.add(request)
        except Exception as error:
            self._fault("add", error, [request])
            self.give_up(request)

    def observe(self, requests: Sequence[R], spans: Sequence[Span]) -> None:
        try:
            self._show(spans)
        except Exception as error:
            self._fault("observe", error, requests)
            for request in requests:  # nobody knows what the proposer has now seen of them
                self.give_up(request)

    def ask(
        self,
        limits: Mapping[R, int],
        floors: Sequence[float] = (),
        branching: bool = False,
        drafted: tuple[int, ...] = (),
    ) -> list[Answer]:
        """Return each request's draft, of at most so many nodes."""
        proposal = Proposal(
            slots=tuple(request.slot for request in limits),
            limits=tuple(limits.values()),
            positions=tuple(len(request.tokens) - 1 for request in limits),
            last_tokens=tuple(int(request.tokens[-1]) for request in limits),
            floors=(*floors, *[0.0] * (max(limits.values()) - len(floors))),
            _branching=branching and self.proposer.needs.trees,
            _sample=partial(self._sample, list(limits)),
            _forced=partial(self._forced, list(limits)),
            drafted=drafted,
        )
        try:
            draft = self.proposer.propose(proposal)
            return read_draft(draft, proposal.limits, self.proposer.needs, self.vocab_size, self.label)
        except Exception as error:
            if len(limits) > 1:  # ask for each alone, so that one request cannot cost the others their drafts
                return [self.ask({request: limit}, floors, branching)[0] for request, limit in limits.items()]
            self._fault("propose", error, list(limits))
            return [(NO_DRAFT, None)]

    def release(self, request: R) -> None:
        if self.follows(request):
            self._followed.remove(request)
            try:
                self.proposer.remove(request.slot)
            except Exception as error:
                self._fault("remove", error, [request])

    def give_up(self, request: R) -> None:
        """Let a request go on without this proposer."""
        self.release(request)

    def _show(self, spans: Sequence[Span]) -> None:
        self.proposer.observe(Observation(tuple(spans)))

    def _sample(self, batch: Sequence[R], logits: Tensor, depth: int, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        raise ValueError("only forerun's own engine takes sampled drafts")

    def _forced(self, batch: Sequence[R], row: int, path: Sequence[int]) -> tuple[int, ...]:
        return ()

    def _fault(self, method: str, error: Exception, requests: Sequence[R]) -> None:
        self._faults.report(f"{self.name} failed in {method}(), which costs only its drafts", error)
