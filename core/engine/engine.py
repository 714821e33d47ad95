"""The engine, for programs that own their loop."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch

from forerun.core.api.outputs import EngineStats, FinishReason, RequestOutput
from forerun.core.api.params import SamplingParams
from forerun.core.config.settings import Settings, load_settings
from forerun.core.device import hardware
from forerun.core.engine.assembly import Parts, assemble
from forerun.core.errors import ConfigError, ForerunError, RequestError
from forerun.core.registry.plugin_set import Target
from forerun.core.scheduler.chunk_output import ChunkOutput
from forerun.core.scheduler.commit import commit, finish
from forerun.core.scheduler.input_processor import Prompt
from forerun.core.scheduler.request import NO_SLOT, Request
from forerun.kernels.interface import BLOCK

logger = logging.getLogger("forerun")


@contextmanager
def _own_torch_state() -> Iterator[None]:
    """Keep the caller's autograd and autocast from changing what we compute."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


class _Stopwatch:
    def __init__(self, totals: dict[str, float]) -> None:
        self._totals, self._start = totals, time.perf_counter()

    def lap(self, phase: str) -> float:
        start, self._start = self._start, time.perf_counter()
        self._totals[phase] += self._start - start
        return self._start - start


class Engine:
    """Add requests at any time, and call `step` until they finish. Any thread may call; the calls take turns."""

    def __init__(
        self, model: Any = None, *, config: str | Path | None = None, plugins: Iterable[object] = (), **settings: Any
    ) -> None:
        """`model` is a Hub name, a folder or a transformers model. `plugins` are modules or objects with hooks."""
        self._start(load_settings(config, {"model": model, **settings}), plugins)

    def _start(self, settings: Settings, plugins: Iterable[object], loaded: Target | None = None) -> None:
        with _own_torch_state(), settings.blamed():
            self._open_parts: Parts | None = assemble(settings, plugins, loaded)
        self._requests: dict[str, Request] = {}
        self._lock = threading.RLock()
        self._stepping = False
        self._phases = dict.fromkeys(("schedule", "draft", "prefill", "verify", "commit"), 0.0)

    @property
    def _parts(self) -> Parts:
        if self._open_parts is None:
            raise ForerunError("this engine is closed; make a new one")
        return self._open_parts

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        with self._lock:
            if self._stepping:
                raise ForerunError(
                    "a plugin or processor cannot step, abort, change or close its engine; do so between steps"
                )
            self._stepping = True
            try:
                yield
            finally:
                self._stepping = False

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Queue a request, or raise `RequestError` and change nothing."""
        with self._lock:
            if not isinstance(request_id, str) or request_id in self._requests:
                raise RequestError(f"request id {request_id!r} must be a string that no unfinished request has")
            request = self._parts.input_processor.make_request(
                request_id, prompt, SamplingParams() if params is None else params
            )
            self._requests[request_id] = request
            self._parts.scheduler.waiting += request.completions

    def _checked_ids(self, ids: Any) -> list[int]:
        """Refuses a prompt as `add_request` would, without queueing it."""
        request = self._parts.input_processor.make_request("", {"prompt_token_ids": ids}, SamplingParams(max_tokens=1))
        return request.prompt_ids or []

    def step(self) -> list[RequestOutput]:
        """Run one pass of the model. Returns the results so far of the requests that gained tokens or finished."""
        with self._between_steps(), _own_torch_state(), hardware.current(self._parts.runner.kernels.device):
            parts, speculator, watch = self._parts, self._parts.speculator, _Stopwatch(self._phases)
            if not (chunks := parts.scheduler.schedule(speculator.plan(parts.scheduler.running) if speculator else 0)):
                return []
            watch.lap("schedule")
            drafts = speculator.propose(chunks) if speculator else None
            drafting = watch.lap("draft")
            outputs = parts.runner.verify(chunks, drafts, speculator.likeliest if speculator else 0)
            seconds = watch.lap("verify" if all(chunk.decoding for chunk in chunks) else "prefill")
            passes = [(output, commit(output, parts.total)) for output in outputs]
            parts.observing.show(passes)
            seconds += watch.lap("commit")
            if speculator:
                speculator.record(passes, drafts)
                speculator.time(outputs, seconds, drafting)
                watch.lap("draft")
            if parts.prefix_cache:
                for chunk in chunks:
                    parts.prefix_cache.offer(chunk.completion)
            results = self._settle(outputs)
            watch.lap("commit")
            return results

    def abort(self, request_id: str) -> RequestOutput | None:
        """End a request, and return what it had produced. An unknown or finished id gives None."""
        with self._between_steps():
            request = self._requests.get(request_id)
            return self._end(request, "abort") if request else None

    def replace_head(self, model: Any, *, revision: str | None = None, method: str | None = None) -> None:
        """Draft with another head from the next step on, or raise and keep the old one.

        Requests that are running finish without a head. `method` says which to replace, if there are several.
        """
        with self._between_steps(), _own_torch_state(), hardware.current(self._parts.runner.kernels.device):
            if self._parts.heads is None:
                raise ConfigError("this engine has no head to replace; start it with one as its speculative 'model'")
            self._parts.heads.replace(model, revision, method, self._parts.scheduler.running)

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def _settle(self, outputs: Sequence[ChunkOutput]) -> list[RequestOutput]:
        advanced = [output.chunk.completion for output in outputs if output.chunk.samples]
        for completion in advanced:
            if completion.finish_reason:
                self._parts.scheduler.remove(completion)
        requests = dict.fromkeys(completion.request for completion in advanced)
        return [self._end(one, "error") if one.error or one.finished else one.result() for one in requests]

    def _end(self, request: Request, reason: FinishReason) -> RequestOutput:
        """Forget a request. `reason` is for those of its completions that are still going."""
        for completion in request.completions:
            going = not completion.finish_reason
            if going:
                finish(completion, reason)
            if going or completion.slot != NO_SLOT:
                self._parts.scheduler.remove(completion)
        if request.error:
            logger.warning("request %r failed: %s", request.id, request.error)
        del self._requests[request.id]
        self._parts.observing.finish(request)
        result = request.result()
        request.completions.clear()  # they point back at it, and would hold its embeddings until a garbage collection
        return result

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], /, **template_options: Any) -> Prompt:
        """The prompt that the model's chat template makes of a conversation."""
        with self._lock:
            tokenizer = self._parts.input_processor.tokenizer("a chat")
            text = tokenizer.render_chat(messages, template_options)
            return {"prompt": text, "prompt_token_ids": tokenizer.encode(text, False, self.max_model_len)}

    @property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer, or None."""
        tokenizer = self._parts.input_processor.model.tokenizer
        return tokenizer.wrapped if tokenizer else None

    @property
    def max_model_len(self) -> int:
        return self._parts.input_processor.max_model_len

    @property
    def stats(self) -> EngineStats:
        with self._lock:
            parts, blocks = self._parts, self._parts.runner.kv.blocks
            return EngineStats(
                speculation=parts.total.snapshot(parts.input_processor.lossless),
                acceptor_faults=parts.runner.verifier.faults.count,
                observer_faults=parts.observing.faults.count,
                preemptions=parts.scheduler.preemptions,
                running=len(parts.scheduler.running),
                waiting=len(parts.scheduler.waiting),
                kv_tokens_used=(blocks.pages - blocks.free) * BLOCK,
                kv_tokens_total=blocks.pages * BLOCK,
                kv_bytes_per_token=parts.kv_bytes_per_token,
                phase_seconds=self._phases.copy(),
            )

    def close(self) -> None:
        """Abort what is left, close the plugins, and free the model and the cache."""
        with self._between_steps():
            for request in list(self._requests.values()):
                self._end(request, "abort")
            if self._open_parts is not None:
                self._open_parts.cleanup.close()
            self._open_parts = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def engine_on(target: Target | None, settings: Settings, plugins: Iterable[object] = ()) -> Engine:
    """From settings whose sources have been read. Those that share a `target` must not step at the same time."""
    engine = Engine.__new__(Engine)
    engine._start(settings, plugins, target)
    return engine
