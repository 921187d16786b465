"""Host memory below torch: the bytes of a tensor, mapped files, and handing pages back to the system."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import re
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash

from zeroshard.process import forks

_ALL_BYTES = ctypes.c_ubyte * 2**46  # one type for any length: ctypes takes long to make another
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
_HASHED_AT_ONCE = 1 << 21  # words, each of which takes 16 bytes meanwhile
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_WEIGHT_FILE = r"(?:\.safetensors|/blobs/\w+)$"  # the second is how the Hugging Face cache names them


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous host tensor, without a copy. The caller keeps the tensor alive."""
    return _bytes_at(tensor.data_ptr(), tensor.nbytes)


def _bytes_at(address: int, nbytes: int) -> memoryview:
    return memoryview(_ALL_BYTES.from_address(address)).cast("B")[:nbytes]


def read_at(descriptor: int, offset: int, into: torch.Tensor) -> None:
    rest = bytes_of(into)
    while rest:
        done = os.preadv(descriptor, [rest], offset)
        if not done:
            raise OSError(errno.EIO, "the file ends early")
        rest = rest[done:]
        offset = offset + done


def write_at(descriptor: int, offset: int, values: torch.Tensor) -> None:
    rest = bytes_of(values)
    while rest:
        done = os.pwrite(descriptor, rest, offset)
        rest = rest[done:]
        offset = offset + done


def mapped(
    descriptor: int,
    offset: int,
    nbytes: int,
    owner: object,
    private: bool = False,
    before_unmapping: Callable[[int], None] = lambda address: None,
) -> torch.Tensor:
    """Bytes of a file, mapped until the last tensor over them is freed. Edits of `private` ones stay in this process.

    The descriptor must stay open while its `owner` lives.
    Python's `mmap` would keep a descriptor open for each mapping, and a process may have only a thousand.
    """
    skipped = offset % mmap.PAGESIZE
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    size = skipped + nbytes
    address = _libc().mmap(None, size, _READ_WRITE, flags, descriptor, offset - skipped)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def make_private(_: object) -> None:
        _libc().mmap(address, size, _READ_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, offset - skipped)

    def unmap(owner: object) -> None:
        before_unmapping(address)
        _libc().munmap(address, size)

    memory = _bytes_at(address + skipped, nbytes)  # lives exactly as long as the storage
    weakref.finalize(memory, unmap, owner).atexit = False
    if not private:
        forks.call_in_child(unmap, make_private)
    return torch.frombuffer(memory, dtype=torch.uint8)


def copy_pages(tensor: torch.Tensor) -> None:
    """Write to each page of a contiguous host tensor, so that a private mapping no longer follows its file."""
    memory = bytes_of(tensor)
    for part in (memory[:: mmap.PAGESIZE], memory[-1:]):
        part[:] = bytes(part)


def advise(address: int, nbytes: int, advice: int) -> None:
    _libc().madvise(address, nbytes, advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address = ctypes.c_void_p
    size = ctypes.c_size_t
    number = ctypes.c_int
    libc.mmap.argtypes = (address, size, number, number, number, ctypes.c_int64)
    libc.mmap.restype = address
    libc.munmap.argtypes = (address, size)
    libc.madvise.argtypes = (address, size, number)
    return libc


def checksum(tensor: torch.Tensor) -> int:
    """Hash a tensor's values to 128 bits. One on an accelerator is copied to the host for that."""
    values = tensor.detach().contiguous().cpu()
    return xxhash.xxh3_128_intdigest(bytes_of(values) if values.numel() else b"")


def hash_of(flat: torch.Tensor) -> torch.Tensor:
    """Hash a flat tensor where it is, without blocking. Each bit and its position reach all 64 bits of the result."""
    if flat.is_cpu:
        return torch.tensor(checksum(flat) >> 65, device=flat.device)
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.dtype.itemsize, torch.int32))
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    for start in range(0, words.numel(), _HASHED_AT_ONCE):
        piece = words[start : start + _HASHED_AT_ONCE]
        mixed = torch.arange(start, start + piece.numel(), device=flat.device).bitwise_left_shift_(32).add_(piece)
        for odd in _MULTIPLIERS:
            mixed.mul_(odd).bitwise_xor_((mixed >> 29).bitwise_and_(2**35 - 1))
        total += mixed.sum()
    return total


def forget_mapped(files: str = _WEIGHT_FILE) -> None:
    """Unmap the pages of matching files that have only been read. They come back from the file if used again."""
    with contextlib.suppress(OSError):
        if not re.search(files, Path("/proc/self/maps").read_text(), re.MULTILINE):
            return
        pattern = rf"^(\w+)-(\w+) .*{files}(?:\n[A-Z].*)*?\nAnonymous: +(\d+)"
        for start, stop, written in re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE):
            if written == "0":
                advise(int(start, 16), int(stop, 16) - int(start, 16), mmap.MADV_DONTNEED)


def trim() -> None:
    """Return the heap's free pages to the system, where the C library can."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        _libc().malloc_trim(0)
