"""Puts the collectives that ranks want into one order, which a collective library needs. See Note [Sequencing]."""

# Note [Sequencing]
# NCCL cannot read one rank's memory without that rank's help, and all ranks must issue its collectives in one order.
# So a rank that wants a bucket says so up the tree of ranks, and the first rank orders the gather once all have asked.
# Prefetching hides that round trip. A rank that has waited a moment in vain marks its wish urgent, and then the gather
# is ordered at once: ranks that did not ask take part from their background thread, and drop the result.
# Any other collective is ordered only once all have asked. So no kernel waits on a device for a rank that is busy
# elsewhere, where it would hold up the gathers that this rank needs in order to ever arrive.

from __future__ import annotations

import threading
from collections.abc import Callable

from zeroshard.comm.session import Session
from zeroshard.comm.shard import Key

UNANIMOUS = -1  # first in the key of a collective that is never urgent, and never repeats


class Sequencer:
    """One model's. All the models of a group share `lock`, so their collectives have one order too."""

    def __init__(self, session: Session, name: str, execute: Callable[[Key, int], None], lock: threading.RLock) -> None:
        assert session.watch is not None
        self._session, self._execute, self._mailbox = session, execute, session.watch.mailbox
        self._want, self._order = f"want {name}", f"order {name}"
        self.lock = lock
        self._asking: dict[Key, set[int]] = {}
        self._orders = 0
        self._last_order: dict[Key, int] = {}
        self._mailbox.on(self._want, self._on_want)
        self._mailbox.on(self._order, self._on_order)

    def want(self, key: Key, urgent: bool) -> None:
        with self.lock:
            self._on_want(self._session.rank, key, self._session.epoch, self._orders, urgent)

    def _on_want(self, sender: int, key: Key, epoch: int, orders_seen: int, urgent: bool) -> None:
        session, key = self._session, (key[0], key[1])
        with self.lock:
            if orders_seen < self._last_order.get(key, 0):
                return  # it crossed an order for the same bucket, which grants it
            asking = self._asking.setdefault(key, set())
            asking.add(sender)
            if not urgent and len(asking) <= len(session.children):
                return
            if session.parent is None:
                self._on_order(session.rank, key, epoch)
            else:
                self._mailbox.send(session.parent, self._want, key, epoch, self._orders, urgent)

    def _on_order(self, sender: int, key: Key, epoch: int) -> None:
        key = key[0], key[1]
        with self.lock:
            self._orders += 1
            if key[0] != UNANIMOUS:
                self._last_order[key] = self._orders
            self._asking.pop(key, None)
            for child in self._session.children:
                self._mailbox.send(child, self._order, key, epoch)
            self._execute(key, epoch)
