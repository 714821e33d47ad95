"""`forerun.check`: finds a plugin, chooses the options to check it with, and runs the checks."""

import logging
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forerun.core.api.plugin import CheckSetup
from forerun.core.config.spelling import fold, fold_keys
from forerun.core.errors import ConfigError, ForerunError
from forerun.core.registry.registry import Registration, Registry, listed
from forerun.frontends.check.acceptors import AcceptorHarness
from forerun.frontends.check.findings import CheckReport, Finding, FindingLog
from forerun.frontends.check.harness import describe_with_line
from forerun.frontends.check.proposer_harness import ProposerHarness
from forerun.frontends.check.proposers import check_proposer
from forerun.frontends.check.tiny_model import LAYERS, NODES, ON_TINY_MODEL, VOCABULARY, WIDTH, settings_for, tiny_model
from forerun.training.collect.collecting import collect_with
from forerun.training.options import CollectOptions, TrainOptions
from forerun.training.train.starting import train_with

_tiny_model_lock = threading.Lock()  # engines that share a model must not step at the same time


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Mute the engine's warnings on this thread: the report repeats them, and a random model's drafts are poor."""
    logger = logging.getLogger("forerun")
    thread = threading.get_ident()

    def elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(elsewhere)


def _trained_head(name: str, folder: Path, plugins: Sequence[object]) -> str:
    """Train a head for the tiny model for a few steps, and return its folder."""
    settings = settings_for(tiny_model(VOCABULARY).folder)
    store, head = folder / "features", folder / "head"
    prompts = [{"prompt_token_ids": [token, token + 1]} for token in range(24)]
    collect_with(settings, CollectOptions(out=store, method=name, max_tokens=24), prompts, plugins, use_tqdm=False)
    short = TrainOptions(method=name, features=store, out=head, steps=6, batch_tokens=128, num_speculative_tokens=NODES)
    train_with(settings, short, plugins, use_tqdm=False)
    return str(head)


def _option_sets(
    one: Registration, given: Mapping[str, Any] | None, registry: Registry, folder: Path, plugins: Sequence[object]
) -> list[dict[str, Any]]:
    """The validated sets of options to check with: the plugin's own, or its first with `given` laid over it."""
    (own := folder / "own").mkdir(parents=True)
    setup = CheckSetup(str(tiny_model(VOCABULARY).folder), VOCABULARY, WIDTH, LAYERS, NODES, own)
    try:
        sets = [fold_keys(options, str(one)) for options in one.plugin.options_to_check(setup)] or [{}]
    except Exception as error:
        raise ConfigError(f"{one} failed in options_to_check(): {describe_with_line(error)}") from error
    sets = sets if given is None else [sets[0] | fold_keys(given, "the options")]
    trainable = "model" in one.option_names and fold(one.name) in registry.registered["trainer"]
    if trainable and any("model" not in options for options in sets):
        head = _trained_head(one.name, folder, plugins)
        sets = [{"model": head} | options for options in sets]
    fields = zip(one.option_names, one.plugin.Options.model_fields.values(), strict=True)
    required = {name for name, field in fields if field.is_required()}
    for options in sets:
        try:
            one.choose(options)
        except ConfigError as error:
            hint = "; give --options, or define options_to_check()" if required - options.keys() else ""
            raise ConfigError(f"{error}{hint}") from None
    return sets


def _examine(one: Registration, sets: Sequence[Mapping[str, Any]], plugins: Sequence[object]) -> list[Finding]:
    log = FindingLog(f"{one} (from {one.package})")
    for options in sets:
        try:
            if one.kind == "proposer":
                check_proposer(ProposerHarness(one, options, log, plugins))
            else:
                AcceptorHarness(one, options, log, plugins).check()
            log.ran("exceptions", "inputs")
        except ForerunError as error:
            log.circumstances = ON_TINY_MODEL
            log.fail("exceptions", f"the engine cannot start with it: {error}")
    return log.findings()


def check(name: str, options: Mapping[str, Any] | None = None, *, plugins: Iterable[object] = ()) -> CheckReport:
    """Run the proposer or acceptor of this name on a tiny model. `plugins` are as for `Engine`."""
    plugins = listed(plugins)
    registry = Registry(plugins)
    found = [one for kind in ("proposer", "acceptor") if (one := registry.registered[kind].get(fold(name)))]
    found = found or [registry.find("proposer", name, "proposer or acceptor", registry.registered["acceptor"])]
    findings = []
    with _tiny_model_lock, _without_warnings(), tempfile.TemporaryDirectory() as folder:
        for one in found:
            findings += _examine(one, _option_sets(one, options, registry, Path(folder, one.kind), plugins), plugins)
    return CheckReport(tuple(findings))
