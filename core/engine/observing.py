"""Shows observers what has been committed, and drops any that raises."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from forerun.core.api.observer import Observation, Observer
from forerun.core.scheduler.chunk_output import ChunkOutput, committed_states
from forerun.core.scheduler.counters import Faults
from forerun.core.scheduler.request import Completion
from forerun.core.scheduler.snapshot import Snapshot


class Observers:
    """An engine's observer plugins, and how far they have seen each completion."""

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

    def observe(self, outputs: Sequence[ChunkOutput]) -> None:
        if not self._observers:
            return
        news = []
        for output in outputs:
            completion = output.chunk.completion
            if (mark := self._marks.get(completion, 0)) < completion.computed:
                news.append((output, mark))
                self._marks[completion] = completion.computed

        def show(observer: Observer) -> None:
            spans = []
            states = committed_states([output for output, _ in news], observer.taps)
            for (output, mark), hidden in zip(news, states, strict=True):
                unseen = None if hidden is None else hidden[mark - output.chunk.start :]
                spans.append(output.chunk.completion.span(mark, unseen, output.round))
            observer.observe(Observation(tuple(spans)))

        if news:
            self._each(show)

    def finish(self, snapshot: Snapshot) -> None:
        self._each(lambda observer: observer.finish(snapshot.result()))
