"""Puts the collectives that ranks want into one order, which a collective library needs. See Note [Sequencing]."""

# Note [Sequencing]
# NCCL cannot read one rank's memory without that rank's help, and all ranks must launch its collectives in one order.
# So a rank that wants a bucket says so up the tree of ranks, and the first rank orders the all-gather once all have
# asked. Prefetching hides that round trip. A rank that has waited a moment in vain marks its request urgent, and then
# the all-gather is ordered at once: ranks that did not ask take part from their worker thread, and drop the result.
# Any other collective is ordered only once all have asked. So no kernel waits on a device for a rank that is busy
# elsewhere, where it would hold up the all-gathers that this rank needs in order to ever arrive.

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from zeroshard.comm.control.tree import TreeSession
from zeroshard.memory.shard import Key

UNANIMOUS = -1  # the serial in the key of a collective that is never urgent, and never repeats


class Sequencer:
    """One model's. All the models of a group share `lock`, so their collectives have one order too.

    `execute(key, version)` is called for each collective in that order, on every rank, and must not block.
    """

    def __init__(
        self, session: TreeSession, name: str, execute: Callable[[Key, int], None], lock: threading.RLock
    ) -> None:
        self.lock = lock
        self._session = session
        self._execute = execute
        self._want = f"want {name}"
        self._order = f"order {name}"
        self._asking: dict[Key, set[int]] = {}  # which of this rank and its children want each collective
        self._orders = 0
        self._last_order: dict[Key, int] = {}
        session.mailbox.on(self._want, self._on_want)
        session.mailbox.on(self._order, self._on_order)

    def want(self, key: Key, urgent: bool) -> None:
        """Ask for a collective. It does not block."""
        with self.lock:
            self._on_want(self._session.rank, key, self._session.version, self._orders, urgent)

    def _on_want(self, sender: int, fields: Sequence[int], version: int, orders_seen: int, urgent: bool) -> None:
        session = self._session
        key = Key(*fields)
        with self.lock:
            if orders_seen < self._last_order.get(key, 0):
                return  # sent before the sender saw our all-gather of this bucket, which serves it
            asking = self._asking.setdefault(key, set())
            asking.add(sender)
            if not urgent and len(asking) <= len(session.children):
                return
            if session.parent is None:
                self._on_order(session.rank, key, version)
            else:
                session.mailbox.send(session.parent, self._want, key, version, self._orders, urgent)

    def _on_order(self, sender: int, fields: Sequence[int], version: int) -> None:
        key = Key(*fields)
        with self.lock:
            self._orders += 1
            if key.serial != UNANIMOUS:
                self._last_order[key] = self._orders
            self._asking.pop(key, None)
            for child in self._session.children:
                self._session.mailbox.send(child, self._order, key, version)
            self._execute(key, version)
