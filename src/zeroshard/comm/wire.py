"""Moves host tensors from one rank to another: through shared memory within a host, and over gloo otherwise."""

from __future__ import annotations

import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zeroshard.comm.session import Session
from zeroshard.memory.pool import Pool
from zeroshard.memory.raw import bytes_of, write_at
from zeroshard.memory.shared import SharedMemory

Finish = Callable[[], None]
_WORTH_SHARING = 1 << 17  # bytes: below this, one message beats the two that shared memory takes
_DATA, _WHERE, _DONE = range(3)
_TAGS = 2**29


class Wire:
    """`expect` on one rank pairs with `deliver` on another, by tag. Each returns a call that blocks until it is over.

    Within a host, the receiver says where in its shared memory the tensors lie, and the sender writes them there.
    A lane must finish its deliveries before it waits for what it expects.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.memory: SharedMemory | None = None
        self.inboxes: dict[int, int] = {}  # the descriptor of each nearby rank's shared memory
        self.messages = self.bytes_sent = self.bytes_to_other_hosts = 0

    def pool(self, device: torch.device) -> Pool:
        """A pool of the memory that is cheapest to receive into."""
        return Pool(device, self.memory.allocate if self.memory and device.type == "cpu" else None)

    def expect(self, peer: int, tensors: Sequence[torch.Tensor], tag: int) -> Finish:
        offsets = [-1] * len(tensors)
        works = []
        if self._shares(peer, tensors):
            assert self.memory is not None
            offsets = [self.memory.offset(tensor) for tensor in tensors]
            works.append(self._backend.send([torch.tensor(offsets, device="cpu")], peer, _tag(tag, _WHERE)))
        if -1 in offsets:
            works += [self._backend.recv([_raw(tensor)], peer, _tag(tag, _DATA)) for tensor in tensors]
        elif tensors:
            works.append(self._backend.recv([torch.empty(1, device="cpu")], peer, _tag(tag, _DONE)))
        return lambda: _wait(works, tensors)

    def deliver(self, peer: int, tensors: Sequence[torch.Tensor], tag: int) -> Finish:
        nbytes = sum(tensor.nbytes for tensor in tensors)
        self.messages += bool(tensors)
        self.bytes_sent += nbytes
        self.bytes_to_other_hosts += 0 if peer in self.inboxes else nbytes

        def send() -> Finish:
            works = [self._backend.send([_raw(tensor)], peer, _tag(tag, _DATA)) for tensor in tensors]
            return lambda: _wait(works, tensors)

        if not self._shares(peer, tensors):
            return send()
        where = torch.empty(len(tensors), dtype=torch.int64, device="cpu")
        told = self._backend.recv([where], peer, _tag(tag, _WHERE))

        def write() -> None:
            told.wait()
            if -1 in (offsets := where.tolist()):
                return send()()
            for offset, tensor in zip(offsets, tensors, strict=True):
                write_at(self.inboxes[peer], offset, tensor)
            self._backend.send([torch.zeros(1, device="cpu")], peer, _tag(tag, _DONE)).wait()

        return write

    def _shares(self, peer: int, tensors: Sequence[torch.Tensor]) -> bool:
        return peer in self.inboxes and sum(tensor.nbytes for tensor in tensors) >= _WORTH_SHARING


def finish_all(finishes: Sequence[Finish]) -> None:
    for finish in finishes:
        finish()


def connect(wire: Wire, session: Session) -> None:
    """Find the ranks of this host whose memory this rank can open, and that can open this rank's."""
    card, memory, mark = None, None, None
    if os.environ.get("ZEROSHARD_SHARED_MEMORY") != "0":
        try:
            memory, token = SharedMemory(), secrets.token_bytes(16)
            mark = memory.allocate(len(token))
            bytes_of(mark)[:] = token
            card = [_host(), f"/proc/{os.getpid()}/fd/{memory.descriptor}", token.hex()]
        except (AttributeError, OSError):  # not Linux, or a sandbox that forbids it
            pass
    opened = {}
    for peer, theirs in enumerate(session.collect("zeroshard.prepare()", card)):
        if card and theirs and peer != session.rank and theirs[0] == card[0]:
            opened[peer] = _open(theirs[1], theirs[2])
    reach = session.collect("zeroshard.prepare()", [peer for peer, fd in opened.items() if fd is not None])
    for peer, descriptor in opened.items():
        if descriptor is not None:
            weakref.finalize(wire, os.close, descriptor).atexit = False
            if session.rank in reach[peer]:
                wire.memory, wire.inboxes[peer] = memory, descriptor


def _host() -> str:
    """Ranks in different network namespaces count as different hosts, as their operator meant them to."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip() + os.readlink("/proc/self/ns/net") + os.readlink("/proc/self/ns/pid")


def _open(path: str, token: str) -> int | None:
    try:
        descriptor = os.open(path, os.O_RDWR)
    except OSError:
        return None
    if os.pread(descriptor, len(token) // 2, 0).hex() == token:
        return descriptor
    os.close(descriptor)
    return None


def _tag(tag: int, step: int) -> int:
    return tag % _TAGS * 3 + step


def _raw(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)


def _wait(works: list[Any], keep_alive: object) -> None:
    while works:
        works.pop(0).wait()
