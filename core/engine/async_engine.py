"""The engine for asyncio programs. One thread steps it, while others tokenize prompts and compile grammars."""

import asyncio
import atexit
import contextlib
import itertools
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

from forerun.core.api.outputs import EngineStats, RequestOutput
from forerun.core.api.params import SamplingParams
from forerun.core.config.settings import Settings
from forerun.core.engine.engine import Engine, engine_on
from forerun.core.errors import EngineDeadError, describe, logger
from forerun.core.models.loaded import LoadedModel
from forerun.core.parallel.split_model import SplitModel
from forerun.core.scheduler.input_processor import Prompt
from forerun.core.scheduler.request import Request
from forerun.core.scheduler.snapshot import Snapshot

_Result = TypeVar("_Result")
_Job: TypeAlias = tuple[Callable[[], Any], Future[Any]] | None  # None closes the engine
_QUIET_SECONDS = 2.0  # without a request, after which the engine counts as idle


class _OutputCollector:
    """Hands results to a reader. It keeps only the newest snapshot, so a slow reader costs no memory."""

    def __init__(self) -> None:
        self.output: Snapshot | Exception | None = None
        self.arrived = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def post(self, output: Snapshot | Exception) -> bool:
        """Wake the reader, or return False if its event loop has closed."""
        self.output = output
        try:
            self._loop.call_soon_threadsafe(self.arrived.set)
        except RuntimeError:
            return False
        return True


class AsyncEngine:
    """An engine for any asyncio loop. It takes the same arguments as `Engine`, and blocks while the model loads."""

    def __init__(
        self, model: Any = None, *, config: str | Path | None = None, plugins: Iterable[object] = (), **settings: Any
    ) -> None:
        self._start(lambda: Engine(model, config=config, plugins=plugins, **settings))

    def _start(self, build: Callable[[], Engine]) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._collectors: dict[str, _OutputCollector] = {}
        self._preparing: dict[object, str] = {}  # the id of each `generate` that is not yet queued, nor aborted
        self._beside: set[object] = set()  # the calls that other threads are making for requests
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._ended = ""  # why it no longer runs
        # Built on the thread that steps it: another would keep a second pool of OpenMP threads.
        started = Future[None]()
        self._thread = threading.Thread(target=self._serve, args=([build], started), name="forerun", daemon=True)
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self._jobs.put(None)
            raise

    def _serve(self, builders: list[Callable[[], Engine]], started: Future[None]) -> None:
        try:
            self._engine = engine = builders.pop()()  # not kept, as it holds a model that was passed in memory
            self.tokenizer, self.max_model_len = engine.tokenizer, engine.max_model_len
            self._wake_if_a_rank_dies()
        except BaseException as error:
            started.set_exception(error)
            return
        self._warming = bool((state := engine._warm_up_state) and not state.finished)
        self._last_busy = time.monotonic()
        if self._warming:
            atexit.register(self.close)  # a process that ends in the middle of a pass can crash
        started.set_result(None)
        reason = "this engine is closed; make a new one"
        try:
            while self._do_jobs(wait=not engine.has_unfinished_requests()):
                busy = engine.has_unfinished_requests()
                self._post(engine._step())
                if busy:
                    self._last_busy = time.monotonic()
        except EngineDeadError as error:
            logger.error("the engine has died: %s", reason := str(error))
        except BaseException as error:
            logger.exception("the engine has died")
            reason = f"the engine has died ({describe(error)}); restart it"
        self._end(reason)

    def _wake_if_a_rank_dies(self) -> None:
        """Even an idle engine then takes a step, and so fails its health check."""
        if isinstance(model := self._model.causal_lm, SplitModel):
            model.ranks.peers.on_failure.append(partial(self._jobs.put, (lambda: None, Future())))

    def _post(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            collector = (self._collectors.pop if snapshot.finished else self._collectors.get)(snapshot.request.id)
            if collector and not collector.post(snapshot):
                self._abort(snapshot.request.id, collector)

    def _next_job(self) -> _Job:
        """Wait for a job. Once it has been quiet for a while, write the warm-up text meanwhile, a step at a time."""
        while self._warming:
            with contextlib.suppress(queue.Empty):
                return self._jobs.get(timeout=max(self._last_busy + _QUIET_SECONDS - time.monotonic(), 0))
            if self._beside:
                self._last_busy = time.monotonic()
            elif time.monotonic() >= self._last_busy + _QUIET_SECONDS:
                self._warming = self._engine.warm_up_step()
        return self._jobs.get()

    def _do_jobs(self, wait: bool) -> bool:
        """Run only the jobs that are waiting now, so that new ones cannot hold up the step. Return False if closed."""
        for _ in range(max(self._jobs.qsize(), wait)):
            if (job := self._next_job()) is None:
                return False
            call, future = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
                except BaseException as error:
                    future.set_exception(EngineDeadError(f"the engine has died ({describe(error)}); restart it"))
                    raise
        return True

    def _end(self, reason: str) -> None:
        with self._lock:
            self._ended = reason
        while not self._jobs.empty():
            if (job := self._jobs.get()) and job[1].set_running_or_notify_cancel():
                job[1].set_exception(EngineDeadError(reason))
        while self._collectors:
            self._collectors.popitem()[1].post(EngineDeadError(reason))
        with contextlib.suppress(Exception):  # a dead engine may not close cleanly
            self._engine.close()
        atexit.unregister(self.close)

    def _submit(self, call: Callable[[], _Result]) -> Future[_Result]:
        with self._lock:
            self.check_health()
            self._jobs.put((call, future := Future[_Result]()))
        return future

    def _abort(self, request_id: str, collector: _OutputCollector | None) -> None:
        """Abort a request, unless its id has since gone to another."""
        if collector and self._collectors.get(request_id) is collector and (last := self._engine._abort(request_id)):
            self._collectors.pop(request_id).post(last)

    async def _beside_steps(self, call: Callable[[], _Result]) -> _Result:
        self.check_health()
        self._beside.add(ticket := object())
        try:
            return await asyncio.to_thread(call)
        finally:
            self._last_busy = time.monotonic()
            self._beside.remove(ticket)
            self.check_health()

    def check_health(self) -> None:
        """Raise `EngineDeadError` if it has died or been closed."""
        if self._ended:
            raise EngineDeadError(self._ended)

    async def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the results so far, up to a finished one. Closing or cancelling it aborts the request."""
        name = f"async-{next(self._ids)}" if request_id is None else request_id
        self._preparing[ticket := object()] = name
        try:
            request = await self._prepare(prompt, sampling_params, name)
        finally:
            aborted = self._preparing.pop(ticket, None) is None
        async with contextlib.aclosing(self._run(request, aborted)) as results:
            async for result in results:
                yield result

    async def _prepare(self, prompt: Prompt, params: SamplingParams | None, request_id: str) -> Request:
        """Tokenize, check and compile a request while the others go on. Nothing is queued."""
        arguments = (request_id, prompt, params, self._engine._next_seed())
        # Only the stepping thread may compute with tensors, such as a prompt's embeddings.
        return await self._beside_steps(lambda: self._engine._prepare(*arguments, lambda on: self._submit(on).result()))

    async def _run(self, request: Request, aborted: bool = False) -> AsyncGenerator[RequestOutput, None]:
        """Queue a prepared request, and yield its results."""
        collector = _OutputCollector()
        seen: Snapshot | None = None

        def add() -> None:
            self._engine._enqueue(request)
            self._collectors[request.id] = collector
            if aborted:
                self._abort(request.id, collector)

        try:
            await asyncio.wrap_future(self._submit(add))
            while not (seen and seen.finished):
                await collector.arrived.wait()
                collector.arrived.clear()
                if isinstance(newest := collector.output, Exception):
                    raise newest
                if newest and newest is not seen:
                    result, seen = newest.result(seen), newest
                    yield result
        finally:
            if not (seen and seen.finished):
                with contextlib.suppress(EngineDeadError):
                    self._submit(lambda: self._abort(request.id, collector))

    async def abort(self, request_id: str) -> None:
        """End a request. Its `generate` then yields what it had, finished with "abort"."""
        for ticket in [ticket for ticket, name in self._preparing.copy().items() if name == request_id]:
            self._preparing.pop(ticket, None)
        await asyncio.wrap_future(self._submit(lambda: self._abort(request_id, self._collectors.get(request_id))))

    async def chat_prompt(self, messages: Sequence[Mapping[str, Any]], /, **template_options: Any) -> Prompt:
        return await self._beside_steps(partial(self._engine.chat_prompt, messages, **template_options))

    @property
    def _model(self) -> LoadedModel:
        return self._engine._core.input_processor.model

    def get_default_sampling_params(self) -> SamplingParams:
        self.check_health()
        return self._engine.get_default_sampling_params()

    async def replace_head(self, model: Any, *, revision: str | None = None, method: str | None = None) -> None:
        replaced = self._submit(lambda: self._engine.replace_head(model, revision=revision, method=method))
        await asyncio.wrap_future(replaced)

    async def stats(self) -> EngineStats:
        return await asyncio.wrap_future(self._submit(lambda: self._engine.stats))

    def close(self) -> None:
        """Waits for the step in progress. Unfinished requests get `EngineDeadError`."""
        self._jobs.put(None)
        self._thread.join()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def async_engine_with(settings: Settings) -> AsyncEngine:
    """Start an engine from settings that are already read."""
    engine = AsyncEngine.__new__(AsyncEngine)
    engine._start(lambda: engine_on(None, settings))
    return engine
