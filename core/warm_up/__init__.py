"""Shows proposers some of the model's own text before any request. It is written once, and kept on disk."""

from collections.abc import Callable, Mapping
from pathlib import Path

from forerun.core.api.proposer import Proposer, Sample
from forerun.core.errors import ForerunError, describe, logger
from forerun.core.registry.plugin_set import Target
from forerun.core.warm_up.store import SampleStore

Writer = Callable[[int, int], list[Sample]]  # takes the requests to run at once, and the tokens in each sample
_SAMPLE_TOKENS = 256  # prompt included
_FEW_TOKENS = 300
_REQUESTS = {"cpu": 18, "cuda": 64}  # at once: enough for arithmetic to bound a pass


def _samples(target: Target, folder: Path | None, write: Writer) -> list[Sample]:
    model = target.model
    if target.checkpoint.dummy or model.tokenizer is None:
        return []
    length = min(model.max_context, _SAMPLE_TOKENS)
    template = model.tokenizer.wrapped.chat_template
    store = SampleStore(folder, model.name, f"{target.checkpoint.fingerprint()} {length} {template}", model.vocab_size)
    if (samples := store.read()) is not None:
        return samples
    samples = []
    try:
        store.require_writable()  # or each start would spend the minute again
        samples = write(_REQUESTS[target.kernels.device.type], length)
        store.write(samples)
        samples = store.read() or samples  # just as a later start will have them
        if (count := sum(len(sample.likeliest) for sample in samples)) < min(_FEW_TOKENS, model.vocab_size):
            logger.warning("the warm-up wrote only %d tokens; if the machine was busy, delete %s", count, store.path)
    except OSError as error:
        logger.warning("cannot keep the warm-up in %s (%s); set cache_dir to a writable folder", store.folder, error)
    except ForerunError as error:
        logger.warning("the warm-up is skipped, so early drafts are poorer: %s", error)
    return samples


def teach(learners: Mapping[str, Proposer], target: Target, folder: Path | None, write: Writer) -> None:
    """Show each proposer the model's samples, which `write` makes if they are not on disk."""
    if not (samples := tuple(_samples(target, folder, write))):
        return
    for name, proposer in learners.items():
        try:
            proposer.warm_up(samples)
        except Exception as error:
            logger.warning("%s failed in warm_up(), and goes on without it: %s", name, describe(error))
