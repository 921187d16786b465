"""Memory for buckets in flight, reused so that a steady step touches no new pages."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from zeroshard import _compat
from zeroshard.process import forks

_SMALL = 1 << 15  # bytes: the heap reuses blocks like these well enough
_SIMILAR = 4  # a small request must not tie up a huge block, or the next huge one would need another


class Pool:
    """Hands out flat tensors, and takes each back by itself once nothing refers to it.

    Nobody returns a tensor, so a view that escaped into the user's hands stays valid for as long as they hold it.
    An accelerator's allocator already works this way, and is used as it is.
    """

    def __init__(self, device: torch.device, allocate: Callable[[int], torch.Tensor] | None = None) -> None:
        self.device = device
        self._allocate = allocate or (lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=device))
        self._blocks: list[tuple[torch.Tensor, int]] = []  # smallest first, each with its users when free
        self._lock = threading.RLock()  # a signal handler or the garbage collector may come within it
        forks.call_in_child(self, lambda pool: vars(pool).update(_lock=threading.RLock(), _blocks=[]))

    @property
    def nbytes(self) -> int:
        return sum(block.numel() for block, _ in self._blocks)

    @torch.inference_mode(False)
    def take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        nbytes = numel * dtype.itemsize
        if self.device.type != "cpu" or nbytes < _SMALL:
            return torch.empty(numel, dtype=dtype, device=self.device)
        with self._lock:
            similar = [entry for entry in self._blocks if nbytes / _SIMILAR <= entry[0].numel() <= nbytes * _SIMILAR]
            free = [entry for entry in similar if _compat.storage_users(entry[0]) <= entry[1]]
            block = next((block for block, _ in free if block.numel() >= nbytes), None)
            if block is None:
                # The new block stands in for the largest one that was too small, so the pool stays as short as
                # the most buffers ever in use at once.
                self._blocks = [entry for entry in self._blocks if not free or entry is not free[-1]]
                del free, similar
                block = self._allocate(-(-nbytes // _SMALL) * _SMALL)
                self._blocks.append((block, _compat.storage_users(block)))
                self._blocks.sort(key=lambda entry: entry[0].numel())
            return block[:nbytes].view(dtype).data

    @torch.inference_mode(False)
    def keep(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Zeros for good, of the same sort of memory."""
        if self.device.type != "cpu" or numel * dtype.itemsize < _SMALL:
            return torch.zeros(numel, dtype=dtype, device=self.device)
        return self._allocate(numel * dtype.itemsize).view(dtype).data.zero_()

    def clear(self) -> None:
        with self._lock:
            self._blocks = []
