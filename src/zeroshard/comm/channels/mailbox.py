"""Small JSON messages between any two ranks, over one gloo group or a pipe, heard by background threads."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import os
import struct
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.channels import worker
from zeroshard.comm.channels.pipes import Pipes
from zeroshard.comm.channels.worker import OnFailure, Worker
from zeroshard.process import hardware

Json = Any  # None, a bool, a number, a string, or lists and dicts of those

_HEADER = struct.Struct("<II")  # sender, length of the body
_FRAME = 512
_BODY_IN_FRAME = _FRAME - _HEADER.size
# Tags: of a message's first frame, of what did not fit in it, of signs of life, and one that nothing is sent with.
_FIRST = 0
_REST = 1
_LIFE = 2
_NEVER = 2**31 - 1
_BYE = b'["bye"]'
_SECONDS_FOR_BYE = 5
_SECONDS_FOR_BAD_NEWS = 3
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Mailbox:
    """Messages from one rank to another arrive in order. Handlers run on a listening thread, and must not block.

    An exception in a handler never ends a listener. It goes to `on_error`, with the rank that it concerns. Any
    other failure of a thread here loses messages, and goes to `on_failure`.
    """

    def __init__(
        self,
        backend: _compat.Backend,
        on_closed: Callable[[int], None],
        on_error: Callable[[int, Exception], None],
        on_failure: OnFailure,
    ) -> None:
        self._backend = backend
        self.on_closed = [on_closed]
        self._on_error = on_error
        self._on_failure = on_failure
        self._pipes: Pipes | None = None
        self._handlers: dict[str, Callable[..., None]] = {}
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._signs_of_life: list[dist.Work] = []
        self._unconfirmed: list[dist.Work] = []
        self._farewells: Future[None] | None = None
        self._has_had_farewell: set[int] = set()
        self._outbox = Worker("outbox", on_failure)
        self._listener = worker.thread_for("listener", self._listen, on_failure)
        self._single_listeners: list[threading.Thread] = []
        self.sent = 0

    def on(self, kind: str, handler: Callable[..., None]) -> None:
        """Call `handler(sender, *fields)` for each message of this kind."""
        self._handlers[kind] = handler

    def open(self) -> None:
        self._listener.start()

    def use_pipes(self, incoming: dict[int, int], outgoing: dict[int, int]) -> None:
        self._pipes = Pipes(self._dispatch, self._on_closed, self._on_failure)
        self._pipes.open(incoming, outgoing)

    def send(self, peer: int, kind: str, *fields: Json, blob: bytes = b"") -> None:
        """Any thread may send, and it does not block. A `blob`, for a rank of this host only, is one more field."""
        if os.getpid() != self._process:  # see Note [Forks]
            return
        self.sent += 1
        body = _to_json([kind, *fields]).encode()
        if self._pipes is not None and peer in self._pipes.outgoing:
            self._pipes.send(peer, body, blob)
            return
        with self._lock:
            works = self._post(peer, body)
            self._outbox.submit(functools.partial(self._await_delivery, peer, works))

    def _await_delivery(self, peer: int, works: list[dist.Work]) -> None:
        try:
            self._confirm(peer, works, _compat.FOREVER)
        except BaseException:
            # A send that is dropped stays announced. The peer's listener would wait for it, and miss the bad news.
            self._unconfirmed += works
            raise

    def _has_pipe(self, peer: int) -> bool:
        return self._pipes is not None and peer in self._pipes.outgoing

    # A rank whose Python is held up, by a long call that keeps the global lock, cannot answer. gloo's own thread can
    # still deliver a message that was posted beforehand.

    def post_signs_of_life(self, peer: int, count: int) -> None:
        sign = [_byte()]
        with contextlib.suppress(RuntimeError), _compat.unprofiled():
            self._signs_of_life += [self._backend.send(sign, peer, _LIFE) for _ in range(count)]

    def take_sign_of_life(self, peer: int) -> Future[bool]:
        return worker.run_apart("life", lambda: self._backend.recv([_byte()], peer, _LIFE).wait())

    # Closing a gloo connection discards what has not been received. So a rank listens until it has had a farewell from
    # each other rank, and closes only once its own have been received.

    def say_farewell(self, peers: Iterable[int], *fields: Json) -> None:
        """Send a message of the kind "farewell", once. It does not block."""
        with self._lock:
            if self._farewells is not None:
                return
            posted = {}
            for peer in peers:
                if self._has_pipe(peer):
                    self.send(peer, "farewell", *fields)
                else:
                    posted[peer] = self._post(peer, _to_json(["farewell", *fields]).encode())

            def confirm() -> None:
                for peer, works in posted.items():
                    self._confirm(peer, works, _compat.FOREVER)

            self._farewells = self._outbox.submit(confirm)

    def close(self, bye_to: int | None, timeout: float) -> None:
        """Stop the threads. A listener can only be woken by a message, so each rank sends one to its neighbour."""
        if bye_to is not None and self._farewells is not None:
            worker.is_done_within(self._farewells, timeout)
            self._confirm(bye_to, self._post(bye_to, _BYE), datetime.timedelta(seconds=_SECONDS_FOR_BYE))
            self._listener.join(_SECONDS_FOR_BYE)
        else:
            self._outbox.close(_SECONDS_FOR_BAD_NEWS)
        hang_up(self._backend)
        self._outbox.close(5)
        for listener in self._single_listeners:
            listener.join(5)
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
            hardware.follow_device()
            kind, *fields = json.loads(body)
            if kind == "farewell":
                self._has_had_farewell.add(sender)
            if kind in self._handlers:
                self._handlers[kind](sender, *fields, *([blob] if blob else []))
        except Exception as error:
            self._on_error(sender, error)

    def _post(self, peer: int, body: bytes) -> list[dist.Work]:
        parts = [
            _HEADER.pack(self._backend.rank(), len(body)) + body[:_BODY_IN_FRAME].ljust(_BODY_IN_FRAME),
            body[_BODY_IN_FRAME:],
        ]
        try:
            with self._lock, _compat.unprofiled():
                return [
                    self._backend.send([torch.frombuffer(bytearray(part), dtype=torch.uint8)], peer, tag)
                    for tag, part in zip((_FIRST, _REST), parts, strict=True)
                    if part
                ]
        except RuntimeError:
            self._on_closed(peer)
            return []

    def _confirm(self, peer: int, works: list[dist.Work], timeout: datetime.timedelta) -> None:
        try:
            for work in works:
                work.wait(timeout)
        except RuntimeError:
            self._on_closed(peer)

    def _listen(self) -> None:
        others = [peer for peer in range(self._backend.size()) if peer != self._backend.rank()]
        try:
            while self._receive(None) != _BYE:
                pass
        except RuntimeError:
            # A sender has died in mid-message, and gloo would pick it again for each receive from any rank.
            for peer in others:
                listener = worker.thread_for("listener", functools.partial(self._listen_to, peer), self._on_failure)
                listener.start()
                self._single_listeners.append(listener)
        else:
            for peer in others:
                if not self._has_pipe(peer):
                    self._listen_to(peer, until_its_farewell=True)

    def _listen_to(self, peer: int, until_its_farewell: bool = False) -> None:
        try:
            while not (until_its_farewell and peer in self._has_had_farewell):
                self._receive(peer)
        except RuntimeError:
            if not self._has_pipe(peer):  # which closes by itself, and only after its last message
                self._on_closed(peer)

    def _receive(self, source: int | None) -> bytearray:
        """Block for one message, and handle it."""
        frame = bytearray(_FRAME)
        into = [torch.frombuffer(frame, dtype=torch.uint8)]
        work = (
            self._backend.recv_anysource(into, _FIRST) if source is None else self._backend.recv(into, source, _FIRST)
        )
        work.wait()
        sender, length = _HEADER.unpack_from(frame)
        body = frame[_HEADER.size : _HEADER.size + length]
        if length > _BODY_IN_FRAME:
            rest = bytearray(length - _BODY_IN_FRAME)
            self._backend.recv([torch.frombuffer(rest, dtype=torch.uint8)], sender, _REST).wait()
            body += rest
        self._dispatch(sender, body)
        return body


def _byte() -> torch.Tensor:
    return torch.frombuffer(bytearray(1), dtype=torch.uint8)


def hang_up(backend: _compat.Backend) -> None:
    """Close a gloo group's connections, which wakes all who wait on it. Gloo does that when a receive times out."""
    for peer in range(backend.size()):
        if peer != backend.rank():
            with contextlib.suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], peer, _NEVER).wait(datetime.timedelta(milliseconds=1))
