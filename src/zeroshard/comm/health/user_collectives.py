"""The user's own NCCL collectives: how many this rank has issued, and whether its compute stream is stuck in one."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist

from zeroshard import _compat

Issued = dict[str, int]  # by the name of the process group


class UsersCollectives:
    """NCCL does not block the host, so a rank's Python stack says nothing about its collectives. These two facts do.

    Only groups that hold another rank of the session count. Any thread may call any method.
    """

    def __init__(self, world_ranks: Sequence[int]) -> None:
        self.stream: torch.Stream | None = None  # where the user computes; None without an accelerator
        self._world_ranks = set(world_ranks)
        self._shared: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()
        self._baseline: Issued = {}
        self._lock = threading.Lock()
        self._mark: torch.Event | None = None
        self._marked_at = 0.0

    def issued(self, with_all_ranks: bool = False) -> Issued:
        """The count for each group, or for each that holds all of the session's ranks."""
        least = len(self._world_ranks) if with_all_ranks else 2
        return {name: count - self._baseline.get(name, 0) for name, count in self._totals(least).items()}

    def start_counting_anew(self) -> None:
        """Every rank calls this at the same agreement, once the counts differ though no stream is stuck."""
        self._baseline = self._totals(least=2)

    def stalled_for(self) -> float:
        """Seconds since an earlier call, if the stream has not yet finished what it had queued then. Otherwise 0."""
        if self.stream is None:
            return 0.0
        with self._lock:
            if self._mark is None or self._mark.query():
                self._mark = self.stream.record_event()
                self._marked_at = time.monotonic()
            return time.monotonic() - self._marked_at

    def abort(self) -> None:
        """End every collective that is under way on these groups."""
        for _, backend in self._backends(least=2):
            backend.abort()

    def _totals(self, least: int) -> Issued:
        return {name: _compat.sequence_number(backend) for name, backend in self._backends(least)}

    def _backends(self, least: int) -> list[tuple[str, _compat.Backend]]:
        """The NCCL backend of each group that has at least so many ranks in common with the session."""
        if self.stream is None:
            return []
        found: list[tuple[str, _compat.Backend]] = []
        for group, ranks in _compat.groups().items():
            if group not in self._shared:
                self._shared[group] = len(self._world_ranks.intersection(ranks))
            if self._shared[group] >= least and (backend := _compat.nccl_backend(group, self.stream.device)):
                found.append((group.group_name, backend))
        return found


def is_ahead(theirs: Issued, ours: Issued) -> bool:
    """Whether another rank has issued a collective that needs this one, which has not issued it yet."""
    return any(count > ours.get(name, count) for name, count in theirs.items())
