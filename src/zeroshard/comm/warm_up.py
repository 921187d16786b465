"""Has NCCL connect within `prepare`, so that no step blocks for it or finds the card too full for its buffers.

NCCL chooses an algorithm by the collective and its size. It connects each at its first use, and that call blocks the
host until all ranks have come. Nothing can interrupt it, so another thread makes the calls while the loop's thread
watches for a death.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

import torch

from zeroshard.comm import operations
from zeroshard.comm.channels import worker
from zeroshard.comm.control.session import PREPARING, Session
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.launcher import Launcher, Transfer
from zeroshard.comm.operations import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, Operation
from zeroshard.comm.transport import Ranks


class Use(NamedTuple):
    """A collective that a model will launch."""

    kind: str
    ranks: Ranks
    length: int = 1  # the elements of one rank's part
    dtype: torch.dtype = torch.float32


class WarmUp:
    """One session's. Every rank makes the same calls, and they block."""

    def __init__(self, session: Session) -> None:
        self.has_all_to_all = True  # gloo lacks it for some devices
        self._session = session
        self._launcher = session.shared(Launcher)
        self._done: set[Use] = set()

    def run(self, uses: Iterable[Use], device: torch.device) -> None:
        """Launch each collective that is new, and wait for it. Sizes within a factor of two count as one."""
        session = self._session
        new = []
        for use in uses:
            similar = use._replace(length=use.length.bit_length())
            if len(use.ranks) > 1 and similar not in self._done:
                self._done.add(similar)
                new.append(use)
        if not isinstance(session, TreeSession):
            return

        with session.mutation(PREPARING):  # even with nothing new, since other ranks' communicators may have
            for use in new:
                self._run(session, use, device)

    def _run(self, session: TreeSession, use: Use, device: torch.device) -> None:
        operation = _operation(use, session.rank, device)
        ready = self._launcher.inbound.mark()
        launched = worker.run_apart("connect", lambda: self._launch(use.ranks, operation, ready))
        launched.add_done_callback(session.watchdog.notify)
        deadline = time.monotonic() + max(session.time_limit, session.watchdog.timeout)
        if not session.watchdog.until(launched.done, PREPARING, give_up=lambda _: False, deadline=lambda: deadline):
            raise session.fail(
                f"NCCL has stalled: all ranks are in {PREPARING}, but it has not connected them for their first "
                f"{use.kind} within the process group's time limit. NCCL_DEBUG=INFO shows where it waits."
            )
        transfer = session.wait(launched, PREPARING)
        if transfer is not None:
            session.poll(transfer.is_over, PREPARING)
            transfer.wait(PREPARING)

    def _launch(self, ranks: Ranks, operation: Operation, ready: torch.Event | None) -> Transfer | None:
        try:
            return self._launcher.queue(ranks, operation, ready, operation)
        except RuntimeError as error:
            if operation.kind != ALL_TO_ALL or "not support" not in str(error):
                raise
        self.has_all_to_all = False
        return None


def _operation(use: Use, rank: int, device: torch.device) -> Operation:
    """Make the collective, over zeros. Like the step's, it works in place where it can."""
    if use.kind == ALL_REDUCE:
        return operations.all_reduce(torch.zeros(use.length, dtype=use.dtype, device=device))
    whole = torch.zeros(use.length * len(use.ranks), dtype=use.dtype, device=device)
    part = whole.view(len(use.ranks), -1)[use.ranks.index(rank)]
    if use.kind == ALL_GATHER:
        return operations.all_gather(whole, part)
    if use.kind == REDUCE_SCATTER:
        return operations.reduce_scatter(part, whole)
    return operations.all_to_all(torch.empty_like(whole), whole)
