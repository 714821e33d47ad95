"""Shows observers what has been committed, and drops any that raises."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from forerun.core.api.observer import Observation, Observer, Round
from forerun.core.scheduler.chunk_output import ChunkOutput, committed_states
from forerun.core.scheduler.counters import Faults
from forerun.core.scheduler.request import Completion, Request


class Observing:
    def __init__(self, observers: dict[str, Observer]) -> None:
        self.faults = Faults()
        self._observers = dict(observers)
        self._marks: WeakKeyDictionary[Completion, int] = WeakKeyDictionary()  # they outlast a preemption

    def _each(self, call: Callable[[Observer], None]) -> None:
        for name, observer in list(self._observers.items()):
            try:
                call(observer)
            except Exception as error:
                self.faults.report(f"{name} failed, and is dropped", error)
                del self._observers[name]

    def show(self, passes: Sequence[tuple[ChunkOutput, Round | None]]) -> None:
        if not self._observers:
            return
        news = []
        for output, last_round in passes:
            completion = output.chunk.completion
            if (mark := self._marks.get(completion, 0)) < completion.computed:
                news.append((output, mark, last_round))
                self._marks[completion] = completion.computed

        def observe(observer: Observer) -> None:
            spans, states = [], committed_states([output for output, _, _ in news], observer.taps)
            for (output, mark, last_round), hidden in zip(news, states, strict=True):
                completion, start = output.chunk.completion, output.chunk.start
                spans.append(completion.span(mark, None if hidden is None else hidden[mark - start :], last_round))
            observer.observe(Observation(tuple(spans)))

        if news:
            self._each(observe)

    def finish(self, request: Request) -> None:
        self._each(lambda observer: observer.finish(request.result()))
