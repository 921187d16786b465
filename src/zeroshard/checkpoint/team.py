"""The ranks that save or load one checkpoint: a data-parallel group, and its model-parallel partners' groups."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from zeroshard.comm.session import Merge, Session
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.backing import Home


class Team:
    """Each data-parallel group holds one part of the model. The first rank of the first group leads."""

    def __init__(self, home: Home, doing: str) -> None:
        self.session, self.doing = home.session, doing
        self._sessions = [home.session, *([home.partners] if home.partners else [])]
        ours = world_ranks(home.session)
        groups = home.partners.collect(doing, ours) if home.partners else [ours]
        self.groups = [list(group) for group in sorted(set(map(tuple, groups)))]
        self.part = self.groups.index(ours)
        self.number = sum(map(len, self.groups[: self.part])) + home.session.rank
        self.leads = self.number == 0
        self.world_size = world_size()

    @property
    def usable(self) -> bool:
        return all(session.usable for session in self._sessions)

    def meet(self, payload: Any, merge: Merge) -> Any:
        """`merge` must not mind getting a payload twice."""
        for session in self._sessions:
            payload = session.meet(self.doing, payload, merge)
        return payload

    def from_leader(self, payload: Any) -> Any:
        return self.meet(payload if self.leads else None, lambda ours, theirs: theirs if ours is None else ours)

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block raises on any rank, every rank gets a ZeroshardError. The job can go on."""
        with contextlib.ExitStack() as stack:
            for session in reversed(self._sessions):
                stack.enter_context(session.all_or_none(self.doing))
            with explained(self.doing):
                yield

    def has_died(self, rank: int) -> bool:
        """Whether a rank, as the world numbers it, is known to be dead. For any thread; ask again to learn more."""
        for watch in (session.watch for session in self._sessions):
            if watch is not None and rank in watch.names and (peer := watch.names.index(rank)) not in watch.left:
                if peer in watch.gone:
                    return True
                watch.mailbox.send(peer, "probe")  # only a send shows that a connection has closed
        return False


def world_ranks(session: Session) -> list[int]:
    """The session's ranks as the world numbers them. A session outlives `destroy_process_group()`."""
    if session.watch is not None:
        return list(session.watch.names)
    return dist.get_process_group_ranks(session.group) if dist.is_initialized() else [0]


def world_size() -> int:
    """0 once there is no telling."""
    return dist.get_world_size() if dist.is_initialized() else 0


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except ZeroshardError:
        raise
    except Exception as error:
        raise ZeroshardError(f"{doing} failed with {type(error).__name__}: {error}") from error
