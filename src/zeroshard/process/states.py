"""Checked changes of state. Each shows in the `zeroshard` logger at debug level."""

import enum
import logging
from collections.abc import Collection, Mapping
from typing import TypeVar

logger = logging.getLogger("zeroshard")
State = TypeVar("State", bound=enum.Enum)


def transition(owner: str, old: State, new: State, allowed: Mapping[State, Collection[State]]) -> State:
    """Return `new`, having checked that `allowed` lets it follow `old`. `owner` names what changes, for the log."""
    if new not in allowed[old]:
        raise AssertionError(f"{owner} cannot go from {old} to {new}. This is a fault in zeroshard.")
    logger.debug("%s: %s -> %s", owner, old, new)
    return new
