"""Takes a pass's tokens into a completion, singly, until the first stop of any sort. Every figure derives from here."""

from forerun.core.api.observer import Round
from forerun.core.api.outputs import FinishReason, TokenLogprobs
from forerun.core.logits.processors import processor_failure
from forerun.core.scheduler.chunk_output import Outcome
from forerun.core.scheduler.counters import Tally
from forerun.core.scheduler.request import Completion


def finish(completion: Completion, reason: FinishReason, stop: str | int | None = None) -> None:
    completion.finish_reason, completion.stop_reason = reason, stop
    completion.text.close()


def _take(completion: Completion, token: int, logprobs: TokenLogprobs | None) -> None:
    request, params = completion.request, completion.request.params
    completion.tokens.append(token)
    if logprobs is not None:
        completion.logprobs.append(logprobs)
        completion.cumulative_logprob += logprobs[token].logprob
    may_stop = completion.generated > params.min_tokens
    if may_stop and token in request.stop_ids:
        if params.include_stop_str_in_output:
            completion.text.push(token, may_stop=False)
        finish(completion, "stop", token if token in params.stop_token_ids else None)
    elif (stop := completion.text.push(token, may_stop)) is not None:
        finish(completion, "stop", stop)
    elif completion.generated == request.max_tokens:
        finish(completion, "length")


def commit(outcome: Outcome, total: Tally) -> Round | None:
    """Returns the record of a decode pass. A failure is left in the request's `error`."""
    chunk, completion, request = outcome.chunk, outcome.chunk.completion, outcome.chunk.completion.request
    if request.prompt_logprobs is not None:
        request.prompt_logprobs += outcome.prompt_logprobs
    before, error = len(completion.tokens), outcome.error
    for index, token in enumerate(outcome.tokens):
        _take(completion, token, outcome.logprobs[index] if outcome.logprobs else None)
        if completion.finish_reason:
            break
        try:
            completion.processors.commit(token)
        except Exception as failure:
            error = processor_failure(failure)
            break
    if error and not (completion.finish_reason or request.error):
        request.error, request.error_is_own = error, outcome.error_is_own
    completion.computed = len(completion.tokens) - 1 if chunk.samples else chunk.start + chunk.count
    emitted = len(completion.tokens) - before
    path = outcome.path[:emitted]
    proposers = [outcome.draft.proposers[node] for node in path]
    completion.drafted_by += [*proposers, *[None] * (emitted - len(path))]
    if not (chunk.decoding and emitted):
        return None
    for tally in (request.tally, total):
        tally.add_pass(outcome.draft.depths, proposers, emitted)
    return Round(chunk.start, outcome.draft.tokens, outcome.draft.parents, path, None)
