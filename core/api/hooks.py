"""The pluggy hooks. They run once, at start-up; the step loop calls plain objects."""

from collections.abc import Mapping
from typing import Any, Protocol

import pluggy

PROJECT = "forerun"  # also the entry-point group
hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)
Spellings = Mapping[tuple[str, str], Mapping[str, Any]]


class Register(Protocol):
    """The function that each hook is given, to register its plugins with."""

    def __call__(
        self,
        name: str,
        plugin: type,
        *,
        default: bool = False,
        spellings: Spellings | None = None,
        standby: bool = False,
    ) -> None:
        """Offer the class `plugin` under `name`.

        `default` makes it the choice when the user names none; one package's default proposers combine. `spellings`
        lists other ways to choose it: each (key, value) of a `speculative_config`, with the options that it implies.
        A proposer on `standby` joins whichever others are chosen, for the requests that its `prepare_request` takes.
        """


@_hookspec
def register_proposers(register: Register) -> None:
    """Register subclasses of `Proposer`."""


@_hookspec
def register_acceptors(register: Register) -> None:
    """Register subclasses of `Acceptor`."""


@_hookspec
def register_observers(register: Register) -> None:
    """Register subclasses of `Observer`."""


@_hookspec
def register_trainers(register: Register) -> None:
    """Register subclasses of `Trainer`, each under its proposer's name."""
