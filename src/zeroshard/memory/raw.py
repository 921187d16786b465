"""Host memory below torch: the bytes of a tensor, and handing pages back to the system."""

import contextlib
import ctypes
import errno
import mmap
import os
import re
import zlib
from pathlib import Path

import torch

_WEIGHT_FILE = r"(?:\.safetensors|/blobs/\w+)$"  # the second is how the Hugging Face cache names them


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


def forget_mapped_weights() -> None:
    """Unmap the pages of weight files that have only been read. They come back from the file if used again."""
    with contextlib.suppress(OSError):
        if not re.search(_WEIGHT_FILE, Path("/proc/self/maps").read_text(), re.MULTILINE):
            return
        pattern = rf"^(\w+)-(\w+) .*{_WEIGHT_FILE}(?:\n[A-Z].*)*?\nAnonymous: +(\d+)"
        for start, stop, written in re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE):
            if written == "0":
                length = ctypes.c_size_t(int(stop, 16) - int(start, 16))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(int(start, 16)), length, mmap.MADV_DONTNEED)


def trim() -> None:
    """Return the heap's free pages to the system, where the C library can."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
