"""Host memory that the other ranks of this host can write into."""

from __future__ import annotations

import mmap
import os
import threading
import weakref

import torch

from zeroshard import _compat
from zeroshard.memory import raw


class SharedMemory:
    """Tensors mapped from one nameless file in memory. A peer opens it through /proc and writes at their offsets."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("zeroshard")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._end = 0
        self._offsets: dict[int, int] = {}  # by storage
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Zeroed bytes. Their pages go back to the system when the last tensor over them is freed."""
        size = max(1, -(-nbytes // mmap.PAGESIZE)) * mmap.PAGESIZE
        pid = os.getpid()
        with self._lock:
            offset = self._end
            self._end = self._end + size
            os.ftruncate(self.descriptor, self._end)

        def free(address: int) -> None:
            self._offsets.pop(storage, None)
            if pid == os.getpid():  # a forked data loader must not clear its parent's memory
                raw.advise(address, size, mmap.MADV_REMOVE)

        tensor = raw.mapped(self.descriptor, offset, size, before_unmapping=free)
        self._offsets[storage := _compat.storage_id(tensor)] = offset
        return tensor[:nbytes]

    def offset(self, tensor: torch.Tensor) -> int:
        """Where `tensor` starts in the file, or -1 if it lives elsewhere."""
        start = self._offsets.get(_compat.storage_id(tensor))
        return -1 if start is None else start + int(tensor.storage_offset()) * tensor.element_size()
