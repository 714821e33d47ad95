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

    def __init__(self) -> None:
        self._faults = Faults()

    def read(self, theirs: Any) -> SamplingParams:
        try:
            return SamplingParams(**{name: getattr(theirs, name) for name in _SHARED.split() if theirs})
        except RequestError as error:
            self._faults.report("a request's proposers are shown default parameters in place of its own", error)
            return SamplingParams()
