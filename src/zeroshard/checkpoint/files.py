"""The file system, used so that a crash loses nothing and an error names its file."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import operator
import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from zeroshard.errors import ZeroshardError
from zeroshard.process import forks

StrPath = str | os.PathLike[str]
CHECKSUM_DIGITS = 16


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def as_path(path: Any, caller: str) -> Path:
    """An absolute path, so that a background save is not led astray by a change of directory."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ZeroshardError(f"{caller} takes a path first, not {path if path == '' else type(path).__name__!r}.")
    return Path(path).absolute()


def damaged(path: Path, problem: str) -> ZeroshardError:
    return ZeroshardError(f"{path} is damaged: {problem}. Restore it from a copy, or use another checkpoint.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ZeroshardError(
            f"Could not write {path}: {error.strerror or error}. Give it room and write permission, or choose "
            "another folder."
        ) from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise ZeroshardError(f"{path} is missing. Copy the checkpoint whole, to where every rank sees it.") from error
    except OSError as error:
        raise ZeroshardError(f"Could not read {path}: {error.strerror or error}. Check its permissions.") from error


def open_regular(path: Path) -> BinaryIO:
    """Open for reading. A pipe or a device in the file's place is refused, where `open` might wait for ever."""
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise damaged(path, "it is not a regular file")
        return open(path, "rb", buffering=0)


def mode_of(paths: Iterable[Path]) -> int | None:
    """Return the permissions that all of these files grant, for a file that replaces them. None if none exists."""
    modes = []
    for path in paths:
        with contextlib.suppress(OSError):
            modes.append(path.stat().st_mode & 0o777)
    return functools.reduce(operator.and_, modes) if modes else None


def create(path: Path, mode: int | None) -> BinaryIO:
    """Open a new file for writing, with these permissions from the start, or without any those of the umask."""
    with writing(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else mode)
    if mode is not None:
        with contextlib.suppress(OSError):  # the umask may have narrowed them, and some file systems have none
            os.fchmod(descriptor, mode)
    return open(descriptor, "wb", buffering=0)


def write_durably(path: Path, data: bytes, mode: int | None) -> None:
    with writing(path), io.BufferedWriter(create(path, mode)) as file:  # type: ignore[type-var]
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_behind(descriptor: int, offset: int, nbytes: int) -> None:
    """Start the disk on these bytes now, so that it works while we copy the next and `fsync` finds little to do."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)


def make_folder(folder: Path) -> None:
    with writing(folder):
        if folder.exists() and not folder.is_dir():
            raise ZeroshardError(f"{folder} is a file, where a folder is needed. Remove it or choose another path.")
        new = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
    for each in new:
        sync_folder(each.parent)


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable, where the file system has a way to."""
    with contextlib.suppress(OSError), _opened(folder) as descriptor:
        os.fsync(descriptor)


def remove(path: Path) -> None:
    """Remove debris. What will not go is left for the next attempt."""
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def locked(folder: Path, timeout: float) -> Iterator[None]:
    """Keep other writers out. The lock dies with the process. A file system that has no locks goes without."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        with writing(folder):
            descriptor = stack.enter_context(_opened(folder))
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise ZeroshardError(
                    f"Another job, or another group of ranks, is writing to {folder}. Give each a folder of its own."
                )
            time.sleep(0.05)
        yield


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = forks.keep_private(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))  # a child would keep its lock
    try:
        yield descriptor
    finally:
        forks.close(descriptor)
