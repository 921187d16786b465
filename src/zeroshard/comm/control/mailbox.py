"""Small JSON messages between any two ranks, over one gloo group or a pipe, heard by background threads."""

from __future__ import annotations

import contextlib
import datetime
import json
import struct
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.control.pipes import Pipes
from zeroshard.comm.control.votes import Json
from zeroshard.comm.control.worker import Worker

_HEADER = struct.Struct("<II")  # sender, length of the body
_FRAME = 512
_ROOM = _FRAME - _HEADER.size
# Tags: of a message's first frame, of what did not fit in it, and one that nothing is ever sent with.
_FIRST = 0
_REST = 1
_NEVER = 2**31 - 1
_BYE = b'["bye"]'


class Mailbox:
    """Messages from one rank to another arrive in order. Handlers run on a listening thread, and must not block.

    An exception in a handler never ends a listener. It goes to `on_error`, with the rank that it concerns.
    """

    def __init__(
        self, backend: _compat.Backend, on_closed: Callable[[int], None], on_error: Callable[[int, Exception], None]
    ) -> None:
        self._backend = backend
        self.on_closed = [on_closed]
        self._on_error = on_error
        self._pipes: Pipes | None = None
        self._handlers: dict[str, Callable[..., None]] = {}
        self._lock = threading.Lock()
        self._outbox = Worker("outbox")
        self._listener = threading.Thread(target=self._listen, name="zeroshard-listener", daemon=True)
        self.sent = 0

    def on(self, kind: str, handler: Callable[..., None]) -> None:
        """Call `handler(sender, *fields)` for each message of this kind."""
        self._handlers[kind] = handler

    def open(self) -> None:
        self._listener.start()

    def use_pipes(self, incoming: dict[int, int], outgoing: dict[int, int]) -> None:
        self._pipes = Pipes(self._dispatch, self._on_closed)
        self._pipes.open(incoming, outgoing)

    def send(self, peer: int, kind: str, *fields: Json, blob: bytes = b"") -> None:
        """Any thread may send, and it does not block. A `blob`, for a rank of this host only, is one more field."""
        self.sent += 1
        body = json.dumps([kind, *fields], separators=(",", ":")).encode()
        if self._pipes and peer in self._pipes.outgoing:
            self._pipes.send(peer, body, blob)
            return
        works = self._post(peer, body)
        self._outbox.submit(lambda: self._confirm(peer, works, _compat.FOREVER))

    def close(self, last_word_to: int | None) -> None:
        """Stop the threads. A listener can only be woken by a message, so each rank sends one to its neighbour."""
        if last_word_to is not None:
            self._confirm(last_word_to, self._post(last_word_to, _BYE), datetime.timedelta(seconds=5))
            self._listener.join(5)
        else:
            self._outbox.close(1)  # the news of a failure goes out first
        hang_up(self._backend)
        self._outbox.close(5)
        if self._pipes:
            self._pipes.close()
        for peer in range(self._backend.size()):
            self._on_closed(peer)

    def _on_closed(self, peer: int) -> None:
        for callback in self.on_closed:
            try:
                callback(peer)
            except Exception as error:
                self._on_error(peer, error)

    def _dispatch(self, sender: int, body: bytes | bytearray, blob: bytes = b"") -> None:
        try:
            kind, *fields = json.loads(body)
            if kind in self._handlers:
                self._handlers[kind](sender, *fields, *([blob] if blob else []))
        except Exception as error:
            self._on_error(sender, error)

    def _post(self, peer: int, body: bytes) -> list[dist.Work]:
        parts = [_HEADER.pack(self._backend.rank(), len(body)) + body[:_ROOM].ljust(_ROOM), body[_ROOM:]]
        try:
            with self._lock:
                return [
                    self._backend.send([torch.frombuffer(bytearray(part), dtype=torch.uint8)], peer, tag)
                    for tag, part in zip((_FIRST, _REST), parts, strict=True)
                    if part
                ]
        except RuntimeError:
            self._on_closed(peer)
            return []

    def _confirm(self, peer: int, works: list[dist.Work], patience: datetime.timedelta) -> None:
        try:
            for work in works:
                work.wait(patience)
        except RuntimeError:
            self._on_closed(peer)

    def _listen(self) -> None:
        frame = bytearray(_FRAME)
        into = torch.frombuffer(frame, dtype=torch.uint8)
        while True:
            try:
                self._backend.recv_anysource([into], _FIRST).wait()
            except RuntimeError:
                return  # a sender died in mid-message; the watchdog finds out which
            sender, length = _HEADER.unpack_from(frame)
            body = frame[_HEADER.size : _HEADER.size + length]
            if length > _ROOM:
                rest = bytearray(length - _ROOM)
                try:
                    self._backend.recv([torch.frombuffer(rest, dtype=torch.uint8)], sender, _REST).wait()
                except RuntimeError:
                    self._on_closed(sender)
                    continue
                body += rest
            self._dispatch(sender, body)
            if body == _BYE:
                return


def hang_up(backend: _compat.Backend) -> None:
    """Close a gloo group's connections, which wakes all who wait on it. Gloo does that when a receive times out."""
    for peer in range(backend.size()):
        if peer != backend.rank():
            with contextlib.suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], peer, _NEVER).wait(datetime.timedelta(milliseconds=1))
