"""Lets the user's other threads read weights while the loop goes on."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class Gate:
    """Keeps a mutation apart from reads on other threads. The loop may enter again, from autograd's thread too."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._mutations = 0
        self._readers: list[int] = []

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
