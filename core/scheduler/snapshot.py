"""Turns a request's state into results, in a time that does not grow with its prompt or its replies."""

from collections.abc import Callable
from typing import Any

from forerun.core.api.outputs import CompletionOutput, Deferred, RequestOutput, RequestStateStats
from forerun.core.api.params import RequestOutputKind
from forerun.core.scheduler.request import Completion, Progress, Request


class Snapshot:
    """A request between two steps. It keeps the lengths of the request's lists, so any thread can read it later."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.finished = request.finished
        self._completions = request.completions.copy()
        self._progress = request.progress.copy()
        self._scored = len(request.prompt_logprobs or ())
        self._speculation = request.counters.snapshot(request.lossless)
        self._error = request.error
        self._metrics = RequestStateStats(
            queued_ts=request.queued_ts,
            scheduled_ts=request.scheduled_ts,
            first_token_ts=request.first_token_ts,
            last_token_ts=request.last_token_ts,
            num_prompt_tokens=request.prompt_length,
            num_generation_tokens=request.generated,
        )

    def result(self, last_read: "Snapshot | None" = None) -> RequestOutput:
        """Return everything so far or, if the request asks for deltas, what is new since `last_read`."""
        request = self.request
        since = last_read if request.params.output_kind is RequestOutputKind.DELTA else None
        before = since._progress if since else [Progress()] * len(self._progress)
        scored = since._scored if since else 0
        ids, scores = request.prompt_ids, request.prompt_logprobs

        def outputs(completions: list[Completion]) -> list[CompletionOutput]:
            return list(map(self._output, completions, before, self._progress))

        return RequestOutput(
            request_id=request.id,
            prompt=request.prompt,
            prompt_token_ids=ids and self._slice(ids, 0, len(ids)),
            prompt_logprobs=self._slice(scores, scored, self._scored) if scores and scored < self._scored else None,
            outputs=self._slice(self._completions, 0, len(self._completions), outputs),
            speculation=self._speculation,
            finished=self.finished,
            error=self._error,
            error_is_own=bool(self._error) and request.error_is_own,
            num_cached_tokens=request.cached_tokens or 0,
            metrics=self._metrics,
        )

    def _output(self, completion: Completion, before: Progress, now: Progress) -> CompletionOutput:
        scored = self.request.params.logprobs is not None
        prompt = self.request.prompt_length
        return CompletionOutput(
            index=completion.choice,
            text=self._slice(completion.text.pieces, before.pieces, now.pieces, "".join),
            token_ids=self._slice(completion.tokens, prompt + before.generated, prompt + now.generated),
            logprobs=self._slice(completion.logprobs, before.generated, now.generated) if scored else None,
            cumulative_logprob=now.cumulative_logprob if scored else None,
            finish_reason=now.finish_reason,
            stop_reason=now.stop_reason,
            drafted_by=self._slice(completion.drafted_by, before.generated, now.generated),
        )

    def _slice(self, source: list[Any], start: int, end: int, convert: Callable[[Any], Any] | None = None) -> Any:
        """A last result is copied at once, so that whoever keeps it does not keep the request's lists."""
        deferred = Deferred(source, start, end, convert)
        return deferred.value() if self.finished else deferred
