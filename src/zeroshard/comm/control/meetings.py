"""Waits for all ranks that, unlike an agreement, some rank may never come to. See Note [Meetings]."""

# Note [Meetings]
# One rank alone may run forward, so a rank that wants a collective cannot insist that the others come. It offers to
# meet, and gives up once a peer is seen to be elsewhere. A meeting takes place on all ranks or on none: offers go up
# the tree of ranks, and the first rank decides each round once. A rank whose offer has left asks it to call the round
# off, and goes by its answer. The ranks that still wait then offer again, in the next round.

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.control.votes import Json, Merge
from zeroshard.comm.health import user_collectives
from zeroshard.comm.health.watchdog import Peer


class Wish(NamedTuple):
    """What a rank waits for, and how long."""

    operation: str
    priority: int  # above 0. Of two ranks that wait for different things, the one with the lower priority gives up
    patience: float  # seconds, for peers that are only slow
    patience_with_most: float = 0.0  # the same, while most of this rank's neighbours wait with it


class _Offer(NamedTuple):
    round: int
    key: Json  # offers match if they have the same
    payload: Json


class Meetings:
    """One session's. The thread that runs the loop calls it, and the listeners pass decisions and tallies on."""

    def __init__(self, session: TreeSession) -> None:
        self._session = session
        self._watchdog = session.watchdog
        self._mailbox = session.mailbox
        self._lock = threading.RLock()
        self._round = 0
        self._offers: dict[int, _Offer] = {}  # the latest of each child
        self._outcomes: dict[int, Json] = {}  # of the rounds that took place, until this rank has read them
        self._answers: dict[int, dict[int, tuple[int, bool]]] = {}  # by topic and sender
        self._tallies: dict[int, tuple[int, bool]] = {}  # by topic
        self._mailbox.on("offer", self._on_offer)
        self._mailbox.on("call off", self._on_call_off)
        self._mailbox.on("decided", self._on_decided)
        self._mailbox.on("answered", self._on_answered)
        self._mailbox.on("tallied", self._on_tallied)

    def meet(self, wish: Wish, payload: Json, merge: Merge) -> Json:
        """The ranks' merged payloads, or None if the meeting does not take place.

        Ranks meet only if they have launched the same collectives so far: ours, and the user's.
        """
        if not self._session.usable or self._watchdog.left:
            return None
        key = [wish.priority, self._watchdog.launched, self._watchdog.users.issued(with_all_ranks=True)]
        with self._waiting(wish) as wait:
            while True:
                offer = _Offer(self._round, key, payload)
                if not self._take_part(offer, merge, wait, wish.operation) or offer.round in self._outcomes:
                    return self._outcomes.pop(offer.round, None)

    def _take_part(self, offer: _Offer, merge: Merge, wait: Callable[..., bool], operation: str) -> bool:
        """Wait for one round to be decided. Returns False if this rank gave up."""
        children = self._session.children

        def decided() -> bool:
            return self._round != offer.round

        def children_match() -> bool:
            return all(child in self._offers and self._offers[child][:2] == offer[:2] for child in children)

        if not wait(lambda: decided() or children_match()):
            return False
        with self._lock:
            if decided():
                return True
            merged = functools.reduce(merge, (self._offers[child].payload for child in children), offer.payload)
            if self._session.parent is None:
                self._on_decided(self._session.rank, offer.round, merged)
                return True
        self._mailbox.send(self._session.parent, "offer", offer.round, offer.key, merged)
        if wait(decided):
            return True
        self._call_off(offer.round, operation)
        return False

    def _call_off(self, number: int, operation: str) -> None:
        self._mailbox.send(0, "call off", number)
        self._watchdog.until(lambda: self._round != number, operation)

    # A tally is a question that each rank answers once, when it can, and that nobody takes back.

    def answer(self, topic: int, number: int, yes: bool) -> None:
        """Answer a topic's question with this number. It does not block."""
        self._on_answered(self._session.rank, topic, number, yes)

    def all_said_yes(self, wish: Wish, topic: int, number: int) -> bool:
        """Block for the other ranks' answers. One that is elsewhere and has not answered counts as a no."""
        if not self._session.usable:
            return False
        with self._waiting(wish) as wait:
            wait(lambda: topic in self._tallies and self._tallies[topic][0] == number)
        return self._tallies.get(topic) == (number, True)

    # Giving up

    @contextlib.contextmanager
    def _waiting(self, wish: Wish) -> Iterator[Callable[[Callable[[], bool]], bool]]:
        """Gives a function that blocks until a condition holds, or returns False on giving up."""
        watchdog = self._watchdog
        start = time.monotonic()

        def deadline() -> float:
            """A peer that reads from this rank is not waiting for it, so the time counts from its last read."""
            patience = wish.patience
            if watchdog.most_wait_with(wish.priority, since=start):
                patience = max(patience, wish.patience_with_most)
            return max(start, self._session.last_served) + patience

        give_up = functools.partial(self._is_elsewhere, wish.priority)
        watchdog.may_give_up = math.isfinite(wish.patience)
        watchdog.priority = wish.priority
        try:
            yield lambda done: watchdog.until(done, wish.operation, give_up=give_up, deadline=deadline)
        finally:
            watchdog.priority = 0

    def _is_elsewhere(self, priority: int, peer: Peer) -> bool:
        return (
            peer.priority > priority
            or peer.launched > self._watchdog.launched
            or user_collectives.is_ahead(peer.issued, self._watchdog.users.issued())
            or peer.collective is not None
            or (peer.agreement is not None and peer.agreement.number >= self._session.agreements)
        )

    # Handlers, which mostly run on a listening thread

    def _on_offer(self, sender: int, *fields: Json) -> None:
        with self._lock:
            self._offers[sender] = _Offer(*fields)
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
            self._tell(self._session.children, "decided", number, outcome)
        self._watchdog.notify()

    def _on_answered(self, sender: int, topic: int, number: int, yes: bool) -> None:
        session = self._session
        with self._lock:
            answers = self._answers.setdefault(topic, {})
            answers[sender] = (number, yes)
            current = [said for answered, said in answers.values() if answered == number]
            if len(current) <= len(session.children):
                return
            del self._answers[topic]
            if session.parent is None:
                self._on_tallied(session.rank, topic, number, all(current))
            else:
                self._mailbox.send(session.parent, "answered", topic, number, all(current))

    def _on_tallied(self, sender: int, topic: int, number: int, yes: bool) -> None:
        self._tallies[topic] = (number, yes)
        self._tell(self._session.children, "tallied", topic, number, yes)
        self._watchdog.notify()

    def _tell(self, ranks: Sequence[int], kind: str, *fields: Json) -> None:
        for rank in ranks:
            self._mailbox.send(rank, kind, *fields)
