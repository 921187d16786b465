"""Host memory below torch: the bytes of a tensor, and handing pages back to the system."""

import contextlib
import ctypes
import errno
import os
import zlib

import torch


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous host tensor, without a copy. The caller keeps the tensor alive."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def read_at(descriptor: int, offset: int, into: torch.Tensor) -> None:
    rest = bytes_of(into)
    while rest:
        done = os.preadv(descriptor, [rest], offset)
        if not done:
            raise OSError(errno.EIO, "the file ends early")
        rest, offset = rest[done:], offset + done


def write_at(descriptor: int, offset: int, values: torch.Tensor) -> None:
    rest = bytes_of(values)
    while rest:
        done = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[done:], offset + done


def checksum(tensor: torch.Tensor) -> int:
    values = tensor.detach().contiguous().cpu()
    return zlib.crc32(bytes_of(values)) if values.numel() else 0


def trim() -> None:
    """Return the heap's free pages to the system, where the C library can."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
