"""Adds to the default those proposers that offer themselves for a target, as long as the engine can start with them."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import torch

from forerun.core.api.plugin import Setup
from forerun.core.errors import ForerunError, describe, logger
from forerun.core.loader.checkpoint import Checkpoint, CheckpointInfo
from forerun.core.registry.registry import Registry
from forerun.core.registry.selection import Method, Selection

_Started = TypeVar("_Started")


def _volunteers(registry: Registry, selection: Selection, target: Checkpoint, setup: Setup) -> list[Method]:
    chosen = [method.choice.registration for method in selection.methods]
    checkpoint, methods = CheckpointInfo(target), []
    for one in registry.registered["proposer"].values():
        try:
            if one not in chosen and one.plugin.volunteers(checkpoint, setup):
                choice = one.choose({})
                methods.append(Method(one.name, choice, selection.most_nodes, selection.max_model_len))
        except Exception as error:
            logger.warning("%s failed to volunteer, and is passed over: %s", one, describe(error))
    return methods


def start_with_volunteers(
    registry: Registry, selection: Selection, target: Checkpoint, setup: Setup, start: Callable[[Selection], _Started]
) -> _Started:
    """Try `start` with all volunteers, then with each alone, then with none. Only that last failure is an error."""
    volunteers = _volunteers(registry, selection, target, setup) if selection.by_default else []
    teams = [volunteers] * (len(volunteers) > 1) + [[one] for one in volunteers] + [[]]
    reason = ""
    for team in teams:
        try:
            started = start(dataclasses.replace(selection, methods=(*selection.methods, *team)))
            break
        except (ForerunError, torch.OutOfMemoryError) as error:
            if not team:
                raise
            reason = reason or str(error)
    if left_out := [one.label for one in volunteers if one not in team]:
        logger.warning("the default speculation goes without %s, as: %s", " and ".join(left_out), reason)
    return started
