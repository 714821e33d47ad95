"""Reads a `speculative_config`: which proposers and acceptor it means, and whose each option is."""

import difflib
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from forerun.core.config.spelling import fold, fold_keys
from forerun.core.errors import ConfigError, ModelError, Whole, describe, explain, unknown
from forerun.core.loader.checkpoint import CheckpointInfo
from forerun.core.registry.registry import Choice, Registration, Registry

logger = logging.getLogger("forerun")

NO_METHOD = "none"
# vLLM's configs spell out what they leave unset: null, or false for these switches, which we do not have.
SWITCHES = (
    "disable_eagle_block_drop",
    "disable_padded_drafter_batch",
    "enable_adaptive_verification",
    "parallel_drafting",
    "use_heterogeneous_vocab",
    "use_local_argmax_reduction",
)


class _MethodKeys(BaseModel):
    method: str | None = None
    num_speculative_tokens: Whole | None = Field(default=None, ge=1)
    max_model_len: Whole | None = Field(default=None, ge=1)

    @property
    def plain(self) -> bool:
        return self.method is not None and fold(self.method) == NO_METHOD


class _CoreKeys(_MethodKeys):
    acceptance: str | None = None


_Keys = TypeVar("_Keys", bound=_MethodKeys)


@dataclass(frozen=True)
class Method:
    label: str  # its name, numbered if an earlier entry has it too
    choice: Choice
    num_speculative_tokens: int | None  # the most that it offers
    max_model_len: int | None  # longer requests go on without it

    def reach(self, own_context: int | None, context: int) -> int:
        """The longest request that it drafts for, given its proposer's context and the target's."""
        return min(limit for limit in (context, own_context, self.max_model_len) if limit is not None)


@dataclass(frozen=True)
class Selection:
    methods: tuple[Method, ...]
    acceptor: Choice
    num_speculative_tokens: int | None  # None lets the budget set itself
    by_default: bool  # the user has chosen no method


def _by_spelling(registry: Registry, kind: str, options: dict[str, Any], named: str | None) -> str | None:
    """Replace another engine's way of choosing a plugin by that plugin's options, and return the name now chosen."""
    for registration in registry.registered[kind].values():
        for (key, value), implied in registration.spellings.items():
            if not (isinstance(options.get(key), str) and fold(options[key]) == fold(value)):
                continue
            if named is not None and fold(named) != fold(registration.name):
                raise ConfigError(f"{key}={value!r} chooses {registration}, but {named!r} is chosen too; drop one")
            del options[key]
            named = registration.name
            for option, setting in implied.items():
                if options.setdefault(option, setting) != setting:
                    raise ConfigError(f"{key}={value!r} contradicts {option}={options[option]!r}; drop one")
    return named


def _defaults(registry: Registry, kind: str, key: str) -> list[Registration]:
    """Several only if they are proposers of one package, so that installing another cannot join them unasked."""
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
        raise ConfigError(f"the drafter {model!r:.80} is recognised by {who}; set 'method' in speculative_config")
    return claimants[0]


def _refuse_key(registry: Registry, key: str, value: Any, chosen: list[Registration]) -> ConfigError:
    everyone = [*registry.registered["proposer"].values(), *registry.registered["acceptor"].values()]
    spellings = [spelling for one in everyone for spelling in one.spellings]
    if owners := [str(one) for one in everyone if key in one.option_names]:
        return ConfigError(
            f"speculative_config: {key!r} is an option of {' or '.join(owners)}; choose that, or drop it"
        )
    if values := [known for spelt, known in spellings if spelt == key]:
        return ConfigError(f"speculative_config: {unknown(key, str(value), values)}")
    keys = {*_CoreKeys.model_fields, *(spelt for spelt, _ in spellings)}
    keys.update(name for one in chosen for name in one.option_names)
    keys.update(difflib.get_close_matches(key, [name for one in everyone for name in one.option_names], 1, 0.85))
    return ConfigError(f"speculative_config: {unknown('option', key, keys)}")


def _read(config: Mapping[str, Any], keys: type[_Keys]) -> tuple[_Keys, dict[str, Any]]:
    """The core's keys of a table, and the rest."""
    config = {
        key: value
        for key, value in config.items()
        if value is not None and not (key in SWITCHES and fold(value) in ("false", "0"))
    }
    try:
        return keys.model_validate(config), {key: config[key] for key in config if key not in keys.model_fields}
    except ValidationError as error:
        raise ConfigError(f"speculative_config: {explain(error, keys, 'option')}") from None


def _proposers(registry: Registry, method: str | None, options: dict[str, Any]) -> list[Registration]:
    if method and (names := re.split(r"\s*[,+]\s*", method))[1:]:
        raise ConfigError(f"speculative_config: 'method' joins several as a list; write {json.dumps(names)}")
    if (method := _by_spelling(registry, "proposer", options, method)) is not None:
        return [registry.find("proposer", method, "method", [NO_METHOD])]
    if options.get("model") is not None:
        return [_by_checkpoint(registry, options["model"], options.get("revision"))]
    return _defaults(registry, "proposer", "method")


def _entry(registry: Registry, entry: Any) -> tuple[Registration, dict[str, Any]]:
    """One member of a list of methods, with its own keys."""
    table = {"method": entry} if isinstance(entry, str) else entry
    table = fold_keys(table, "speculative_config") if isinstance(table, Mapping) else table
    if not (isinstance(table, Mapping) and any(table.get(key) is not None for key in ("method", "model"))):
        raise ConfigError(
            f"speculative_config: each entry of 'method' is a name, or a table with a 'method', not {entry!r:.60}"
        )
    keys, options = _read(table, _MethodKeys)
    if keys.plain:
        raise ConfigError(f"speculative_config: {NO_METHOD!r} cannot be combined with methods; take it off the list")
    [proposer] = _proposers(registry, keys.method, options)
    for key in options.keys() - proposer.option_names:
        raise ConfigError(f"speculative_config: {proposer}: {unknown('option', key, proposer.option_names)}")
    return proposer, options | keys.model_dump(exclude_unset=True, exclude={"method"})


def _acceptor(registry: Registry, named: str | None, options: dict[str, Any]) -> Registration:
    if (name := _by_spelling(registry, "acceptor", options, named)) is not None:
        return registry.find("acceptor", name, "acceptance")
    return _defaults(registry, "acceptor", "acceptance")[0]


def select_acceptor(registry: Registry, config: Mapping[str, Any]) -> tuple[Choice, int | None]:
    """From a table that has only an acceptor's keys. With its `num_speculative_tokens`."""
    options = {key: value for key, value in fold_keys(config, "acceptance").items() if value is not None}
    acceptor = _acceptor(registry, options.pop("acceptance", None), options)
    nodes = _read(options, _MethodKeys)[0].num_speculative_tokens
    own = {key: options[key] for key in options if key != "num_speculative_tokens" or key in acceptor.option_names}
    return acceptor.choose(own), nodes


def select(registry: Registry, config: Mapping[str, Any]) -> Selection:
    config = fold_keys(config, "speculative_config")
    listed = isinstance(config.get("method"), list | tuple)
    core, options = _read({**config, "method": None} if listed else config, _CoreKeys)
    shared = core.model_dump(exclude_unset=True, exclude={"method"})
    entries: list[tuple[Registration, dict[str, Any]]] = []
    if listed:
        if not (entries := [_entry(registry, entry) for entry in config["method"]]):
            raise ConfigError(f"speculative_config: 'method' is an empty list; name a method, or {NO_METHOD!r}")
    elif not core.plain:
        entries = [(proposer, {}) for proposer in _proposers(registry, core.method, options)]
    else:
        for key in shared | options:
            raise ConfigError(f"speculative_config: {key!r} has no effect with method {NO_METHOD!r}; drop one of them")
    acceptor = _acceptor(registry, core.acceptance, options)

    chosen = [*entries, (acceptor, {})]
    for key, value in options.items():
        if not (owners := [own for one, own in chosen if key in one.option_names]):
            raise _refuse_key(registry, key, value, [one for one, _ in chosen])
        if all(key in own for own in owners):
            raise ConfigError(f"speculative_config: {key!r} is also set in each entry that takes it; drop one")

    def with_options(one: Registration, own: dict[str, Any]) -> Choice:
        known = shared | options | own
        return one.choose({key: known[key] for key in one.option_names if key in known})

    methods = []
    for index, (proposer, own) in enumerate(entries):
        if (proposer, own) in entries[:index]:
            raise ConfigError(f"speculative_config: 'method' lists {proposer} twice with the same options; drop one")
        earlier, known = sum(other is proposer for other, _ in entries[:index]), shared | own
        label = f"{proposer.name}#{earlier + 1}" if earlier else proposer.name
        limits = (known.get("num_speculative_tokens"), known.get("max_model_len"))
        methods.append(Method(label, with_options(proposer, own), *limits))
    by_default = config.get("method") is None and config.get("model") is None
    return Selection(tuple(methods), with_options(acceptor, {}), core.num_speculative_tokens, by_default)
