"""A record of the collectives that this rank has put on its accelerator, until they are known to be over."""

from __future__ import annotations

import collections
import contextlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from zeroshard import _compat
from zeroshard.layout.sizes import format_bytes
from zeroshard.process.streams import SideStream

_BATCH = 64  # launches that are forgotten after one look at the device
_NAMED = 8  # ranks that a message lists


@dataclass(eq=False)
class Communicator:
    name: str  # the same on all of its ranks
    ranks: Sequence[int]  # of the session
    backend: _compat.Backend
    stream: SideStream


@dataclass(eq=False)
class Launch:
    """One collective. All the ranks of its communicator give it the same number."""

    communicator: Communicator
    number: int
    kind: str  # the name of its function, such as "all_gather"
    nbytes: int  # of its larger side
    ready: torch.Event | None  # what it waits for, besides the collectives before it on its stream
    end: torch.Event
    queued_at: float = field(default_factory=time.perf_counter)
    _is_over: bool = False

    def is_ready(self) -> bool:
        return self.ready is None or self.ready.query()

    def is_over(self) -> bool:
        self._is_over = self._is_over or self.end.query()
        return self._is_over

    def describe(self, world_ranks: Sequence[int]) -> str:
        ranks = [str(world_ranks[rank]) for rank in self.communicator.ranks]
        if len(ranks) > _NAMED:
            ranks = [*ranks[:2], "...", ranks[-1]]
        return (
            f"the {kind_in_words(self.kind)} of {format_bytes(self.nbytes)} between ranks {', '.join(ranks)} "
            f"(collective {self.number} of {self.communicator.name})"
        )


def kind_in_words(kind: str) -> str:
    return kind.replace("_", "-")


class Launches:
    """Those of one stream run in this order. The launching thread adds to them, and any thread may look.

    No method blocks. Those that look at the device raise RuntimeError if a collective has failed.
    """

    def __init__(self) -> None:
        self._pending: collections.deque[Launch] = collections.deque()
        self._counts: collections.Counter[str] = collections.Counter()  # by communicator
        self.total = 0
        self.were_aborted = False  # if so, the shards on the device may hold anything

    def add(
        self, communicator: Communicator, kind: str, nbytes: int, ready: torch.Event | None, end: torch.Event
    ) -> None:
        number = self._counts[communicator.name] + 1
        self._pending.append(Launch(communicator, number, kind, nbytes, ready, end))
        self._counts[communicator.name] = number  # last, so that another thread finds all that have been counted
        self.total += 1
        if len(self._pending) >= 2 * _BATCH:
            last_by_stream = {each.communicator.stream: each for each in itertools.islice(self._pending, _BATCH)}
            if all(each.is_over() for each in last_by_stream.values()):
                for _ in range(_BATCH):
                    self._pending.popleft()

    @property
    def are_piling_up(self) -> bool:
        return len(self._pending) > 2 * _BATCH

    def oldest_unfinished(self) -> Launch | None:
        return next((launch for launch in list(self._pending) if not launch.is_over()), None)

    def seconds_ahead(self) -> float | None:
        """Return how long ago the host launched the collective that the device has yet to finish. None without any."""
        now = queued_at = time.perf_counter()
        with contextlib.suppress(RuntimeError):
            for launch in itertools.takewhile(lambda each: not each.is_over(), reversed(self._pending)):
                queued_at = launch.queued_at
        return now - queued_at if self.total else None

    def has_begun(self, communicator: str, number: int) -> bool:
        """Say whether this rank's device has come to a collective, so that it needs nothing more from this rank."""
        if self._counts[communicator] < number:
            return False
        latest: dict[SideStream, Launch] = {}
        for launch in list(self._pending):
            stream = launch.communicator.stream
            if (launch.communicator.name, launch.number) == (communicator, number):
                return (stream not in latest or latest[stream].is_over()) and launch.is_ready()
            latest[stream] = launch
        return True
