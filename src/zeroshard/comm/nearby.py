"""Moves host tensors between the ranks of one host: the sender writes them into the receiver's shared memory."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from zeroshard.comm.session import PREPARING, Session
from zeroshard.memory.raw import bytes_of, write_at
from zeroshard.memory.shared import SharedMemory

Finish = Callable[[], None]
_INLINE = 1 << 15  # bytes: this little travels in the message itself


class Nearby:
    """The receiver says where its tensors lie; the sender writes there, and says that it has."""

    def __init__(self, session: Session, memory: SharedMemory, inboxes: dict[int, int]) -> None:
        assert session.watch is not None
        self.memory, self.inboxes = memory, inboxes  # the descriptor of each nearby rank's shared memory
        self._mailbox = session.watch.mailbox
        self._awaiting: dict[tuple[Any, ...], Future[Any]] = {}
        self._early: dict[tuple[Any, ...], Any] = {}
        self._lock = threading.Lock()
        self._lost: set[int] = set()
        self._mailbox.on("note", self._on_note)
        self._mailbox.on_closed.append(self._closed)

    def _on_note(self, peer: int, key: list[Any], note: Any = None) -> None:
        with self._lock:
            awaited = self._awaiting.pop((peer, *key), None)
            if awaited is None:
                self._early[peer, *key] = note
        if awaited is not None:
            awaited.set_result(note)

    def _awaited(self, peer: int, *key: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if (peer, *key) in self._early:
                future.set_result(self._early.pop((peer, *key)))
            elif peer in self._lost:
                future.set_exception(ConnectionError("the connection closed"))
            else:
                self._awaiting[peer, *key] = future
        return future

    def _closed(self, peer: int) -> None:
        with self._lock:
            self._lost.add(peer)
            for key in [key for key in self._awaiting if key[0] == peer]:
                self._awaiting.pop(key).set_exception(ConnectionError("the connection closed"))

    def expect(self, peer: int, tensors: Sequence[torch.Tensor], tag: int) -> Finish:
        sizes = [tensor.nbytes for tensor in tensors]
        if not sum(sizes):
            return lambda: None
        inboxes = tensors
        if sum(sizes) > _INLINE:
            if any(self.memory.offset(tensor) < 0 for tensor in tensors):
                inboxes = self.memory.allocate(sum(sizes)).split(sizes)
            self._mailbox.send(peer, "note", ["where", tag], [self.memory.offset(inbox) for inbox in inboxes])
        done = self._awaited(peer, "done", tag)

        def finish() -> None:
            inline = done.result()
            arrived = torch.frombuffer(inline, dtype=torch.uint8).split(sizes) if inline else inboxes
            for tensor, values in zip(tensors, arrived, strict=True):
                if values is not tensor:
                    bytes_of(tensor)[:] = bytes_of(values)

        return finish

    def deliver(self, peer: int, tensors: Sequence[torch.Tensor], tag: int) -> Finish:
        nbytes = sum(tensor.nbytes for tensor in tensors)
        if nbytes <= _INLINE:
            if nbytes:
                self._mailbox.send(peer, "note", ["done", tag], blob=b"".join(map(bytes_of, tensors)))
            return lambda: None
        where = self._awaited(peer, "where", tag)

        def write() -> None:
            for offset, tensor in zip(where.result(), tensors, strict=True):
                write_at(self.inboxes[peer], offset, tensor)
            self._mailbox.send(peer, "note", ["done", tag])

        return write


def wanted() -> bool:
    return os.environ.get("ZEROSHARD_SHARED_MEMORY") != "0"


def connect(session: Session) -> Nearby | None:
    """Find the ranks of this host whose memory and pipes this rank can open, and that can open this rank's."""
    host = None
    if wanted():
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or a sandbox that forbids it
            memory, token = SharedMemory(), secrets.token_bytes(16)
            mark = memory.allocate(len(token))
            bytes_of(mark)[:] = token
            host = _host()
    hosts = session.collect(PREPARING, host)
    pipes = {peer: os.pipe() for peer, theirs in enumerate(hosts) if host and theirs == host and peer != session.rank}
    card = pipes and [os.getpid(), memory.descriptor, token.hex(), {peer: ends[1] for peer, ends in pipes.items()}]
    cards = session.collect(PREPARING, card)
    opened = {peer: ends for peer in pipes if (ends := _open(session.rank, *cards[peer]))}
    reach = session.collect(PREPARING, list(opened))
    mutual = [peer for peer in opened if session.rank in reach[peer]]
    for peer, (reading, writing) in pipes.items():
        for descriptor in (writing,) if peer in mutual else (writing, reading, *opened.get(peer, ())):
            os.close(descriptor)
    if not mutual or session.watch is None:
        return None
    nearby = Nearby(session, memory, {peer: opened[peer][0] for peer in mutual})
    for descriptor in nearby.inboxes.values():
        weakref.finalize(nearby, os.close, descriptor).atexit = False
    session.watch.mailbox.use_pipes(
        {peer: pipes[peer][0] for peer in mutual}, {peer: opened[peer][1] for peer in mutual}
    )
    return nearby


def _host() -> str:
    """Ranks in different network namespaces count as different hosts, as their operator meant them to."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip() + os.readlink("/proc/self/ns/net") + os.readlink("/proc/self/ns/pid")


def _open(rank: int, pid: int, memory: int, token: str, pipes: dict[str, int]) -> tuple[int, int] | None:
    """The token shows that this is the peer's memory, and not that of some process with the same number."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        inbox = os.open(f"/proc/{pid}/fd/{memory}", os.O_RDWR)
        undo.callback(os.close, inbox)
        if os.pread(inbox, len(token) // 2, 0).hex() == token:
            pipe = os.open(f"/proc/{pid}/fd/{pipes[str(rank)]}", os.O_WRONLY | os.O_NONBLOCK)
            undo.pop_all()
            return inbox, pipe
    return None
