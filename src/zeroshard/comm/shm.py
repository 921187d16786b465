"""Moves host tensors between the ranks of one host: the sender writes them into the receiver's shared memory."""

from __future__ import annotations

import contextlib
import os
import resource
import secrets
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from zeroshard.comm.channels.mailbox import Json, Mailbox
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.health.advice import PREPARING
from zeroshard.comm.network.addresses import own_host
from zeroshard.comm.network.rendezvous import free_descriptors
from zeroshard.errors import ZeroshardWarning
from zeroshard.memory.raw import bytes_of, write_at
from zeroshard.memory.shared import SharedMemory

Finish = Callable[[], None]
_DESCRIPTORS_A_PEER = 4
_DESCRIPTORS_LEFT = 64  # for the user, and for checkpoints
_INLINE = 1 << 15  # bytes: this little travels in the message itself


class ShmChannel:
    """The receiver says where its tensors lie; the sender writes there, and says that it has."""

    def __init__(self, mailbox: Mailbox, memory: SharedMemory, inboxes: dict[int, int]) -> None:
        self.memory = memory
        self.inboxes = inboxes  # the descriptor of each other rank's shared memory
        self._mailbox = mailbox
        self._awaiting: dict[tuple[Json, ...], Future[Json]] = {}  # notes, by their sender, kind and tag
        self._early: dict[tuple[Json, ...], Json] = {}
        self._lock = threading.Lock()
        self._lost: set[int] = set()
        self._mailbox.on("note", self._on_note)
        self._mailbox.on_closed.append(self._closed)

    def _on_note(self, peer: int, key: list[Json], note: Json = None) -> None:
        with self._lock:
            awaited = self._awaiting.pop((peer, *key), None)
            if awaited is None:
                self._early[peer, *key] = note
        if awaited is not None:
            awaited.set_result(note)

    def _awaited(self, peer: int, *key: Json) -> Future[Json]:
        future: Future[Json] = Future()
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

    def irecv(self, peer: int, tensors: Sequence[torch.Tensor], tag: int) -> Finish:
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

    def isend(self, peer: int, tensors: Sequence[torch.Tensor], tag: int) -> Finish:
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
    """Shared memory is a file, and one that only grows, so it cannot be used under any limit on the size of files."""
    has_no_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY
    return has_no_limit and _is_allowed()


def _is_allowed() -> bool:
    return os.environ.get("ZEROSHARD_SHARED_MEMORY") != "0"


def _warn_of(limit: str, session: TreeSession) -> None:
    if session.rank == 0:
        message = (
            f"Under this limit on {limit}, the ranks of a host cannot share memory. They use gloo, which is slower."
        )
        warnings.warn(message, ZeroshardWarning, stacklevel=2)


class _Address(NamedTuple):
    """How the other ranks of a host can open a rank's memory, and their pipes to it."""

    pid: int
    memory: int  # a descriptor
    token: str  # what the memory starts with, which tells it from that of some process with the same number
    pipes: dict[str, int]  # descriptors, by the rank that is to write


class _Opened(NamedTuple):
    """This rank's descriptors of a peer's memory, and of the pipe to it."""

    inbox: int
    pipe: int


def connect(session: TreeSession) -> ShmChannel | None:
    """Find the ranks of this host that can open each other's memory and pipes. Every rank calls this, and it blocks."""
    host = None
    if wanted():
        with contextlib.suppress(AttributeError, OSError):  # not Linux, or a sandbox that forbids it
            memory = SharedMemory()
            token = secrets.token_bytes(16)
            mark = memory.allocate(len(token))
            bytes_of(mark)[:] = token
            host = own_host() + os.readlink("/proc/self/ns/pid")  # ranks find each other by process ids
    elif _is_allowed():
        _warn_of("the size of files (ulimit -f)", session)
    hosts = session.collect(PREPARING, host)
    neighbours = [peer for peer, theirs in enumerate(hosts) if host and theirs == host and peer != session.rank]
    if neighbours and free_descriptors() < _DESCRIPTORS_A_PEER * len(neighbours) + _DESCRIPTORS_LEFT:
        _warn_of("open files (ulimit -n)", session)
        neighbours = []

    pipes = {peer: os.pipe() for peer in neighbours}
    address = None
    if neighbours:
        write_ends = {str(peer): write_end for peer, (_, write_end) in pipes.items()}
        address = _Address(os.getpid(), memory.descriptor, token.hex(), write_ends)
    addresses = session.collect(PREPARING, address)
    willing = [peer for peer in neighbours if addresses[peer] is not None]
    opened = {peer: ends for peer in willing if (ends := _open(session.rank, _Address(*addresses[peer])))}
    opened_by = session.collect(PREPARING, list(opened))
    mutual = [peer for peer in opened if session.rank in opened_by[peer]]

    for peer, (read_end, write_end) in pipes.items():
        os.close(write_end)  # the peer has opened its own
        if peer not in mutual:
            for descriptor in (read_end, *opened.get(peer, ())):
                os.close(descriptor)
    if not mutual:
        return None
    channel = ShmChannel(session.mailbox, memory, {peer: opened[peer].inbox for peer in mutual})
    for descriptor in channel.inboxes.values():
        weakref.finalize(channel, os.close, descriptor).atexit = False
    incoming = {peer: read_end for peer, (read_end, _) in pipes.items() if peer in mutual}
    session.mailbox.use_pipes(incoming, {peer: opened[peer].pipe for peer in mutual})
    return channel


def _open(rank: int, address: _Address) -> _Opened | None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        inbox = os.open(f"/proc/{address.pid}/fd/{address.memory}", os.O_RDWR)
        undo.callback(os.close, inbox)
        if os.pread(inbox, len(address.token) // 2, 0).hex() == address.token:
            pipe = os.open(f"/proc/{address.pid}/fd/{address.pipes[str(rank)]}", os.O_WRONLY | os.O_NONBLOCK)
            undo.pop_all()
            return _Opened(inbox, pipe)
    return None
