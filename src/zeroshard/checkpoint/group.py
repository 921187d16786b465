"""The ranks that save or load one checkpoint: a data-parallel group, and its model-parallel partners' groups."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.control.votes import Merge
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.context import ShardContext


class CheckpointGroup:
    """Each data-parallel group holds one part of the model. The first rank of the first group leads."""

    def __init__(self, context: ShardContext, operation: str) -> None:
        self.session = context.session
        self.operation = operation
        self._sessions = [context.session, *([context.model_parallel] if context.model_parallel else [])]
        ours = context.session.world_ranks
        groups = context.model_parallel.collect(operation, ours) if context.model_parallel else [ours]
        self.groups = [list(group) for group in sorted(set(map(tuple, groups)))]
        self.part = self.groups.index(ours)
        self.number = sum(map(len, self.groups[: self.part])) + context.session.rank
        self.leads = self.number == 0
        self.world_size = world_size()

    @property
    def usable(self) -> bool:
        return all(session.usable for session in self._sessions)

    def agree(self, payload: Any, merge: Merge) -> Any:
        """`merge` must not mind getting a payload twice."""
        for session in self._sessions:
            payload = session.agree(self.operation, payload, merge)
        return payload

    def from_leader(self, payload: Any) -> Any:
        return self.agree(payload if self.leads else None, lambda ours, theirs: theirs if ours is None else ours)

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block raises on any rank, every rank gets a ZeroshardError. The job can go on."""
        with contextlib.ExitStack() as stack:
            for session in reversed(self._sessions):
                stack.enter_context(session.all_or_none(self.operation))
            with explained(self.operation):
                yield

    def has_died(self, rank: int) -> bool | None:
        """Whether a rank, as the world numbers it, is known to be dead. For any thread; ask again to learn more.

        None if there is no way to ask it.
        """
        for session in self._sessions:
            if isinstance(session, TreeSession) and rank in session.world_ranks and not session.closed.is_set():
                peer = session.world_ranks.index(rank)
                session.watchdog.look_around(self.operation, time.monotonic(), [peer])
                return peer in session.watchdog.gone
        return None


def world_size() -> int:
    """0 once there is no telling."""
    return dist.get_world_size() if dist.is_initialized() else 0


@contextlib.contextmanager
def explained(operation: str) -> Iterator[None]:
    try:
        yield
    except ZeroshardError:
        raise
    except Exception as error:
        raise ZeroshardError(f"{operation} failed with {type(error).__name__}: {error}") from error
