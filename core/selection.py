"""Reads a `speculative_config`: which proposer and acceptor it means, and whose each option is."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from forerun.core.errors import ConfigError, ModelError, Whole, describe, explain, unknown
from forerun.core.models.checkpoint import CheckpointInfo
from forerun.core.registry import Choice, Registration, Registry

logger = logging.getLogger("forerun")

NO_METHOD = "none"
# vLLM's configs spell out what they leave unset: null, or false for these switches, which we do not have.
_SWITCHES = (
    "disable_eagle_block_drop",
    "disable_padded_drafter_batch",
    "enable_adaptive_verification",
    "parallel_drafting",
    "use_heterogeneous_vocab",
    "use_local_argmax_reduction",
)


class _CoreKeys(BaseModel):
    method: str | None = None
    acceptance: str | None = None
    num_speculative_tokens: Whole | None = Field(default=None, ge=1)
    max_model_len: Whole | None = Field(default=None, ge=1)


@dataclass(frozen=True)
class Selection:
    proposer: Choice | None
    acceptor: Choice
    num_speculative_tokens: int | None
    max_model_len: int | None  # longer requests go on without drafts


def _by_spelling(registry: Registry, kind: str, options: dict[str, Any], named: str | None) -> str | None:
    """Replace another engine's way of choosing a plugin by that plugin's options, and return the name now chosen."""
    for registration in registry.registered[kind].values():
        for (key, value), implied in registration.spellings.items():
            if not (isinstance(options.get(key), str) and options[key] == value):
                continue
            if named not in (None, registration.name):
                raise ConfigError(f"{key}={value!r} chooses {registration}, but {named!r} is chosen too; drop one")
            del options[key]
            named = registration.name
            for option, setting in implied.items():
                if options.setdefault(option, setting) != setting:
                    raise ConfigError(f"{key}={value!r} contradicts {option}={options[option]!r}; drop one")
    return named


def _default(registry: Registry, kind: str, key: str) -> Registration:
    defaults = [registration for registration in registry.registered[kind].values() if registration.default]
    if len(defaults) != 1:
        claims = ", ".join(f"{one} from {one.package}" for one in defaults) or "none; is forerun installed with pip?"
        raise ConfigError(f"set {key!r} in speculative_config: there is no single default {kind} ({claims})")
    return defaults[0]


def _claim(registration: Registration, checkpoint: CheckpointInfo) -> int:
    try:
        return int(registration.plugin.recognises(checkpoint))
    except ModelError:
        raise
    except Exception as error:
        logger.warning("%s failed in recognises(), and is passed over: %s", registration, describe(error))
        return 0


def _by_checkpoint(registry: Registry, model: Any, revision: Any) -> Registration:
    checkpoint = CheckpointInfo(model, revision)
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
    return ConfigError(f"speculative_config: {unknown('option', key, keys)}")


def select(registry: Registry, config: Mapping[str, Any]) -> Selection:
    config = {key: value for key, value in config.items() if value is not None and (value or key not in _SWITCHES)}
    if isinstance(config.get("method"), list | tuple):
        raise ConfigError("speculative_config: combining methods is not available yet; set 'method' to one name")
    try:
        core = _CoreKeys.model_validate(config)
    except ValidationError as error:
        raise ConfigError(f"speculative_config: {explain(error, _CoreKeys, 'option')}") from None
    options = {key: value for key, value in config.items() if key not in _CoreKeys.model_fields}

    proposer: Registration | None = None
    if core.method == NO_METHOD:
        for key in (key for key in config if key != "method"):
            raise ConfigError(f"speculative_config: {key!r} has no effect with method {NO_METHOD!r}; drop one of them")
    elif (method := _by_spelling(registry, "proposer", options, core.method)) is not None:
        proposer = registry.find("proposer", method, "method", [NO_METHOD])
    elif options.get("model") is not None:
        proposer = _by_checkpoint(registry, options["model"], options.get("revision"))
    else:
        proposer = _default(registry, "proposer", "method")
    if (acceptance := _by_spelling(registry, "acceptor", options, core.acceptance)) is not None:
        acceptor = registry.find("acceptor", acceptance, "acceptance")
    else:
        acceptor = _default(registry, "acceptor", "acceptance")

    chosen = [one for one in (proposer, acceptor) if one]
    for key, value in options.items():
        if not any(key in one.option_names for one in chosen):
            raise _refuse_key(registry, key, value, chosen)

    def with_options(one: Registration) -> Choice:
        known = core.model_dump(exclude_unset=True) | options
        return one.choose({key: known[key] for key in one.option_names if key in known})

    return Selection(
        with_options(proposer) if proposer else None,
        with_options(acceptor),
        core.num_speculative_tokens,
        core.max_model_len,
    )
