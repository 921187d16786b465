"""Host memory that the other ranks of this host can write into."""

from __future__ import annotations

import mmap
import os
import threading
import weakref

import torch

from zeroshard import _compat
from zeroshard.errors import ZeroshardError
from zeroshard.memory import raw


class SharedMemory:
    """Tensors mapped from one nameless file in memory. A peer opens it through /proc and writes at their offsets."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("zeroshard")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._end = 0
        self._offsets: dict[int, int] = {}  # by storage
        self._lock = threading.RLock()
        self._process = os.getpid()

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Zeroed bytes. Their pages go back to the system when the last tensor over them is freed."""
        size = max(1, -(-nbytes // mmap.PAGESIZE)) * mmap.PAGESIZE
        if os.getpid() != self._process:  # see Note [Forks]
            return torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        with self._lock:
            offset = self._end
            self._end = self._end + size
            try:
                os.ftruncate(self.descriptor, self._end)
            except OSError as error:
                raise ZeroshardError(
                    f"Shared memory cannot grow: {error.strerror}. Lift the limit on the size of files (ulimit -f), or "
                    "set ZEROSHARD_SHARED_MEMORY=0."
                ) from error

        def free(address: int) -> None:
            self._offsets.pop(storage, None)
            if os.getpid() == self._process:  # a forked data loader must not clear its parent's memory
                raw.advise(address, size, mmap.MADV_REMOVE)

        tensor = raw.mapped(self.descriptor, offset, size, self, before_unmapping=free)
        self._offsets[storage := _compat.storage_id(tensor)] = offset
        return tensor[:nbytes]

    def offset(self, tensor: torch.Tensor) -> int:
        """Where `tensor` starts in the file, or -1 if it lives elsewhere."""
        start = self._offsets.get(_compat.storage_id(tensor))
        return -1 if start is None else start + int(tensor.storage_offset()) * tensor.element_size()


class ForkFlag:
    """Tells the children that are forked from now on whether some shared memory still holds what it did at the fork."""

    def __init__(self, byte: memoryview) -> None:
        """The byte is zero, and of a shared mapping."""
        self.is_stale = False  # in a child: whether it was unfit to use at the fork already
        self._byte = byte
        self._process = os.getpid()
        self.set = weakref.finalize(self, _set, byte, self._process)  # also when its owner is freed
        self.set.atexit = False

    @property
    def in_child(self) -> bool:
        return os.getpid() != self._process

    def keep(self, tensor: torch.Tensor | None, name: str) -> None:
        """In a child: make the tensor's memory its own, or raise if that is too late."""
        if tensor is not None:
            raw.copy_pages(tensor)
        if self.is_stale or self._byte[0]:
            raise ZeroshardError(
                f"This is a forked process, such as a DataLoader's worker, and its parent has changed {name} in memory "
                "that they share. Give it a copy.deepcopy of the module, made before the fork."
            )


def _set(byte: memoryview, process: int) -> None:
    if os.getpid() == process:
        byte[0] = 1
