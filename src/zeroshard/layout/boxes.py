"""Which elements of a whole tensor a part of it holds. Pure arithmetic, shared by the engine and by checkpoints."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Runs = tuple[tuple[int, int], ...]  # of indices, each as (start, stop), in the order in which the part holds them
Slices = tuple[slice, ...]


class Box(NamedTuple):
    """A part has one run in each dimension, unless its placement is strided."""

    whole: tuple[int, ...]  # the whole tensor's shape
    runs: tuple[Runs, ...]

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> Box:
        return cls(tuple(shape), tuple(((0, size),) if size else () for size in shape))

    @classmethod
    def from_json(cls, whole: list[int], runs: list[list[list[int]]]) -> Box:
        return cls(tuple(whole), tuple(tuple((start, stop) for start, stop in each) for each in runs))

    def as_json(self) -> list[list[Any]]:
        return [list(self.whole), [list(map(list, each)) for each in self.runs]]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in runs) for runs in self.runs)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def at_place(self, place: int) -> Box:
        """The part at this place, among equal ones that follow each other in the first dimension."""
        rows = self.shape[0]
        return Box(self.whole, (((place * rows, (place + 1) * rows),), *self.runs[1:]))

    def rows(self, start: int, stop: int) -> Box:
        """These of the part's own rows."""
        kept = []
        at = 0
        for low, high in self.runs[0]:
            kept.append((low + max(0, start - at), min(high, low + stop - at)))
            at += high - low
        return Box(self.whole, (tuple(run for run in kept if run[0] < run[1]), *self.runs[1:]))

    def overlaps(self, other: Box) -> Iterator[tuple[Slices, Slices]]:
        """Each block of elements that both parts hold: where it lies in this one, and where in the other."""
        for block in itertools.product(*map(_overlaps, self.runs, other.runs)):
            yield tuple(ours for ours, _ in block), tuple(theirs for _, theirs in block)


def runs_of(indices: Sequence[int]) -> Runs:
    stretches = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    runs = ([index for _, index in stretch] for _, stretch in stretches)
    return tuple((run[0], run[-1] + 1) for run in runs)


def _overlaps(ours: Runs, theirs: Runs) -> list[tuple[slice, slice]]:
    found = []
    for (start, stop, shift), (other_start, other_stop, other_shift) in itertools.product(
        *map(_shifts, (ours, theirs))
    ):
        low = max(start, other_start)
        high = min(stop, other_stop)
        if low < high:
            found.append((slice(low + shift, high + shift), slice(low + other_shift, high + other_shift)))
    return found


def _shifts(runs: Runs) -> Iterator[tuple[int, int, int]]:
    """Each run, with what turns its indices into the part's own."""
    at = 0
    for start, stop in runs:
        yield start, stop, at - start
        at += stop - start
