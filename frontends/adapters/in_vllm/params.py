"""Turns vLLM's sampling parameters into those that proposers are shown."""

from typing import Any

from forerun.core.api.params import SamplingParams
from forerun.core.errors import RequestError
from forerun.core.scheduler.counters import Faults

# The fields that shape a reply, and mean the same in both.
_SHARED = """temperature top_k top_p min_p repetition_penalty frequency_penalty presence_penalty logit_bias
    allowed_token_ids bad_words seed min_tokens max_tokens stop stop_token_ids ignore_eos"""


class ParamsReader:
    """Reads each request's parameters. vLLM has already accepted the request, so nothing can be refused here."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._faults = Faults()

    def read(self, theirs: Any) -> SamplingParams:
        if theirs is None:
            return SamplingParams()
        try:
            return self._checked({name: getattr(theirs, name) for name in _SHARED.split()}, theirs.extra_args)
        except RequestError as error:
            self._faults.report("a request's proposers are shown default parameters in place of its own", error)
            return SamplingParams()

    def _checked(self, shared: dict[str, Any], extra_args: Any) -> SamplingParams:
        """vLLM has no field for a prediction, so it comes among the `extra_args`."""
        others = dict(extra_args or {})
        prediction = others.pop("prediction", None)
        params = SamplingParams(**shared, prediction=prediction, extra_args=others or None)
        if isinstance(params.prediction, tuple) and not all(0 <= one < self._vocab_size for one in params.prediction):
            raise RequestError(f"prediction has an id outside the vocabulary; ids run from 0 to {self._vocab_size - 1}")
        return params
