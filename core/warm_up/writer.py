"""Has the model reply to our own prompts for a limited time."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tqdm import tqdm

from forerun.core.api.observer import Likeliest
from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import MOST_LIKELIEST, Sample
from forerun.core.scheduler.commit import commit
from forerun.core.scheduler.counters import SpecDecodeCounters
from forerun.core.scheduler.input_processor import InputProcessor
from forerun.core.scheduler.request import Completion
from forerun.core.scheduler.scheduler import Scheduler
from forerun.core.warm_up.prompts import PROMPTS
from forerun.core.worker.model_runner import ModelRunner

SAMPLE_TOKENS = 256  # prompt included
_SECONDS = 55.0
_MOST_TOKENS = 32_768  # more would slow every later start
_QUIET_SECONDS = 2  # before the bar appears


@dataclass(frozen=True)
class Writer:
    input_processor: InputProcessor
    scheduler: Scheduler
    runner: ModelRunner

    def _completions(self, length: int) -> Iterator[Completion]:
        tokenizer = self.input_processor.tokenizer("the warm-up")
        for seed, text in enumerate(itertools.cycle(PROMPTS)):
            if tokenizer.wrapped.chat_template:
                ids = tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": text}], {}), False)
            else:
                ids = tokenizer.encode(text + "\n", True)
            ids = ids[-max(length // 3, 1) :]  # some templates begin with a page of instructions
            params = SamplingParams(temperature=0.7, seed=seed, max_tokens=length - len(ids))
            yield self.input_processor.make_request(str(seed), {"prompt_token_ids": ids}, params).completions[0]

    def write(self, length: int) -> list[Sample]:
        """Samples of up to `length` tokens."""
        scheduler, fresh, written = self.scheduler, self._completions(length), dict[Completion, list[Likeliest]]()
        wanted = min(self.input_processor.model.vocab_size, _MOST_TOKENS)  # a small vocabulary has little to learn
        start, tokens, elapsed, longest = time.monotonic(), 0, 0.0, 0.0
        label = "Warming up, once for this model (--no-warm-up skips it)"
        bar = tqdm(desc=label, total=1.0, bar_format="{l_bar}{bar}| {elapsed}", delay=_QUIET_SECONDS, mininterval=1)
        with bar:
            while tokens < wanted and elapsed + 2 * longest < _SECONDS:
                # One prompt at a time keeps each step short, so that even a slow model stops in time.
                if not scheduler.waiting:
                    scheduler.waiting.append(next(fresh))
                for output in self.runner.verify(scheduler.schedule(), None, MOST_LIKELIEST):
                    completion = output.chunk.completion
                    commit(output, SpecDecodeCounters())
                    written.setdefault(completion, []).extend(output.likeliest[: len(output.tokens)])
                    tokens += output.chunk.samples
                    if completion.finish_reason or completion.request.error:
                        scheduler.remove(completion)
                before, elapsed = elapsed, time.monotonic() - start
                longest = max(longest * 0.9, elapsed - before) if before else elapsed / 2  # the first may compile
                bar.update(min(max(tokens / wanted, elapsed / _SECONDS), 1) - bar.n)
            bar.update(1 - bar.n)
        return [
            Sample(tuple(one.tokens), one.request.prompt_length, tuple(rows)) for one, rows in written.items() if rows
        ]
