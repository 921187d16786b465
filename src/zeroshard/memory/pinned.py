"""Pinned host memory of just the size that is asked for, for buffers that last."""

from __future__ import annotations

import collections
import mmap
import os
import weakref

import torch

from zeroshard.errors import ZeroshardError
from zeroshard.layout.sizes import format_bytes

_SMALL = 1 << 20  # bytes: torch's own allocator serves these, and wastes little on them
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device

# Memory that no tensor refers to, but that a queued copy may still use: its mapping, address, device and process.
_dropped: collections.deque[tuple[mmap.mmap, int, torch.device, int]] = collections.deque()


def empty(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Allocate a flat host tensor that `device` can copy to and from while the host goes on.

    torch's allocator rounds each block up to a power of two, which takes up to twice what a model's shards need. So on
    CUDA this maps the memory itself, and has the driver pin it.
    """
    nbytes = numel * dtype.itemsize
    if device.type != "cuda" or nbytes < _SMALL:
        return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=True)
    # Shared, as CUDA's own is. After a fork, a private page would move at the next write, and the device not follow.
    mapping = mmap.mmap(-1, nbytes, mmap.MAP_SHARED)
    memory = memoryview(mapping)  # lives exactly as long as the tensor's storage
    tensor = torch.frombuffer(memory, dtype=dtype)
    try:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), nbytes, _PORTABLE))
    except torch.cuda.CudaError as error:
        raise ZeroshardError(
            f"CUDA could not pin {format_bytes(nbytes)} more of the host's memory: {error}. Free some, or pass "
            "pin_memory=False."
        ) from error
    weakref.finalize(memory, _dropped.append, (mapping, tensor.data_ptr(), device, os.getpid())).atexit = False
    return tensor


def release_dropped() -> None:
    """Give back the memory of tensors that have been freed. If there is any, this waits for its device.

    Call it after an agreement. A finalizer cannot do this itself, since it may run while a collective waits for this
    rank's next line.
    """
    while _dropped:
        _mapping, address, device, process = _dropped.popleft()
        if process == os.getpid():
            torch.cuda.synchronize(device)
            torch.cuda.cudart().cudaHostUnregister(address)
