"""What ranks bring to an agreement, and how two ranks' contributions become one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, TypeVar

from zeroshard.comm.channels.mailbox import Json

Merge = Callable[[Json, Json], Json]
Value = TypeVar("Value")


class Vote(Protocol):
    """A named tuple whose fields are plain JSON."""

    def merge(self, other: Self, /) -> Self: ...


def first(ours: Value, theirs: Value) -> Value:
    """Merge by keeping the first rank's payload."""
    return ours


def if_alike(ours: Value, theirs: Value) -> Value | None:
    """Merge to None, unless every rank brought the same."""
    return ours if ours == theirs else None


class Alike(NamedTuple):
    """A vote whose value becomes None unless every rank brought the same."""

    value: int | None

    def merge(self, other: Alike) -> Alike:
        return Alike(if_alike(self.value, other.value))


class AnyRank(NamedTuple):
    """A vote that is true if it is on any rank."""

    value: bool

    def merge(self, other: AnyRank) -> AnyRank:
        return AnyRank(self.value or other.value)


NO_VOTE = AnyRank(False)


def union(ours: list[int], theirs: list[int]) -> list[int]:
    return sorted({*ours, *theirs})
