"""The engine, for programs that own their loop."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from forerun.core.api.outputs import EngineStats, FinishReason, RequestOutput
from forerun.core.api.params import RequestOutputKind, SamplingParams
from forerun.core.api.randomness import completion_seed
from forerun.core.chat.tools import Tools
from forerun.core.chat.turn import Turn
from forerun.core.config.settings import Settings, load_settings
from forerun.core.device import hardware
from forerun.core.engine.assembly import assemble
from forerun.core.engine.core import EngineCore
from forerun.core.engine.warm_up_writer import for_writing
from forerun.core.errors import ConfigError, ContextLengthError, ForerunError, RequestError, logger
from forerun.core.registry.plugin_set import Target
from forerun.core.scheduler.commit import finish
from forerun.core.scheduler.input_processor import OnDevice, Prompt
from forerun.core.scheduler.request import NO_SLOT, Request
from forerun.core.scheduler.snapshot import Snapshot
from forerun.core.warm_up import WarmUpState
from forerun.kernels.interface import BLOCK


@contextmanager
def _own_torch_state() -> Iterator[None]:
    """Keep the caller's autograd and autocast from changing what we compute."""
    no_autocast = partial(torch.autocast, enabled=False)
    with torch.inference_mode(False), torch.no_grad(), no_autocast("cpu"), no_autocast("cuda"):
        yield


class Engine:
    """An engine for your own loop: add requests at any time, and call `step` until they finish. It is thread-safe."""

    def __init__(
        self, model: Any = None, *, config: str | Path | None = None, plugins: Iterable[object] = (), **settings: Any
    ) -> None:
        """`model` is a Hub name, a folder, a GGUF file or a transformers model. `plugins` are objects with hooks."""
        self._start(load_settings(config, {"model": model, **settings}), plugins)

    def _start(
        self, settings: Settings, plugins: Iterable[object], loaded: Target | None = None, volunteers: bool = True
    ) -> None:
        with _own_torch_state(), settings.blamed():
            core, self._writer = assemble(settings, plugins, loaded, volunteers)
        self._open_core: EngineCore | None = core
        self._requests: dict[str, Request] = {}
        self._last_read: dict[str, Snapshot] = {}  # of the unfinished requests that have had a result
        self._seed, self._arrivals = settings.seed, itertools.count()
        self._lock = threading.RLock()
        self._stepping = False

    @property
    def _core(self) -> EngineCore:
        if self._open_core is None:
            raise ForerunError("this engine is closed; make a new one")
        return self._open_core

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        with self._lock:
            if self._stepping:
                problem = "a plugin or processor cannot step, abort, change or close its engine; do so between steps"
                raise ForerunError(problem)
            self._stepping = True
            try:
                yield
            finally:
                self._stepping = False

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._between_steps(), _own_torch_state(), hardware.current(self._core.runner.kernels.device):
            yield

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Queue a request, or raise `RequestError` and change nothing."""
        self._enqueue(self._prepare(request_id, prompt, params, self._next_seed()))

    def _next_seed(self) -> int | None:
        return None if self._seed is None else completion_seed(self._seed, next(self._arrivals))

    def _prepare(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None,
        seed: int | None,
        on_device: OnDevice | None = None,
        turn: Turn | None = None,
    ) -> Request:
        """Tokenize, check and compile, while steps go on. Nothing is queued."""
        inputs, on_device = self._core.input_processor, on_device or self._locked

        def make(params: SamplingParams) -> Request:
            held = turn.constrained(params) if turn and isinstance(params, SamplingParams) else params
            return inputs.make_request(request_id, prompt, held, seed, on_device)

        if params is None:
            params = self.get_default_sampling_params()
            if "max_tokens" in params.model_fields_set:  # the model's default yields to the context
                with suppress(ContextLengthError):
                    return make(params)
                params.max_tokens = None
        return make(params)

    def _locked(self, call: Callable[[], torch.Tensor]) -> torch.Tensor:
        with self._lock:
            return call()

    def _enqueue(self, request: Request) -> None:
        with self._lock:
            if not isinstance(request.id, str) or request.id in self._requests:
                raise RequestError(f"request id {request.id!r} must be a string that no unfinished request has")
            self._core.scheduler.add(request)
            self._requests[request.id] = request

    def _checked_ids(self, ids: Any) -> list[int]:
        """Return a prompt's ids, or refuse it as `add_request` would. Nothing is queued."""
        request = self._core.input_processor.make_request("", {"prompt_token_ids": ids}, SamplingParams(max_tokens=1))
        return request.prompt_ids or []

    def step(self) -> list[RequestOutput]:
        """Run one pass of the model. Returns the results so far of the requests that gained tokens or finished."""
        with self._lock:
            snapshots = self._step()
            with self._core.timed("commit"):
                return [self._read(snapshot) for snapshot in snapshots]

    def _step(self) -> list[Snapshot]:
        with self._on_device():
            self._core.check_ranks()
            if self._requests and self._writer:
                self._writer.give_way()
            outputs = self._core.step()
            requests = dict.fromkeys(output.chunk.completion.request for output in outputs if output.chunk.samples)
            snapshots = []
            with self._core.timed("commit"):
                for request in requests:
                    if request.error or request.finished:
                        snapshots.append(self._end(request, "error"))
                    elif request.params.output_kind is not RequestOutputKind.FINAL_ONLY:
                        snapshots.append(Snapshot(request))
            return snapshots

    def _read(self, snapshot: Snapshot) -> RequestOutput:
        result = snapshot.result(self._last_read.pop(snapshot.request.id, None))
        if not snapshot.finished:
            self._last_read[snapshot.request.id] = snapshot
        return result

    def abort(self, request_id: str) -> RequestOutput | None:
        """End a request, and return what it had produced. An unknown or finished id gives None."""
        with self._lock:
            snapshot = self._abort(request_id)
            return self._read(snapshot) if snapshot else None

    def _abort(self, request_id: str) -> Snapshot | None:
        with self._between_steps():
            request = self._requests.get(request_id)
            return self._end(request, "abort") if request else None

    def replace_head(self, model: Any, *, revision: str | None = None, method: str | None = None) -> None:
        """Draft with another head from the next step on, or raise and keep the old one.

        Requests that are running finish without a head. `method` says which to replace, if there are several.
        """
        with self._on_device():
            if self._core.head_replacer is None:
                raise ConfigError("this engine has no head to replace; start it with one as its speculative 'model'")
            self._core.head_replacer.replace(model, revision, method, self._core.scheduler.running)

    def warm_up(self, seconds: float | None = None) -> bool:
        """Have the model write text for the proposers to learn from, for at most `seconds`, or until a request comes.

        Returns whether there is enough, as there always is if no proposer is to learn. Later starts have it too.
        """
        if not (seconds is None or (isinstance(seconds, int | float) and seconds >= 0)):
            raise ConfigError(f"seconds is {seconds!r:.60}; give a number that is 0 or more, or None for no limit")
        with self._on_device():  # which refuses a closed engine, and a plugin's call
            if not (writer := self._writer):
                return True
        try:
            writer.write(math.inf if seconds is None else seconds, self.warm_up_step, "Warming up")
        finally:
            with self._on_device():
                writer.rest()
        return writer.state.finished

    def warm_up_step(self) -> bool:
        """One short pass of `warm_up`, for a loop that is idle. Returns whether another would now write more."""
        with self._on_device():
            return bool(self._writer and not self._requests and self._writer.step())

    @property
    def _warm_up_state(self) -> WarmUpState | None:
        return self._writer.state if self._writer else None

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def _end(self, request: Request, reason: FinishReason) -> Snapshot:
        """Forget a request and return its last state. Completions that are still going finish with `reason`."""
        for completion in request.completions:
            going = not completion.finish_reason
            if going:
                finish(completion, reason)
            completion.note_progress()
            if going or completion.slot != NO_SLOT:
                self._core.scheduler.remove(completion)
        if request.error:
            logger.warning("request %r failed: %s", request.id, request.error)
        del self._requests[request.id]
        self._core.observers.finish(snapshot := Snapshot(request))
        request.completions.clear()  # they point back at it, and would hold its embeddings until a garbage collection
        return snapshot

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], /, **template_options: Any) -> Prompt:
        """The prompt that the model's chat template makes of a conversation."""
        turn = self._turn(messages, Tools(), template_options)
        return {"prompt": turn.text, "prompt_token_ids": turn.token_ids(context=self.max_model_len)}

    def _turn(self, messages: Any, tools: Tools, options: Mapping[str, Any], budget: int | None = None) -> Turn:
        options = dict(options)
        source = options.pop("chat_template", None)
        return Turn(self._core.dialect(None if source is None else str(source)), messages, tools, options, budget)

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own sampling defaults, which a request gets if it brings no parameters."""
        return SamplingParams(**self._core.input_processor.model.sampling_defaults)

    @property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer, or None."""
        tokenizer = self._core.input_processor.model.tokenizer
        return tokenizer.wrapped if tokenizer else None

    @property
    def max_model_len(self) -> int:
        return self._core.input_processor.max_model_len

    @property
    def stats(self) -> EngineStats:
        with self._lock:
            core = self._core
            blocks, windows = core.scheduler.cache.blocks, core.scheduler.cache.windows
            used = 0 if self._writer and self._writer.holds_pages else BLOCK  # the warm-up's do not count
            return EngineStats(
                speculation=core.counters.snapshot(core.input_processor.lossless),
                acceptor_faults=core.runner.verifier.faults.count,
                observer_faults=core.observers.faults.count,
                preemptions=core.scheduler.preemptions,
                running=len(core.scheduler.running),
                waiting=len(core.scheduler.waiting),
                kv_tokens_used=(blocks.pages - blocks.free) * used,
                kv_tokens_total=blocks.pages * BLOCK,
                kv_bytes_per_token=core.kv_bytes_per_token,
                window_tokens_used=(windows.pages - windows.free) * used if windows else 0,
                window_tokens_total=windows.pages * BLOCK if windows else 0,
                phase_seconds=core.phase_seconds.copy(),
                **vars(core.scheduler.counters),
            )

    def close(self) -> None:
        """Abort what is left, close the plugins, and free the model and the cache."""
        with self._between_steps():
            for request in list(self._requests.values()):
                self._end(request, "abort")
            self._last_read.clear()
            if self._open_core is not None:
                if self._writer:
                    self._open_core.cleanup.callback(self._writer.close)
                self._open_core.cleanup.close()
            self._open_core = self._writer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def engine_on(target: Target | None, settings: Settings, plugins: Iterable[object] = ()) -> Engine:
    """Start an engine from settings that are already read. Engines that share a `target` must step in turns."""
    engine = Engine.__new__(Engine)
    engine._start(settings, plugins, target)
    return engine


def writing_engine_on(target: Target, settings: Settings) -> Engine:
    """Start an engine that is sized for writing the warm-up text, and loads no drafter that was not asked for."""
    engine = Engine.__new__(Engine)
    engine._start(for_writing(settings, target), (), target, volunteers=False)
    return engine


def warm_up_on(target: Target, settings: Settings, seconds: float | None = None) -> WarmUpState | None:
    """Write the warm-up text until it has had `seconds` over all starts."""
    with writing_engine_on(target, settings) as engine:
        if writer := engine._writer:
            engine.warm_up(None if seconds is None else max(seconds - writer.seconds, 0))
        return engine._warm_up_state
