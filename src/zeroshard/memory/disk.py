"""The disk tier: one private file a rank, which has no name and so cannot outlive the process."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator

import torch

from zeroshard.errors import ZeroshardError
from zeroshard.layout.sizes import format_bytes
from zeroshard.memory.raw import read_at, write_at

_BLOCK = 4096


class Disk:
    """Hands out extents of the file. Their room is reserved at once, so that a later write does not run out of it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder)
        self._process = os.getpid()
        with self._explained("create a file"):
            os.makedirs(self.folder, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self.folder, prefix="zeroshard-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False  # a finished rank still serves from it
        self._end = self._claimed = 0
        self._free: dict[int, list[int]] = {}
        self._lock = threading.RLock()

    def claim(self, nbytes: int) -> None:
        """Make sure of room for this many bytes in all."""
        if nbytes > self._claimed:
            with self._explained(f"reserve {format_bytes(nbytes)}"):
                try:
                    if hasattr(os, "posix_fallocate"):
                        os.posix_fallocate(self._file.fileno(), self._claimed, nbytes - self._claimed)
                    else:
                        self._file.truncate(nbytes)
                except OSError:
                    self._file.truncate(self._claimed)  # it may have taken all that there was
                    raise
            self._claimed = nbytes

    def reserve(self, nbytes: int) -> tuple[int, bool]:
        """The offset of an extent, and whether it is new and so holds zeros."""
        size = _in_blocks(nbytes)
        with self._lock:
            if self._free.get(size):
                return self._free[size].pop(), False
            self.claim(self._end + size)
            self._end += size
            return self._end - size, True

    def free(self, offset: int, nbytes: int) -> None:
        self._free.setdefault(_in_blocks(nbytes), []).append(offset)

    def read(self, offset: int, into: torch.Tensor) -> None:
        with self._explained("read"):
            read_at(self._file.fileno(), offset, into)

    def write(self, offset: int, values: torch.Tensor) -> None:
        """Returns once the kernel has the bytes; it writes them out behind us."""
        with self._explained("write"):
            write_at(self._file.fileno(), offset, values)

    def read_ahead(self, offset: int, nbytes: int) -> None:
        if nbytes and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), offset, nbytes, os.POSIX_FADV_WILLNEED)

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        if os.getpid() != self._process:
            raise ZeroshardError(
                "This is a forked process, and the shards in offload_dir are its parent's. Give it a copy.deepcopy of "
                "the module, made before the fork."
            )
        try:
            yield
        except OSError as error:
            raise ZeroshardError(
                f"Could not {action} in offload_dir {self.folder!r}: {error.strerror or error}. "
                "Give it room and write permission, or choose another folder."
            ) from error


def _in_blocks(nbytes: int) -> int:
    return max(1, -(-nbytes // _BLOCK)) * _BLOCK
