"""Lets the user's other threads read weights while the loop goes on."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from zeroshard.process import forks


class Gate:
    """Keeps a mutation apart from other threads' reads and passes.

    The loop may enter again, from autograd's thread too.
    """

    def __init__(self) -> None:
        self.forked_in_mutation = False  # whether this is a child that has shards which are half changed
        self._start()
        forks.call_in_child(self, Gate._start_in_child)

    def _start(self) -> None:
        self.lock = threading.RLock()  # of the buckets' states. A thread that waits at the gate lets go of it
        self._changed = threading.Condition(self.lock)
        self._mutations = 0
        self._readers: list[int] = []

    def _start_in_child(self) -> None:
        self.forked_in_mutation |= self._mutations > 0
        self._start()

    @property
    def is_mutating(self) -> bool:
        return self._mutations > 0

    @contextlib.contextmanager
    def mutating(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._mutations += 1
        try:
            if self._readers:
                with self._changed:
                    self._changed.wait_for(lambda: all(reader == thread for reader in self._readers))
            yield
        finally:
            with self._changed:
                self._mutations -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._mutations or thread in self._readers)
            self._readers.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._readers.remove(thread)
                self._changed.notify_all()
