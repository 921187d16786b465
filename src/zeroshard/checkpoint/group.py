"""The ranks that save or load one checkpoint: a data-parallel group, and its model-parallel partners' groups."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from zeroshard.comm import model_parallel
from zeroshard.comm.control.votes import Merge
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.context import ShardContext


class CheckpointGroup:
    """Each data-parallel group holds one part of the model. The first rank of the first group leads."""

    def __init__(self, context: ShardContext, operation: str) -> None:
        self.session = context.session
        self.copies = context.shared.copies
        self.operation = operation
        across = context.model_parallel
        self._sessions = context.sessions
        ours = context.session.world_ranks
        own = {str(ours): [ours, across.stage if across and across.tensor_groups else ours]}
        parts = sorted(context.agree_across_the_model(operation, own, operator.or_).values())
        self.groups = [ranks for ranks, _ in parts]
        stages = list(dict.fromkeys(str(stage) for _, stage in parts))
        self.stages = len(stages)  # of a pipeline. Tensor-parallel parts are of one stage
        self.stage_of_parts = [stages.index(str(stage)) for _, stage in parts]
        self.part = self.groups.index(ours)
        self.stage = self.stage_of_parts[self.part]
        self.number = sum(map(len, self.groups[: self.part])) + context.session.rank
        self.leads = self.number == 0
        self.world_size = world_size()

    @property
    def usable(self) -> bool:
        return all(session.usable for session in self._sessions)

    def agree(self, payload: Any, merge: Merge) -> Any:
        """`merge` must not mind getting a payload twice."""
        return model_parallel.agree(self._sessions, self.operation, payload, merge)

    def from_leader(self, payload: Any) -> Any:
        return self.agree(payload if self.leads else None, lambda ours, theirs: theirs if ours is None else ours)

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block raises on any rank, every rank gets a ZeroshardError. The job can go on."""
        with model_parallel.all_or_none(self._sessions, self.operation), explained(self.operation):
            yield

    def has_died(self, rank: int) -> bool | None:
        """Whether a rank, as the world numbers it, is known to be dead. For any thread; ask again to learn more.

        None if there is no way to ask it.
        """
        for session in self._sessions:
            if (has_died := session.has_died(rank, self.operation)) is not None:
                return has_died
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
