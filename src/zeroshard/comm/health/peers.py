"""What a rank says of itself when it is probed, and what another rank remembers of those answers."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from zeroshard.comm.channels.mailbox import Json
from zeroshard.comm.health.blocking_calls import Blocked, Counts
from zeroshard.comm.health.user_collectives import Issued

PROBE_EVERY = 1.0  # seconds


class Agreement(NamedTuple):
    """Where a rank waits for the others."""

    number: int
    operation: str


class Status(NamedTuple):
    """A rank's answer to a probe."""

    # Where it waits, if it does so in our own code. `Watchdog` explains these.
    agreement: Agreement | None = None
    optional_wait: int | None = None
    launched: int = 0
    priority: int = 0
    may_give_up: bool = False

    line: str = ""  # of the user's script. It is only for messages
    # On the CPU: the user's call in which it waits, or within an agreement its counts of such calls.
    blocked: Blocked | None = None
    counts: Counts = {}  # noqa: RUF012 (nothing changes an answer)
    # On an accelerator: the user's collectives so far, and the seconds for which its stream has stood still.
    on_nccl: Issued = {}  # noqa: RUF012
    on_gloo: Issued = {}  # noqa: RUF012
    stalled_for: float = 0.0

    @classmethod
    def from_json(cls, fields: Json) -> Status:
        status = cls(*fields)
        if status.agreement is not None:
            status = status._replace(agreement=Agreement(*status.agreement))
        if status.blocked is not None:
            status = status._replace(blocked=Blocked.from_json(*status.blocked))
        return status


@dataclass
class Peer:
    """Another rank's latest answer, and how long ago that was."""

    status: Status = Status()  # noqa: RUF009
    answered_at: float = 0.0
    blocked_since: float = 0.0  # in the same call of the user's
    silent_for: float | None = None  # seconds since an unanswered probe went out, while this rank was running
    examined_at: float = 0.0
    sign_of_life: Future[bool] | None = None  # once one has been asked for

    @property
    def last_seen(self) -> str:
        return self.status.line and f" (last seen at {self.status.line})"

    @property
    def place(self) -> str:
        """Where it is, in words."""
        status = self.status
        if self.silent_for is not None and self.silent_for > 2 * PROBE_EVERY:
            return f"does not answer{self.last_seen}"
        if status.blocked is not None:
            return f"is in {status.blocked.text}"
        if status.agreement is not None:
            return f"waits in {status.agreement.operation} at {status.line}"
        return f"is at {status.line}"
