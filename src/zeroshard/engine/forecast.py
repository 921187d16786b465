"""Which collectives a pass will need, going by earlier passes, and in which order to launch them. Pure arithmetic."""

from __future__ import annotations

import collections
import difflib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

_REMEMBERED = 12  # passes: twice the period of a GAN with five steps of its critic
_SETTLED = 4  # passes alike, after which an earlier one that differed no longer counts


class Entry(NamedTuple):
    """One collective of one model: the all-gather of a bucket, or a reduce-scatter."""

    model: int  # its serial
    number: int  # the bucket's serial, or n for the n-th reduction of the pass
    is_gather: bool


class History:
    """The collectives that this rank needed in its latest passes of one kind. Each pass's list is its trace."""

    def __init__(self) -> None:
        self.traces: collections.deque[list[Entry]] = collections.deque(maxlen=_REMEMBERED)
        self.passes = 0

    def add(self, trace: list[Entry]) -> None:
        if self.passes == 1:
            self.traces.clear()  # in the first pass, the scheduler kept buckets by a guess
        self.passes += 1
        self.traces.append(trace)

    def forecast(self) -> list[Entry]:
        """Return all that earlier passes needed. If they repeat, or their models do, take those of the same phase."""
        traces = list(self.traces)
        if not traces:
            return []
        period = _period(traces) or _period([{entry.model for entry in trace} for trace in traces]) or 1
        in_phase = traces[-period::-period]
        if in_phase[:_SETTLED] == [in_phase[0]] * _SETTLED:
            return in_phase[0]
        return functools.reduce(covering, in_phase)


def _period(items: Sequence[object]) -> int | None:
    """Return after how many items they repeat, if they have done so at least once."""
    periods = range(1, max(1, len(items) // 2) + 1)
    return next((period for period in periods if items[period:] == items[:-period]), None)


def covering(ours: list[Entry], theirs: list[Entry]) -> list[Entry]:
    """Merge two orders. Each keeps the order of its all-gathers, and each reduction comes at its later place."""
    if ours == theirs:
        return ours
    merged: list[Entry] = []
    matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
    for verdict, start, stop, their_start, their_stop in matcher.get_opcodes():
        merged += ours[start:stop]
        if verdict != "equal":
            merged += theirs[their_start:their_stop]
    last_place = {entry: place for place, entry in enumerate(merged)}
    return [entry for place, entry in enumerate(merged) if entry.is_gather or last_place[entry] == place]


def with_prefetching(trace: Sequence[Entry], nbytes: Callable[[Entry], int], lookahead: float) -> list[Entry]:
    """Move each reduction behind the next `lookahead` bytes of all-gathers, which will be launched ahead of it."""
    order = []
    waiting: collections.deque[tuple[Entry, float]] = collections.deque()  # each with the total that it waits for
    gathered = 0
    for entry in trace:
        if entry.is_gather:
            order.append(entry)
            gathered += nbytes(entry)
        else:
            waiting.append((entry, gathered + lookahead))
        while waiting and waiting[0][1] <= gathered:
            order.append(waiting.popleft()[0])
    return [*order, *(entry for entry, _ in waiting)]
