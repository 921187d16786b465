"""Moves host tensors from one rank to another: through shared memory within a host, and over gloo otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from zeroshard.comm.nearby import Finish, Nearby
from zeroshard.memory.pool import Pool


class Wire:
    """`expect` on one rank pairs with `deliver` on another, by tag. Each returns a call that blocks until it is over.

    A lane must finish its deliveries before it waits for what it expects.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.nearby: Nearby | None = None
        self.messages = self.bytes_sent = self.bytes_to_other_hosts = 0

    def pool(self, device: torch.device) -> Pool:
        """A pool of the memory that is cheapest to receive into."""
        return Pool(device, self.nearby.memory.allocate if self.nearby and device.type == "cpu" else None)

    def expect(self, peer: int, tensors: Sequence[torch.Tensor], tag: int) -> Finish:
        if self.nearby and peer in self.nearby.inboxes:
            return self.nearby.expect(peer, tensors, tag)
        return _waiting([self._backend.recv([tensor.view(torch.uint8)], peer, tag) for tensor in tensors])

    def deliver(self, peer: int, tensors: Sequence[torch.Tensor], tag: int) -> Finish:
        nbytes = sum(tensor.nbytes for tensor in tensors)
        self.messages += bool(tensors)
        self.bytes_sent += nbytes
        if self.nearby and peer in self.nearby.inboxes:
            return self.nearby.deliver(peer, tensors, tag)
        self.bytes_to_other_hosts += nbytes
        return _waiting([self._backend.send([tensor.view(torch.uint8)], peer, tag) for tensor in tensors])


def finish_all(finishes: Sequence[Finish]) -> None:
    for finish in finishes:
        finish()


def _waiting(works: list[Any]) -> Finish:
    def finish() -> None:
        while works:
            works.pop(0).wait()

    return finish
