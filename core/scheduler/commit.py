"""Appends a pass's tokens to their completions one at a time, up to the first stop. Every count comes from here."""

from collections.abc import Sequence

from forerun.core.api.observer import Round
from forerun.core.api.outputs import FinishReason, TokenLogprobs
from forerun.core.logits.processors import processor_failure
from forerun.core.scheduler.chunk_output import ChunkOutput
from forerun.core.scheduler.counters import SpecDecodeCounters
from forerun.core.scheduler.request import Completion


def finish(completion: Completion, reason: FinishReason, stop: str | int | None = None) -> None:
    completion.finish_reason, completion.stop_reason = reason, stop
    completion.text.close()


def _append(completion: Completion, token: int, logprobs: TokenLogprobs | None) -> None:
    request = completion.request
    params = request.params
    completion.tokens.append(token)
    if logprobs is not None:
        completion.logprobs.append(logprobs)
        completion.cumulative_logprob += logprobs[token].logprob
    may_stop = completion.generated > params.min_tokens
    if (may_stop and token in request.stop_ids) or completion.processors.ends_form(token):
        if params.include_stop_str_in_output:
            completion.text.push(token, may_stop=False)
        finish(completion, "stop", token if token in params.stop_token_ids else None)
    elif (stop := completion.text.push(token, may_stop)) is not None:
        finish(completion, "stop", stop)
    elif completion.generated == request.max_tokens:
        finish(completion, "stop" if completion.processors.finishes_form(token) else "length")


def commit(outputs: Sequence[ChunkOutput], total: SpecDecodeCounters) -> None:
    """Commit each output, and set its `round`. A failure is left in the request's `error`."""
    for output in outputs:
        _commit_chunk(output, output.chunk.completion, total)


def _commit_chunk(output: ChunkOutput, completion: Completion, total: SpecDecodeCounters) -> None:
    chunk, request = output.chunk, completion.request
    if request.prompt_logprobs is not None:
        request.prompt_logprobs += output.prompt_logprobs
    before = len(completion.tokens)
    for index, token in enumerate(output.tokens):
        _append(completion, token, output.logprobs[index] if output.logprobs else None)
        if completion.finish_reason:
            break
        try:
            completion.processors.commit(token)
        except Exception as failure:
            output.error = processor_failure(failure)
            break
    if output.error and not (completion.finish_reason or request.error):
        request.error, request.error_is_own = output.error, output.error_is_own
    completion.computed = len(completion.tokens) - 1 if chunk.samples else chunk.start + chunk.count
    emitted = len(completion.tokens) - before
    path = output.path[:emitted]
    proposers = [output.draft.proposers[node] for node in path]
    completion.drafted_by += [*proposers, *[None] * (emitted - len(path))]
    if chunk.decoding and emitted:
        output.round = Round(chunk.start, output.draft.tokens, output.draft.parents, path, None)
        for counters in (request.counters, total):
            counters.add_pass(output.draft.depths, proposers, emitted)
