"""Moves host tensors from one rank to another: through shared memory within a host, and over gloo otherwise."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.shm import Finish, ShmChannel
from zeroshard.memory.pool import Pool


class P2P:
    """`irecv` on one rank pairs with `isend` on another, by tag. Each returns a call that blocks until it is over.

    A thread must finish its sends before it waits for what it receives.
    """

    def __init__(self, backend: _compat.Backend | None) -> None:
        self._backend: _compat.Backend = backend
        self.shm: ShmChannel | None = None
        self.messages = 0
        self.bytes_sent = 0
        self.bytes_to_other_hosts = 0

    def pool(self, device: torch.device) -> Pool:
        """A pool of the memory that is cheapest to receive into."""
        return Pool(device, self.shm.memory.allocate if self.shm and device.type == "cpu" else None)

    def irecv(self, peer: int, tensors: Sequence[torch.Tensor], tag: int) -> Finish:
        if self.shm and peer in self.shm.inboxes:
            return self.shm.irecv(peer, tensors, tag)
        with _compat.unprofiled():
            return _waiting([self._backend.recv([tensor.view(torch.uint8)], peer, tag) for tensor in tensors])

    def isend(self, peer: int, tensors: Sequence[torch.Tensor], tag: int) -> Finish:
        nbytes = sum(tensor.nbytes for tensor in tensors)
        if tensors:
            self.messages += 1
        self.bytes_sent += nbytes
        if self.shm and peer in self.shm.inboxes:
            return self.shm.isend(peer, tensors, tag)
        self.bytes_to_other_hosts += nbytes
        with _compat.unprofiled():
            return _waiting([self._backend.send([tensor.view(torch.uint8)], peer, tag) for tensor in tensors])


def finish_all(finishes: Sequence[Finish]) -> None:
    for finish in finishes:
        finish()


def _waiting(works: list[dist.Work]) -> Finish:
    def finish() -> None:
        while works:
            works.pop(0).wait()

    return finish
