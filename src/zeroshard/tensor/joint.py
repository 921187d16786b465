"""Reads that one rank may make alone, but that all ranks often make together, as those of a state dict are."""

from __future__ import annotations

from typing import Any

import torch

from zeroshard import _compat
from zeroshard.comm.control.meetings import READING_SPEED, PassKind
from zeroshard.comm.control.session import Session
from zeroshard.comm.control.votes import if_alike
from zeroshard.comm.server import READING
from zeroshard.memory.shard import Shard
from zeroshard.tensor.context import ShardContext

_PIECE = 1 << 24  # elements: all that passes through the device at a time, for a tensor that goes to the host
_LEAST_WAIT = 0.05  # seconds in which a meeting can take place, if all ranks are there


class JointRead:
    """The reads of one state dict. They are all-gathers for as long as every rank asks for the same tensors."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._is_joint = True

    def gather(
        self, context: ShardContext, shard: Shard, start: int, stop: int, device: torch.device
    ) -> torch.Tensor | None:
        """Return elements [start, stop) of a tensor on `device`, or None if this rank must read alone. It blocks."""
        if not self._is_joint or context.on_host or start == stop:
            return None
        self._is_joint = False

        # Allocate first. Once the ranks have met, each must launch the all-gathers.
        dtype = shard.buffer.dtype
        values = torch.empty(stop - start, dtype=dtype, device=device)
        scratch = None
        if device != context.device:
            try:
                scratch = torch.empty(min(stop - start, _PIECE), dtype=dtype, device=context.device)
            except torch.OutOfMemoryError:
                return None

        session = context.session
        with session.uninterrupted(READING):
            what = [context.mesh.shard_size, *shard.key, start, stop]
            if not (session.has_peers and all_have_come(session, what, values.nbytes, self._total_bytes)):
                return None
            with session.failing_together(READING):
                for number, piece in enumerate(values.split(_PIECE)):
                    into = piece if scratch is None else scratch[: piece.numel()]
                    work = context.all_gather(shard, start + number * _PIECE, into)
                    session.poll(work.is_over, READING)
                    work.wait(READING)
                    if into is not piece:
                        piece.copy_(into)
        session.refuse_if_aborted()  # an aborted all-gather ends too
        self._is_joint = True
        return values


def all_have_come(session: Session, what: list[Any], nbytes: int, total_bytes: int, least_wait: float = 0.0) -> bool:
    """Say whether every rank is between passes, and about to read the same. One rank alone may ask.

    This read is of `nbytes`, and one of several that make `total_bytes`.
    """
    is_between_passes = session.end_pass is None and not _compat.in_backward()
    if not (is_between_passes and session.on_the_loops_thread()) or session.is_forked:
        return False
    meetings = session.meetings
    request = meetings.request_for("a read of the weights", PassKind.READ, total_bytes)
    request = request._replace(timeout=max(request.timeout, least_wait))
    # In a list, since a meeting that gives None has not taken place.
    outcome = meetings.try_agree(request, [what], lambda ours, theirs: [if_alike(ours[0], theirs[0])])
    if outcome is None:
        meetings.alone[PassKind.READ] = session.agreements, max(_LEAST_WAIT, nbytes / READING_SPEED)
        return False
    meetings.alone.pop(PassKind.READ, None)
    return outcome[0] is not None
