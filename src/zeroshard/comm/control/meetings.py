"""Waits for all ranks that, unlike an agreement, some rank may never come to. See Note [Meetings]."""

# Note [Meetings]
# One rank alone may run forward, so a rank that wants a collective cannot insist that the others come. It proposes a
# meeting, and gives up once a peer is seen to be elsewhere. A meeting takes place on all ranks or on none: proposals go
# up the tree of ranks, and the first rank decides each round once. A rank whose proposal has left asks the first rank
# to call the round off, and goes by its answer. The ranks that still wait then propose again, in the next round.
#
# Note [Late or elsewhere]
# A rank stops waiting at once if a peer is seen to be elsewhere: in an agreement, a collective or another kind of pass.
# Otherwise it cannot tell a peer that is late from one that waits for a file which this rank will write. Reading alone
# is right for the second, and for the first it would send the whole model through the host of every rank that waits.
# So it waits longer, the more likely it is that all ranks will come:
#
#                          few ranks wait     most of its neighbours wait with it
#   without gradients      SHORT_WAIT         LONG_WAIT
#   with gradients         LONG_WAIT          the process group's time limit
#
# It always waits at least as long as reading would take.

from __future__ import annotations

import enum
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from zeroshard.comm.channels.mailbox import Json
from zeroshard.comm.control.votes import Merge
from zeroshard.comm.health.peers import Status
from zeroshard.comm.health.watchdog import Watchdog

SHORT_WAIT = 1.0  # seconds
LONG_WAIT = 40.0
READING_SPEED = 1e9  # bytes a second, through the host


class PassKind(enum.IntEnum):
    """Only passes of one kind meet. Of two ranks in different kinds, the one with the lower value gives up."""

    READ = 1  # no pass, but a state dict
    INFERENCE = 2
    FORWARD = 3  # with gradients enabled
    LOCAL_BACKWARD = 4  # one that averages nothing: under no_sync(), of a frozen model, or for autograd.grad
    BACKWARD = 5


class Request(NamedTuple):
    """What a rank waits for, and for how many seconds if its peers are only slow."""

    operation: str
    priority: int  # a kind of pass, or above them all
    timeout: float
    timeout_if_most_wait: float = 0.0
    can_go_on_alone: bool = True  # if not, giving up only puts the wait off


class Meetings:
    """The meetings of a group with no other process in it, which all take place at once."""

    def __init__(self) -> None:
        # For each kind of pass that this rank last ran alone: the agreements before it, and the seconds that it took.
        self.alone: dict[PassKind, tuple[int, float]] = {}

    def request_for(self, operation: str, kind: PassKind, nbytes: int) -> Request:
        """Decide how long to wait for the others, before reading `nbytes` alone. See Note [Late or elsewhere]."""
        return Request(operation, kind, 0.0)

    def try_agree(self, request: Request, payload: Json, merge: Merge) -> Json:
        """Block for the ranks' merged payloads, or return None if the meeting does not take place."""
        return payload

    def count_launch(self) -> None:
        """Count one more collective of an agreed order. Ranks meet only if they have launched equally many."""

    def answer(self, topic: int, number: int, yes: bool, if_all_agree: Callable[[], None] = lambda: None) -> None:
        """Answer a topic's question with this number, once. It does not block, and cannot be taken back.

        The function is called on any thread, once every rank has said yes.
        """
        if yes:
            if_all_agree()

    def all_answered_yes(self, request: Request, topic: int, number: int) -> bool:
        """Block for the other ranks' answers. A rank that is elsewhere and has not answered counts as a no."""
        return True


class _Proposal(NamedTuple):
    round: int
    key: Json  # proposals match if they have the same
    payload: Json


class TreeMeetings(Meetings):
    """The meetings of several processes. The loop's thread calls it, and the listeners pass the outcomes on."""

    def __init__(self, watchdog: Watchdog, parent: int | None, children: Sequence[int]) -> None:
        super().__init__()
        self._watchdog = watchdog
        self._mailbox = watchdog.mailbox
        self._parent = parent
        self._children = children
        self._lock = threading.RLock()
        self._round = 0
        self._proposals: dict[int, _Proposal] = {}  # the latest of each child
        self._outcomes: dict[int, Json] = {}  # of the rounds that took place, until this rank has read them
        self._answers: dict[int, dict[int, tuple[int, bool]]] = {}  # by topic and sender
        self._tallies: dict[int, tuple[int, bool]] = {}  # by topic
        self._if_all_agree: dict[int, tuple[int, Callable[[], None]]] = {}  # by topic, for the latest answer
        self._mailbox.on("propose", self._on_proposal)
        self._mailbox.on("call off", self._on_call_off)
        self._mailbox.on("decided", self._on_decided)
        self._mailbox.on("answered", self._on_answered)
        self._mailbox.on("tallied", self._on_tallied)

    def request_for(self, operation: str, kind: PassKind, nbytes: int) -> Request:
        agreements, seconds = self.alone.get(kind, (None, 0.0))
        if agreements == self._watchdog.agreements:  # the others have not come back since, so lose no more than then
            return Request(operation, kind, seconds)
        reading = nbytes / READING_SPEED
        if kind <= PassKind.INFERENCE:
            return Request(operation, kind, max(SHORT_WAIT, reading), LONG_WAIT)
        return Request(operation, kind, max(LONG_WAIT, reading), self._watchdog.time_limit)

    def try_agree(self, request: Request, payload: Json, merge: Merge) -> Json:
        watchdog = self._watchdog
        if not watchdog.is_healthy or watchdog.left:
            return None
        # Ranks meet only if they have launched the same collectives so far: ours, and the user's.
        key = [request.priority, watchdog.launched, watchdog.issued.on_nccl(with_all_ranks=True)]
        start = time.monotonic()
        try:
            while True:
                own = _Proposal(self._round, key, payload)
                if not self._take_part(own, merge, request, start) or own.round in self._outcomes:
                    return self._outcomes.pop(own.round, None)
                # Another rank has called that round off, and may come to the next.
        finally:
            watchdog.priority = 0

    def _take_part(self, own: _Proposal, merge: Merge, request: Request, start: float) -> bool:
        """Wait until one round is decided. Return False if this rank has given up."""
        proposals = self._proposals

        def can_go_on() -> bool:
            if self._round != own.round:
                return True
            return all(child in proposals and proposals[child][:2] == own[:2] for child in self._children)

        if not self._wait(can_go_on, request, start):
            return False
        with self._lock:
            if self._round != own.round:
                return True
            merged = functools.reduce(merge, (proposals[child].payload for child in self._children), own.payload)
            if self._parent is None:
                self._on_decided(self._watchdog.rank, own.round, merged)
                return True
        self._mailbox.send(self._parent, "propose", own.round, own.key, merged)
        if self._wait(lambda: self._round != own.round, request, start):
            return True
        # The first rank may be deciding at this moment. If the meeting takes place after all, this rank is in it.
        self._mailbox.send(0, "call off", own.round)
        self._watchdog.until(lambda: self._round != own.round, request.operation)
        return False

    def count_launch(self) -> None:
        self._watchdog.launched += 1

    def answer(self, topic: int, number: int, yes: bool, if_all_agree: Callable[[], None] = lambda: None) -> None:
        self._if_all_agree[topic] = number, if_all_agree
        self._on_answered(self._watchdog.rank, topic, number, yes)

    def all_answered_yes(self, request: Request, topic: int, number: int) -> bool:
        if not self._watchdog.is_healthy:
            return False
        try:
            self._wait(lambda: topic in self._tallies and self._tallies[topic][0] == number, request, time.monotonic())
        finally:
            self._watchdog.priority = 0
        return self._tallies.get(topic) == (number, True)

    # Giving up

    def _wait(self, done: Callable[[], bool], request: Request, start: float) -> bool:
        """Block until `done()`, or return False on giving up. The caller resets the priority that peers now see."""
        watchdog = self._watchdog
        watchdog.may_give_up = request.can_go_on_alone and math.isfinite(request.timeout)
        watchdog.priority = request.priority
        return watchdog.until(
            done,
            request.operation,
            give_up=functools.partial(self._is_elsewhere, request.priority),
            deadline=start + request.timeout,
            postpone=functools.partial(self._deadline, request, start),
        )

    def _deadline(self, request: Request, start: float) -> float:
        """Count the time from a peer's last read of this rank, since a peer that reads is not waiting for it."""
        timeout = request.timeout
        if self._watchdog.most_wait_with(request.priority, since=start):
            timeout = max(timeout, request.timeout_if_most_wait)
        return max(start, self._watchdog.last_served) + timeout

    def _is_elsewhere(self, priority: int, peer: Status) -> bool:
        watchdog = self._watchdog
        return (
            peer.priority > priority
            or peer.launched > watchdog.launched
            or watchdog.may_need_this_rank(peer)
            or (peer.agreement is not None and peer.agreement.number >= watchdog.agreements)
        )

    # Handlers, which mostly run on a listening thread

    def _on_proposal(self, sender: int, *fields: Json) -> None:
        with self._lock:
            self._proposals[sender] = _Proposal(*fields)
        self._watchdog.notify()

    def _on_call_off(self, sender: int, number: int) -> None:
        with self._lock:
            if self._round == number:
                self._on_decided(sender, number, None)

    def _on_decided(self, sender: int, number: int, outcome: Json) -> None:
        with self._lock:
            if outcome is not None:
                self._outcomes[number] = outcome
            self._round = number + 1
            for child in self._children:
                self._mailbox.send(child, "decided", number, outcome)
        self._watchdog.notify()

    def _on_answered(self, sender: int, topic: int, number: int, yes: bool) -> None:
        with self._lock:
            answers = self._answers.setdefault(topic, {})
            answers[sender] = (number, yes)
            current = [said for answered, said in answers.values() if answered == number]
            if len(current) <= len(self._children):
                return
            del self._answers[topic]
            if self._parent is None:
                self._on_tallied(sender, topic, number, all(current))
            else:
                self._mailbox.send(self._parent, "answered", topic, number, all(current))

    def _on_tallied(self, sender: int, topic: int, number: int, yes: bool) -> None:
        if yes and self._if_all_agree[topic][0] == number:
            self._if_all_agree[topic][1]()
        self._tallies[topic] = (number, yes)
        for child in self._children:
            self._mailbox.send(child, "tallied", topic, number, yes)
        self._watchdog.notify()
