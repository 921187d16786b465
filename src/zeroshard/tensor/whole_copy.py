"""A sharded tensor's whole values in memory, for state dicts and for libraries that save a tensor by its address."""

from __future__ import annotations

import weakref

import torch

from zeroshard.tensor.joint import JointRead
from zeroshard.tensor.storage import ShardedStorage


class WholeCopy:
    """One storage's elements on one device. The memory keeps its address, and is filled again once it is out of date.

    It refers to no tensor and not to its storage, so it keeps no shard alive. One rank alone may make and refresh it.
    """

    def __init__(self, storage: ShardedStorage, device: torch.device, joint: JointRead | None = None) -> None:
        self._changes = storage.changes()
        with torch.inference_mode(False), torch.no_grad():
            flat = storage.gather(0, storage.numel, copy=True, device=device, joint=joint)
        self._dtype = flat.dtype
        self.memory = flat.untyped_storage()

    @classmethod
    def shared(cls, storage: ShardedStorage, device: torch.device) -> WholeCopy:
        """Return the copy that the storage's other tensors have on this device, or else a new one."""
        copy = None if storage.latest_copy is None else storage.latest_copy()
        if copy is None or copy.memory.device != device:
            copy = cls(storage, device)
            storage.latest_copy = weakref.ref(copy)
        return copy

    def flat(self) -> torch.Tensor:
        """Return the values as they are in memory."""
        with torch.inference_mode(False):
            return torch.empty(0, dtype=self._dtype, device=self.memory.device).set_(self.memory)

    def refreshed(self, storage: ShardedStorage) -> torch.Tensor:
        """Return the storage's present values. It blocks if they have changed."""
        storage.context.before_read([storage.shard])
        flat = self.flat()
        if self._changes != storage.changes():
            self._changes = storage.changes()
            flat.copy_(storage.gather(0, storage.numel, device=flat.device))
        return flat
