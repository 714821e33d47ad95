"""`forerun.check`."""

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
from forerun.frontends.check.acceptors import AcceptorRuns
from forerun.frontends.check.findings import CheckReport, Finding, Notes
from forerun.frontends.check.proposer_runs import ProposerRuns
from forerun.frontends.check.proposers import check_proposer
from forerun.frontends.check.stage import LAYERS, NODES, ON_STAGE, VOCABULARY, WIDTH, settings_for, stage
from forerun.frontends.check.watching import account_of
from forerun.training.collect.collecting import collect_with
from forerun.training.options import CollectOptions, TrainOptions
from forerun.training.train.starting import train_with

_taking_turns = threading.Lock()  # on the tiny models


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The engine's, on this thread: the report says the same, and a random model's drafts are always poor."""
    logger, thread = logging.getLogger("forerun"), threading.get_ident()

    def elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(elsewhere)


def _trained_head(name: str, folder: Path, plugins: Sequence[object]) -> str:
    settings, store, head = settings_for(str(stage(VOCABULARY).folder)), folder / "features", folder / "head"
    prompts = [{"prompt_token_ids": [token, token + 1]} for token in range(24)]
    collect_with(settings, CollectOptions(out=store, method=name, max_tokens=24), prompts, plugins, False)
    brief = TrainOptions(method=name, features=store, out=head, steps=6, batch_tokens=128, num_speculative_tokens=NODES)
    train_with(settings, brief, plugins, False)
    return str(head)


def _option_sets(
    one: Registration, given: Mapping[str, Any] | None, registry: Registry, folder: Path, plugins: Sequence[object]
) -> list[dict[str, Any]]:
    (own := folder / "own").mkdir(parents=True)
    setup = CheckSetup(str(stage(VOCABULARY).folder), VOCABULARY, WIDTH, LAYERS, NODES, own)
    try:
        sets = [fold_keys(options, str(one)) for options in one.plugin.options_to_check(setup)] or [{}]
    except Exception as error:
        raise ConfigError(f"{one} failed in options_to_check(): {account_of(error)}") from error
    sets = sets if given is None else [sets[0] | fold_keys(given, "the options")]
    if (
        "model" in one.option_names
        and fold(one.name) in registry.registered["trainer"]
        and any("model" not in options for options in sets)
    ):
        sets = [head | options for head in [{"model": _trained_head(one.name, folder, plugins)}] for options in sets]
    for options in sets:
        try:
            one.choose(options)
        except ConfigError as error:
            hint = "; give --options, or define options_to_check()" * ("is required" in str(error))
            raise ConfigError(f"{error}{hint}") from None
    return sets


def _examine(one: Registration, sets: Sequence[Mapping[str, Any]], plugins: Sequence[object]) -> list[Finding]:
    notes = Notes(f"{one} (from {one.package})")
    for options in sets:
        try:
            if one.kind == "proposer":
                check_proposer(ProposerRuns(one, options, notes, plugins))
            else:
                AcceptorRuns(one, options, notes, plugins).check()
            notes.ran("exceptions", "inputs")
        except ForerunError as error:
            notes.circumstances = ON_STAGE
            notes.fail(
                "exceptions", f"the engine cannot start with it: {str(error).replace(f'check:{one.kind}', one.name)}"
            )
    return notes.findings()


def check(name: str, options: Mapping[str, Any] | None = None, *, plugins: Iterable[object] = ()) -> CheckReport:
    """Run the proposer or acceptor of this name on a tiny model. `plugins` are as for `Engine`."""
    registry, findings = Registry(plugins := listed(plugins)), []
    found = [
        registry.registered[kind][fold(name)]
        for kind in ("proposer", "acceptor")
        if fold(name) in registry.registered[kind]
    ]
    found = found or [registry.find("proposer", name, "proposer or acceptor", registry.registered["acceptor"])]
    with _taking_turns, _without_warnings(), tempfile.TemporaryDirectory() as folder:
        for one in found:
            findings += _examine(one, _option_sets(one, options, registry, Path(folder, one.kind), plugins), plugins)
    return CheckReport(tuple(findings))
