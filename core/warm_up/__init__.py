"""Shows proposers some of the model's own text before any request. It is written once, and kept on disk."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from forerun.core.api.proposer import Proposer, Sample
from forerun.core.errors import ForerunError, describe
from forerun.core.registry.plugin_set import Target
from forerun.core.warm_up.store import Store
from forerun.core.warm_up.writer import SAMPLE_TOKENS, Writer

__all__ = ["Writer", "teach"]

logger = logging.getLogger("forerun")

_FEW_TOKENS = 300
_REQUESTS = {"cpu": 18, "cuda": 64}  # at once: enough for arithmetic to bound a pass


def _samples(target: Target, folder: Path | None, make_writer: Callable[[int, int], Writer]) -> list[Sample]:
    model = target.model
    if target.checkpoint.dummy or model.tokenizer is None:
        return []
    length, requests = min(model.max_context, SAMPLE_TOKENS), _REQUESTS[target.kernels.device.type]
    template = model.tokenizer.wrapped.chat_template
    store = Store(folder, model.name, f"{target.checkpoint.fingerprint()} {length} {template}", model.vocab_size)
    if (samples := store.read()) is not None:
        return samples
    samples = []
    try:
        store.require_writable()  # or each start would spend the minute again
        samples = make_writer(requests, requests * length).write(length)
        store.write(samples)
        samples = store.read() or samples  # just as a later start will have them
        if (count := sum(len(sample.likeliest) for sample in samples)) < min(_FEW_TOKENS, model.vocab_size):
            logger.warning("the warm-up wrote only %d tokens; if the machine was busy, delete %s", count, store.path)
    except OSError as error:
        logger.warning("cannot keep the warm-up in %s (%s); set cache_dir to a writable folder", store.folder, error)
    except ForerunError as error:
        logger.warning("the warm-up is skipped, so early drafts are poorer: %s", error)
    return samples


def teach(
    learners: Mapping[str, Proposer], target: Target, folder: Path | None, make_writer: Callable[[int, int], Writer]
) -> None:
    """`make_writer` takes the requests to run at once, and the tokens that they need."""
    if not (samples := tuple(_samples(target, folder, make_writer))):
        return
    for name, proposer in learners.items():
        try:
            proposer.warm_up(samples)
        except Exception as error:
            logger.warning("%s failed in warm_up(), and goes on without it: %s", name, describe(error))
