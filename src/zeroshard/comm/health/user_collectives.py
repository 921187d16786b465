"""The user's own collectives on an accelerator: how many this rank has issued, and whether its stream is stuck."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.channels.mailbox import hang_up

Issued = dict[str, int]  # by the name of the process group


class UserCollectives:
    """Reads the counts that torch's backends keep anyway, so nothing of torch.distributed is wrapped.

    Except in `totals`, only groups that hold another rank of the session count. Any thread may call any method.
    """

    def __init__(self, world_ranks: Sequence[int]) -> None:
        self.stream: torch.Stream | None = None  # where the user computes; None without an accelerator
        self._world_ranks = set(world_ranks)
        self._groups: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()  # ranks in common
        self._nccl_baseline: Issued = {}
        self._gloo_baseline: Issued = {}
        self._lock = threading.Lock()
        self._mark: torch.Event | None = None
        self._marked_at = 0.0

    def on_nccl(self, with_all_ranks: bool = False) -> Issued:
        """Return the count of collectives for each group, or for each that holds all of the session's ranks."""
        backends = self._backends("nccl", len(self._world_ranks) if with_all_ranks else 2)
        return {name: _compat.sequence_number(each) - self._nccl_baseline.get(name, 0) for name, each in backends}

    def totals(self, of_subgroups: bool) -> tuple[int, ...]:
        """Return the count of every backend, even of a group whose other ranks lie outside the session.

        With `of_subgroups`, take only NCCL's, and only of the groups that lack some rank of the session.
        """
        backends = self._backends("nccl", 1)
        if of_subgroups:
            with_all_ranks = dict(self._backends("nccl", len(self._world_ranks)))
            backends = [(name, each) for name, each in backends if name not in with_all_ranks]
        else:
            backends += self._backends("gloo", 1)
        return tuple(_compat.sequence_number(each) for _, each in backends)

    def restart_nccl_counts(self) -> None:
        """Count from zero. Every rank calls this at one agreement, if the counts differ though no stream is stuck."""
        self._nccl_baseline = {name: _compat.sequence_number(each) for name, each in self._backends("nccl", 2)}

    def on_gloo(self) -> Issued:
        """Return the count of calls for each group, since the last agreement.

        gloo counts sends and receives too, of which ranks may make different numbers. So a higher count than another
        rank's is a reason for that rank to stop waiting, and never the proof of a fault.
        """
        backends = self._backends("gloo", 2)
        return {name: _compat.sequence_number(each) - self._gloo_baseline.get(name, 0) for name, each in backends}

    def enter_agreement(self) -> Issued:
        """Restart the counts of gloo's calls, follow the user to another stream, and return `on_nccl` for the vote."""
        if self.stream is None:
            return {}
        self.stream = torch.accelerator.current_stream(self.stream.device_index)
        self._gloo_baseline = {name: _compat.sequence_number(each) for name, each in self._backends("gloo", 2)}
        return self.on_nccl(with_all_ranks=True)

    def stalled_for(self) -> float:
        """Return the seconds since an earlier call, if the stream has not finished what it had queued then, or 0."""
        if self.stream is None:
            return 0.0
        with self._lock:
            if self._mark is None or self._mark.query():
                self._mark = self.stream.record_event()
                self._marked_at = time.monotonic()
            return time.monotonic() - self._marked_at

    def abort(self) -> None:
        """End every NCCL collective that is under way on these groups."""
        for _, backend in self._backends("nccl", 2):
            backend.abort()

    def hang_up_gloo(self) -> None:
        """Make a call raise that waits on any gloo group which the user has used since the last agreement."""
        counts = self.on_gloo()
        for name, backend in self._backends("gloo", 2):
            if counts.get(name):
                hang_up(backend)

    def _backends(self, kind: str, least: int) -> list[tuple[str, _compat.Backend]]:
        """List the backends of this kind, of the groups that have at least so many ranks in common with the session."""
        if self.stream is None:
            return []
        device = self.stream.device if kind == "nccl" else torch.device("cpu")
        found: list[tuple[str, _compat.Backend]] = []
        for group, ranks in _compat.groups().items():
            if group not in self._groups:
                self._groups[group] = len(self._world_ranks.intersection(ranks))
            if self._groups[group] >= least and (backend := _compat.backend_of(group, device, kind)):
                found.append((group.group_name, backend))
        return found


def is_ahead(theirs: Issued, ours: Issued) -> bool:
    """Say whether another rank has issued a collective that needs this one, which has not issued it yet."""
    return any(count > ours.get(name, count) for name, count in theirs.items())
