"""Messages between the ranks of one host, over pipes that have no name.

A gloo message costs up to a time slice on a busy core, because gloo's thread spins while a sender holds its lock.
"""

from __future__ import annotations

import contextlib
import os
import select
import selectors
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from zeroshard.comm.channels.worker import OnFailure, Worker, thread_for
from zeroshard.process import forks

_HEADER = struct.Struct("<II")  # the lengths of the body and of the blob
_READ = 1 << 16


class Pipes:
    """One pipe from each other rank of the host and one to it. Sending never blocks."""

    def __init__(
        self, on_message: Callable[[int, bytes, bytes], object], on_closed: Callable[[int], None], on_failure: OnFailure
    ) -> None:
        self._on_message = on_message
        self._on_closed = on_closed
        self.outgoing: dict[int, int] = {}
        self._backlog: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        self._worker = Worker("pipes-out", on_failure)
        self._stop, self._stopper = os.pipe()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._stop, selectors.EVENT_READ)
        self._listener = thread_for("pipes-in", self._listen, on_failure)

    def open(self, incoming: dict[int, int], outgoing: dict[int, int]) -> None:
        for peer, descriptor in incoming.items():
            self._selector.register(descriptor, selectors.EVENT_READ, (peer, bytearray()))
        self.outgoing = outgoing
        for descriptor in (*incoming.values(), *outgoing.values(), self._stopper):
            forks.keep_private(descriptor)
        self._listener.start()

    def send(self, peer: int, body: bytes, blob: bytes) -> None:
        rest = memoryview(_HEADER.pack(len(body), len(blob)) + body + blob)
        with self._lock:
            if peer not in self._backlog or self._backlog[peer].done():
                rest = self._write(peer, rest)
            if rest:
                self._backlog[peer] = self._worker.submit(lambda: self._write_all(peer, rest))

    def _write(self, peer: int, rest: memoryview) -> memoryview:
        try:
            return rest[os.write(self.outgoing[peer], rest) :]
        except BlockingIOError:
            return rest
        except (OSError, KeyError):
            self._on_closed(peer)
            return rest[:0]

    def _write_all(self, peer: int, rest: memoryview) -> None:
        writable = select.poll()
        writable.register(self.outgoing[peer], select.POLLOUT)
        while rest := self._write(peer, rest):
            writable.poll(1000)

    def _listen(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.data is None:
                    return
                peer, unread = key.data
                arrived = os.read(key.fd, _READ)
                if not arrived:
                    self._selector.unregister(key.fd)
                    forks.close(key.fd)
                    self._on_closed(peer)
                unread += arrived
                while len(unread) >= _HEADER.size:
                    body, blob = _HEADER.unpack_from(unread)
                    end = _HEADER.size + body + blob
                    if len(unread) < end:
                        break
                    message = unread[_HEADER.size : end]
                    del unread[:end]
                    self._on_message(peer, message[:body], message[body:])

    def close(self) -> None:
        self._worker.close(1)
        os.write(self._stopper, b"x")
        self._listener.join(5)
        with self._lock:
            outgoing = self.outgoing
            self.outgoing = {}
        for descriptor in (*outgoing.values(), *self._selector.get_map(), self._stopper):
            with contextlib.suppress(OSError):
                forks.close(descriptor)  # type: ignore[arg-type]
        self._selector.close()
