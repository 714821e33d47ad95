"""Reads a `speculative_config`: which proposers and acceptor it means, and which of them each option is for."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from forerun.core.config.settings import SPECULATIVE
from forerun.core.config.spelling import fold, fold_keys
from forerun.core.errors import (
    ConfigError,
    KeyPath,
    ModelError,
    Whole,
    describe,
    explain,
    key_error,
    logger,
    under,
    unknown,
)
from forerun.core.loader.checkpoint import CheckpointInfo
from forerun.core.registry.registry import Choice, Registration, Registry

NO_METHOD = "none"
# vLLM's configs spell out what they leave unset: null, or false for these switches, most of which we lack.
SWITCHES = (
    "disable_eagle_block_drop",
    "disable_padded_drafter_batch",
    "enable_adaptive_verification",
    "parallel_drafting",
    "use_heterogeneous_vocab",
    "use_local_argmax_reduction",
)


class _MethodKeys(BaseModel):
    """The keys that the core reads itself in each entry of a list of methods."""

    method: str | None = None
    num_speculative_tokens: Whole | None = Field(default=None, ge=1)
    max_model_len: Whole | None = Field(default=None, ge=1)

    @property
    def plain(self) -> bool:
        return self.method is not None and fold(self.method) == NO_METHOD


class _CoreKeys(_MethodKeys):
    """The keys that the core reads itself at the top of a `speculative_config`."""

    acceptance: str | None = None
    enable_adaptive_verification: bool = False  # num_speculative_tokens is then only the most that the budget takes
    standby: bool = True


_Keys = TypeVar("_Keys", bound=_MethodKeys)
_Entry = tuple[Registration, dict[str, Any]]  # a plugin, and the keys that are set for it alone


@dataclass(frozen=True)
class Method:
    """A chosen proposer, with its options and limits."""

    label: str  # its name, numbered if an earlier entry has it too
    choice: Choice
    num_speculative_tokens: int | None  # the most nodes that it drafts
    max_model_len: int | None  # longer requests go on without it

    def reach(self, own_context: int | None, context: int) -> int:
        """The longest request that it drafts for, given its proposer's context and the target's."""
        return min(limit for limit in (context, own_context, self.max_model_len) if limit is not None)


@dataclass(frozen=True)
class Selection:
    """The proposers and the acceptor that a `speculative_config` chooses."""

    methods: tuple[Method, ...]
    acceptor: Choice
    num_speculative_tokens: int | None  # None lets the budget set itself
    by_default: bool  # the user has chosen no method
    max_model_len: int | None = None  # as the user has set it for all methods
    most_nodes: int | None = None  # likewise `num_speculative_tokens`, whether or not the budget works under it
    standby: tuple[Registration, ...] = ()  # the proposers that join the chosen ones, for some requests


def _refuse(problem: str, *key: str | int) -> ConfigError:
    return key_error(f"{SPECULATIVE}: {problem}", *key)


def _by_spelling(registry: Registry, kind: str, options: dict[str, Any], named: str | None) -> str | None:
    """Replace another engine's way of choosing a plugin by that plugin's options, and return the name now chosen."""
    for registration in registry.registered[kind].values():
        for (key, value), implied in registration.spellings.items():
            if not (isinstance(options.get(key), str) and fold(options[key]) == fold(value)):
                continue
            if named is not None and fold(named) != fold(registration.name):
                raise key_error(f"{key}={value!r} chooses {registration}, but {named!r} is chosen too; drop one", key)
            del options[key]
            named = registration.name
            for option, setting in implied.items():
                if options.setdefault(option, setting) != setting:
                    raise key_error(f"{key}={value!r} contradicts {option}={options[option]!r}; drop one", key)
    return named


def _defaults(registry: Registry, kind: str, key: str) -> list[Registration]:
    """Return the default plugins. Only one package's proposers combine, so installing another adds none unasked."""
    defaults = [registration for registration in registry.registered[kind].values() if registration.default]
    if len({one.package for one in defaults} if kind == "proposer" else defaults) != 1:
        claims = ", ".join(f"{one} from {one.package}" for one in defaults) or "none; is forerun installed with pip?"
        raise ConfigError(f"set {key!r} in speculative_config: there is no single default {kind} ({claims})")
    return defaults


def _claim(registration: Registration, checkpoint: CheckpointInfo) -> int:
    try:
        return int(registration.plugin.recognises(checkpoint))
    except ModelError:
        raise
    except Exception as error:
        logger.warning("%s failed in recognises(), and is passed over: %s", registration, describe(error))
        return 0


def _by_checkpoint(registry: Registry, model: Any, revision: Any) -> Registration:
    checkpoint = CheckpointInfo(*(one.strip() if isinstance(one, str) else one for one in (model, revision)))
    claims = [(_claim(one, checkpoint), one) for one in registry.registered["proposer"].values()]
    strongest = max((strength for strength, _ in claims), default=0)
    claimants = [one for strength, one in claims if strength == strongest > 0]
    if len(claimants) != 1:
        who = " and ".join(map(str, claimants)) or "no installed proposer"
        raise key_error(f"the drafter {model!r:.80} is recognised by {who}; set 'method' in {SPECULATIVE}", "model")
    return claimants[0]


def _refuse_key(registry: Registry, key: str, value: Any, chosen: list[Registration]) -> ConfigError:
    everyone = [*registry.registered["proposer"].values(), *registry.registered["acceptor"].values()]
    spellings = [spelling for one in everyone for spelling in one.spellings]
    if owners := [str(one) for one in everyone if key in one.option_names]:
        return _refuse(f"{key!r} is an option of {' or '.join(owners)}; choose that, or drop it", key)
    if values := [known for spelt, known in spellings if spelt == key]:
        return _refuse(unknown(key, str(value), values), key)
    keys = {*_CoreKeys.model_fields, *(spelt for spelt, _ in spellings)}
    keys.update(name for one in chosen for name in one.option_names)
    keys.update(difflib.get_close_matches(key, [name for one in everyone for name in one.option_names], 1, 0.85))
    return _refuse(unknown("option", key, keys), key)


def _read(config: Mapping[str, Any], keys: type[_Keys]) -> tuple[_Keys, dict[str, Any]]:
    """Split a table into the core's own keys and the plugins' options."""
    config = {
        key: value
        for key, value in config.items()
        if value is not None and not (key in SWITCHES and fold(value) in ("false", "0"))
    }
    try:
        return keys.model_validate(config), {key: config[key] for key in config if key not in keys.model_fields}
    except ValidationError as error:
        raise _refuse(explain(error, keys, "option"), *error.errors()[0]["loc"][:1]) from None


def _proposers(registry: Registry, method: str | None, options: dict[str, Any]) -> list[Registration]:
    if method and (names := re.split(r"\s*[,+]\s*", method))[1:]:
        raise _refuse(f"'method' joins several as a list; write {json.dumps(names)}", "method")
    spelt = (
        value for one in registry.registered["proposer"].values() for key, value in one.spellings if key == "method"
    )
    if method and fold(method) in map(fold, spelt):
        options["method"], method = method, None
    if (method := _by_spelling(registry, "proposer", options, method)) is not None:
        with under("method"):
            return [registry.find("proposer", method, "method", [NO_METHOD])]
    if options.get("model") is not None:
        return [_by_checkpoint(registry, options["model"], options.get("revision"))]
    return _defaults(registry, "proposer", "method")


def _entry(registry: Registry, entry: Any, index: int) -> _Entry:
    """Read one entry of a list of methods."""
    with under("method", index):
        table = {"method": entry} if isinstance(entry, str) else entry
        table = fold_keys(table, SPECULATIVE) if isinstance(table, Mapping) else {}
        if table.get("method") is None and table.get("model") is None:
            raise _refuse(f"each entry of 'method' is a name, or a table with a 'method', not {entry!r:.60}")
        keys, options = _read(table, _MethodKeys)
        if keys.plain:
            raise _refuse(f"{NO_METHOD!r} cannot be combined with methods; take it off the list", "method")
        [proposer] = _proposers(registry, keys.method, options)
        for key in options.keys() - proposer.option_names:
            raise _refuse(f"{proposer}: {unknown('option', key, proposer.option_names)}", key)
    return proposer, options | keys.model_dump(exclude_unset=True, exclude={"method"})


def _acceptor(registry: Registry, named: str | None, options: dict[str, Any]) -> Registration:
    if (name := _by_spelling(registry, "acceptor", options, named)) is None:
        return _defaults(registry, "acceptor", "acceptance")[0]
    with under("acceptance"):
        return registry.find("acceptor", name, "acceptance")


def select_acceptor(registry: Registry, config: Mapping[str, Any]) -> tuple[Choice, int | None]:
    """Read a table that has only an acceptor's keys. Returns the acceptor and `num_speculative_tokens`."""
    options = {key: value for key, value in fold_keys(config, "acceptance").items() if value is not None}
    acceptor = _acceptor(registry, options.pop("acceptance", None), options)
    nodes = _read(options, _MethodKeys)[0].num_speculative_tokens
    own = {key: options[key] for key in options if key != "num_speculative_tokens" or key in acceptor.option_names}
    return acceptor.choose(own), nodes


def select_observer(registry: Registry, name: str, options: Mapping[str, Any]) -> Choice:
    blamed = partial(under, "observers", name)
    with blamed():
        observer = registry.find("observer", name, "observer")
    return observer.choose(options, blamed)


def _check_owners(registry: Registry, options: dict[str, Any], chosen: list[_Entry]) -> None:
    """Refuse a top-level option that reaches none of the chosen plugins."""
    for key, value in options.items():
        if not (owners := [own for one, own in chosen if key in one.option_names]):
            raise _refuse_key(registry, key, value, [one for one, _ in chosen])
        if all(key in own for own in owners):
            raise _refuse(f"{key!r} is also set in each entry that takes it; drop one", key)


def _choosing_key(plugin: Registration, config: dict[str, Any]) -> str:
    """Return the top-level key that chose a plugin. For a default plugin, the config lacks that key."""
    spellings = [key for key, _ in plugin.spellings]
    keys = ["method", *spellings, "model"] if plugin.kind == "proposer" else ["acceptance", *spellings]
    return next((key for key in keys if config.get(key) is not None), keys[0])


def select(registry: Registry, config: Mapping[str, Any]) -> Selection:
    with under(SPECULATIVE):
        config = fold_keys(config, SPECULATIVE)
        listed = isinstance(config.get("method"), list | tuple)
        core, options = _read({**config, "method": None} if listed else config, _CoreKeys)
        shared = core.model_dump(exclude_unset=True, exclude={"method", "enable_adaptive_verification", "standby"})
        entries: list[_Entry] = []
        if listed:
            if not (entries := [_entry(registry, entry, index) for index, entry in enumerate(config["method"])]):
                raise _refuse(f"'method' is an empty list; name a method, or {NO_METHOD!r}", "method")
        elif not core.plain:
            entries = [(proposer, {}) for proposer in _proposers(registry, core.method, options)]
        else:
            for key in core.model_dump(exclude_unset=True, exclude={"method"}) | options:
                raise _refuse(f"{key!r} has no effect with method {NO_METHOD!r}; drop one of them", key)
        acceptor = _acceptor(registry, core.acceptance, options)
        _check_owners(registry, options, [*entries, (acceptor, {})])

    def choose(plugin: Registration, own: dict[str, Any], entry: KeyPath = ()) -> Choice:
        given = shared | options | own
        paths = {key: (SPECULATIVE, key) for key in config} | {key: (SPECULATIVE, *entry, key) for key in own}
        chosen_by = "method" if entry else _choosing_key(plugin, config)
        blamed = partial(under, SPECULATIVE, *entry, chosen_by, elsewhere=paths)
        return plugin.choose({key: given[key] for key in plugin.option_names if key in given}, blamed)

    methods = []
    for index, (proposer, own) in enumerate(entries):
        if (proposer, own) in entries[:index]:
            raise _refuse(f"'method' lists {proposer} twice with the same options; drop one", SPECULATIVE, "method")
        earlier = sum(other is proposer for other, _ in entries[:index])
        label = f"{proposer.name}#{earlier + 1}" if earlier else proposer.name
        choice = choose(proposer, own, ("method", index) if listed else ())
        limits = shared | own
        methods.append(Method(label, choice, limits.get("num_speculative_tokens"), limits.get("max_model_len")))
    by_default = config.get("method") is None and config.get("model") is None
    nodes = None if core.enable_adaptive_verification else core.num_speculative_tokens
    limits = {"max_model_len": core.max_model_len, "most_nodes": core.num_speculative_tokens}
    others = (one for one in registry.registered["proposer"].values() if all(one is not own for own, _ in entries))
    standby = tuple(one for one in others if one.standby and entries and core.standby)
    return Selection(tuple(methods), choose(acceptor, {}), nodes, by_default, standby=standby, **limits)
