"""Has the model reply to the warm-up's prompts for a limited time."""

import itertools
import time
from collections.abc import Iterator

from tqdm import tqdm

from forerun.core.api.observer import Likeliest
from forerun.core.api.params import SamplingParams
from forerun.core.api.proposer import MOST_LIKELIEST, Sample
from forerun.core.engine.core import EngineCore
from forerun.core.scheduler.request import Completion, Request
from forerun.core.warm_up.prompts import PROMPTS

_SECONDS = 55.0
_MOST_TOKENS = 32_768  # more would slow every later start
_QUIET_SECONDS = 2  # before the bar appears


def _requests(core: EngineCore, length: int) -> Iterator[Request]:
    input_processor = core.input_processor
    tokenizer = input_processor.model.require_tokenizer("the warm-up")
    for seed, text in enumerate(itertools.cycle(PROMPTS)):
        if tokenizer.wrapped.chat_template:
            ids = core.dialect(None).token_ids([{"role": "user", "content": text}])
        else:
            ids = tokenizer.encode(text + "\n", True)
        ids = ids[-max(length // 3, 1) :]  # some templates begin with a page of instructions
        params = SamplingParams(temperature=0.7, seed=seed, max_tokens=length - len(ids))
        yield input_processor.make_request(str(seed), {"prompt_token_ids": ids}, params)


def write_samples(core: EngineCore, length: int) -> list[Sample]:
    """Write samples of up to `length` tokens, each token with the model's likeliest alternatives."""
    fresh = _requests(core, length)
    written: dict[Completion, list[Likeliest]] = {}
    wanted = min(core.runner.model.vocab_size, _MOST_TOKENS)  # a small vocabulary has little to learn
    start = time.monotonic()
    tokens = elapsed = longest_step = 0.0
    label = "Warming up, once for this model (--no-warm-up skips it)"
    with tqdm(desc=label, total=1.0, bar_format="{l_bar}{bar}| {elapsed}", delay=_QUIET_SECONDS, mininterval=1) as bar:
        while tokens < wanted and elapsed + 2 * longest_step < _SECONDS:
            # One prompt at a time keeps each step short, so that even a slow model stops in time.
            if not core.scheduler.waiting:
                core.scheduler.add(next(fresh))
            for output in core.step(MOST_LIKELIEST):
                completion = output.chunk.completion
                written.setdefault(completion, []).extend(output.likeliest[: len(output.tokens)])
                tokens += output.chunk.samples
                if completion.request.error:
                    core.scheduler.remove(completion)
            before, elapsed = elapsed, time.monotonic() - start
            longest_step = max(longest_step * 0.9, elapsed - before) if before else elapsed / 2  # the first may compile
            bar.update(min(max(tokens / wanted, elapsed / _SECONDS), 1) - bar.n)
        bar.update(1 - bar.n)
    return [Sample(tuple(one.tokens), one.request.prompt_length, tuple(rows)) for one, rows in written.items() if rows]
