"""The ranks outside a process group that hold the rest of its model: its other slices, and its other stages."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from zeroshard.comm.channels.mailbox import Json
from zeroshard.comm.control.session import Session
from zeroshard.comm.control.votes import Merge


@dataclass(frozen=True)
class ModelParallel:
    """Each group is this rank's along one dimension of the mesh. Between them, `sessions` reach all those ranks."""

    sessions: tuple[Session, ...]
    tensor_groups: tuple[dist.ProcessGroup, ...]  # whose ranks have the same modules, and replicate plain parameters
    stage_groups: tuple[dist.ProcessGroup, ...]  # whose ranks have no parameter in common
    is_split: bool  # on a mesh or by `experts`, in any stage, and not only by `model_parallel_group`

    @property
    def stage(self) -> int:
        number = 0
        for group in self.stage_groups:
            number = number * group.size() + group.rank()
        return number


def fail_together(sessions: Sequence[Session]) -> None:
    """From now on, a failure of one ends them all. Their ranks cannot go on without each other."""
    for session in sessions:
        session.fail_with(sessions)


def agree(sessions: Sequence[Session], operation: str, payload: Json, merge: Merge) -> Json:
    """Agree through one session after another. `merge` must not mind getting a payload twice."""
    for session in sessions:
        payload = session.agree(operation, payload, merge)
    return payload


@contextlib.contextmanager
def all_or_none(sessions: Sequence[Session], operation: str) -> Iterator[None]:
    """Run a block on the ranks of all these sessions. If it raised on any, raise on all."""
    with contextlib.ExitStack() as stack:
        for session in reversed(sessions):
            stack.enter_context(session.all_or_none(operation))
        yield
