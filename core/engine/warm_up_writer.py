"""Has the model reply to the warm-up's prompts, in short steps, on the pages and slots of an engine that is idle."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from forerun.core.api.observer import Likeliest
from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import MOST_LIKELIEST, Sample
from forerun.core.attention.kv_cache import pages_for
from forerun.core.config.settings import Settings
from forerun.core.engine.core import EngineCore
from forerun.core.engine.observing import Observers
from forerun.core.engine.overlap import Overlap
from forerun.core.errors import EngineDeadError, ModelError, describe, logger
from forerun.core.registry.plugin_set import Target
from forerun.core.scheduler.cache_manager import CacheManager
from forerun.core.scheduler.counters import SpecDecodeCounters
from forerun.core.scheduler.request import Completion, Request
from forerun.core.scheduler.scheduler import DraftPolicy, Scheduler
from forerun.core.spec_decode.proposer_runner import ProposerRunner
from forerun.core.spec_decode.speculator import Speculator
from forerun.core.warm_up import WarmUpState, teach
from forerun.core.warm_up.prompts import PROMPTS
from forerun.core.warm_up.store import MOST_SECONDS, SAMPLE_TOKENS, SampleStore

_ROWS = {"cpu": 16, "cuda": 64}  # in a step, which a request may have to wait for; arithmetic about bounds such a pass
_CPU_BYTES = 512 << 20  # of the cache, as a CPU's takes memory when it is first used, and keeps it
_SAVING_SECONDS = 5  # of writing between saves
_QUIET_SECONDS = 2  # before the bar appears


def for_writing(settings: Settings, target: Target) -> Settings:
    """Change settings to those of an engine that will only write."""
    slots = _ROWS[target.kernels.device.type]
    tokens = slots * min(target.model.max_context, SAMPLE_TOKENS)
    sizes = {"max_num_seqs": slots, "kv_cache_tokens": tokens, "kv_cache_memory_bytes": None}
    return settings.model_copy(update={**sizes, "enforce_eager": True, "trace": None, "observers": {}})


def _sample(completion: Completion, rows: Sequence[Likeliest]) -> Sample:
    prompt = completion.request.prompt_length
    return Sample(tuple(completion.tokens[: prompt + len(rows)]), prompt, tuple(rows))  # an interrupt may leave more


class WarmUpWriter:
    """Writes samples for the store and the learners, unseen by the engine's counts, plugins, budget and prefix cache.

    It must `give_way` before the engine runs a request.
    """

    def __init__(
        self, lender: EngineCore, silent: Speculator, store: SampleStore, learners: Sequence[ProposerRunner]
    ) -> None:
        """`silent` has no proposers."""
        self.failed = False
        self._lender, self._silent, self._store = lender, silent, store
        self._learners = list(learners)
        inputs = lender.input_processor
        self._length = min(store.length, inputs.max_model_len, inputs.kv_cache_tokens)
        self._core: EngineCore | None = None  # while it has the lender's slots
        self._rows: dict[Completion, list[Likeliest]] = {}  # of the samples that are not yet in the store
        self._saved_at = store.seconds

    @property
    def state(self) -> WarmUpState:
        return self._store.state

    @property
    def seconds(self) -> float:
        return self._store.seconds

    @property
    def holds_pages(self) -> bool:
        return self._core is not None

    @property
    def _tokens(self) -> int:
        return self._store.tokens + sum(map(len, self._rows.values()))

    def _borrow(self) -> EngineCore:
        """Make a core on the lender's runner, with as many slots as there are pages for outside the prefix cache."""
        lender, device = self._lender, self._lender.runner.kernels.device
        blocks, windows = lender.scheduler.cache.blocks, lender.scheduler.cache.windows
        rows = min(_ROWS[device.type], lender.scheduler.max_rows)
        slots, pages = min(rows, lender.scheduler.slots), pages_for(self._length)
        if device.type == "cpu":
            slots = min(slots, _CPU_BYTES // (self._length * lender.kv_bytes_per_token))
        slots = blocks.set_aside(slots * pages) // pages
        if windows:
            pages = min(pages, windows.most_held(windows.window, rows))
            slots = windows.set_aside(slots * pages) // pages
        cache, policy = CacheManager(blocks, windows, None), DraftPolicy(0, 0, self._length, 0)
        scheduler = Scheduler(cache, max(slots, 1), self._silent.release, rows, rows, policy)
        return dataclasses.replace(
            lender,
            input_processor=dataclasses.replace(lender.input_processor, prepare=lambda request: None),
            scheduler=scheduler,
            speculator=self._silent,
            overlap=Overlap(scheduler, self._silent, lender.runner, enabled=False, observed=False),
            observers=Observers({}),
            counters=SpecDecodeCounters(),
            phase_seconds=lender.phase_seconds.copy(),
        )

    def _request(self, core: EngineCore) -> Request:
        seed, tokenizer = self._store.prompts, core.input_processor.model.require_tokenizer("the warm-up")
        self._store.prompts += 1
        text = PROMPTS[seed % len(PROMPTS)]
        if tokenizer.wrapped.chat_template:
            ids = core.dialect(None).token_ids([{"role": "user", "content": text}])
        else:
            ids = tokenizer.encode(text + "\n", True)
        ids = ids[-max(self._length // 3, 1) :]  # some templates begin with a page of instructions
        params = SamplingParams(temperature=0.7, seed=seed, max_tokens=self._length - len(ids))
        return core.input_processor.make_request(str(seed), {"prompt_token_ids": ids}, params)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """A failure ends only this engine's writing."""
        try:
            yield
            return
        except EngineDeadError:
            raise
        except OSError as error:
            folder = self._store.folder
            logger.warning("cannot keep the warm-up in %s (%s); set cache_dir to a writable folder", folder, error)
        except Exception as error:
            logger.warning("the warm-up stops, so drafts are poorer: %s", describe(error))
        self.failed = True
        self.give_way()
        self._rows.clear()

    def step(self) -> bool:
        """Run one pass, unless there is enough. Return whether there is more to write."""
        if not (self.failed or self.state.finished):
            with self._contained():
                self._step()
        return not (self.failed or self.state.finished)

    def _step(self) -> None:
        start, store = time.monotonic(), self._store
        if not self._core:
            store.require_writable()  # or every start would write it all again
            self._keep(list(self._rows))
            self._core = self._borrow()
        core, scheduler = self._core, self._core.scheduler
        if not scheduler.waiting and len(scheduler.running) < scheduler.slots:
            scheduler.add(self._request(core))
        for output in core.step(MOST_LIKELIEST):
            completion = output.chunk.completion
            if completion.request.error:
                raise ModelError(completion.request.error)
            self._rows.setdefault(completion, []).extend(output.likeliest[: len(output.tokens)])
        self._keep([one for one in self._rows if one.finish_reason])
        store.seconds += time.monotonic() - start
        if self._tokens >= store.wanted or self.state.finished:
            self.rest()
            logger.info("Warm-up: %s", self.state)
        elif store.seconds >= self._saved_at + _SAVING_SECONDS:
            self._save()

    def _keep(self, completions: Sequence[Completion]) -> None:
        ended = [(one, rows) for one in completions if (rows := self._rows.pop(one))]
        samples = self._store.add([_sample(*pair) for pair in ended])
        failed = teach({one.name: one.proposer for one in self._learners}, samples)
        self._learners = [one for one in self._learners if one.name not in failed]

    def _save(self) -> None:
        self._saved_at = self._store.seconds
        self._store.save()

    def give_way(self) -> None:
        """Hand back the slots and pages, and no more. The samples end where they are, and are kept later."""
        while self._core and self._core.scheduler.running:
            self._core.scheduler.remove(self._core.scheduler.running[-1])
        self._core = None

    def rest(self) -> None:
        """Give way, and keep all that has been written."""
        self.give_way()
        if not self.failed and (self._rows or self._store.seconds > self._saved_at):
            with self._contained():
                self._keep(list(self._rows))
                self._save()

    def close(self) -> None:
        self._learners.clear()
        self.rest()

    def write(self, seconds: float, step: Callable[[], bool], label: str) -> None:
        """Call `step`, which runs this writer's, for at most about `seconds`. A terminal is shown the progress."""
        store, first = self._store, self._store.seconds
        style = "{l_bar}{bar}| {elapsed}"
        with tqdm(desc=label, total=1.0, bar_format=style, delay=_QUIET_SECONDS, mininterval=1, disable=None) as bar:
            while store.seconds - first < seconds and step():
                shares = self._tokens / store.wanted, store.seconds / MOST_SECONDS, (store.seconds - first) / seconds
                bar.update(min(max(shares), 1) - bar.n)
            bar.update(1 - bar.n)
