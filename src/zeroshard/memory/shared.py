"""Host memory that the other ranks of this host can write into."""

from __future__ import annotations

import mmap
import os
import threading
import weakref

import torch

from zeroshard import _compat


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
        with self._lock:
            offset, self._end = self._end, self._end + size
            os.ftruncate(self.descriptor, self._end)
        mapping = mmap.mmap(self.descriptor, size, offset=offset)
        memory = memoryview(mapping)  # lives exactly as long as the storage
        tensor = torch.frombuffer(memory, dtype=torch.uint8)
        self._offsets[_compat.storage_id(tensor)] = offset
        weakref.finalize(memory, self._free, os.getpid(), _compat.storage_id(tensor), mapping).atexit = False
        return tensor[:nbytes]

    def _free(self, pid: int, storage: int, mapping: mmap.mmap) -> None:
        self._offsets.pop(storage, None)
        if pid == os.getpid():  # a forked data loader must not clear its parent's memory
            mapping.madvise(mmap.MADV_REMOVE)

    def offset(self, tensor: torch.Tensor) -> int:
        """Where `tensor` starts in the file, or -1 if it lives elsewhere."""
        start = self._offsets.get(_compat.storage_id(tensor))
        return -1 if start is None else start + int(tensor.storage_offset()) * tensor.element_size()
