"""A save on its way into a folder. See Note [Commit]."""

# Note [Commit]
# Each save has a random name, which all its files carry, so it never touches a file of the checkpoint that it replaces.
# A rank writes `<file>.partial`, syncs it, and renames it; if it fails, it removes it. Once the leader sees every file
# under its final name, it renames a new manifest over the old. That one rename is the commit. Only then do the old
# files go. Only the leader removes finished files, because only it knows whether the commit happened.

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from zeroshard.checkpoint import files, manifest
from zeroshard.checkpoint.rankfile import RankReader
from zeroshard.checkpoint.schema import Malformed
from zeroshard.errors import ZeroshardError

_LOCK_TIMEOUT = 5.0  # seconds
_LAG = 2.0  # seconds for which a network file system may hide another host's change


class PendingCommit:
    """The leader's side of a save. `groups` are the ranks of each part, as the world numbers them."""

    def __init__(self, folder: Path, groups: Sequence[Sequence[int]], world_size: int) -> None:
        self.folder = folder
        self.groups = groups
        self.world_size = world_size
        self.save = os.urandom(8).hex()
        self._ranks = [rank for group in groups for rank in group]
        self._names = [manifest.file_name(self.save, number) for number in range(len(self._ranks))]
        self._cancelled = threading.Event()
        files.make_folder(folder)
        with contextlib.ExitStack() as stack:
            stack.enter_context(files.locked(folder, _LOCK_TIMEOUT))
            self._refuse_another_groups_folder()
            self._sweep()
            self._lock: contextlib.ExitStack | None = stack.pop_all()

    def _refuse_another_groups_folder(self) -> None:
        try:
            earlier = manifest.read(self.folder)
        except ZeroshardError:
            return
        theirs = [rank for part in earlier["parts"] for rank in part["ranks"]]
        if earlier["world size"] == self.world_size and set(theirs).isdisjoint(self._ranks):
            raise ZeroshardError(
                f"{self.folder} holds the checkpoint of ranks {theirs}, which ranks {self._ranks} would overwrite. "
                "Give each process group a folder of its own, or pass `model_parallel_group` to prepare() so that "
                "they save as one."
            )

    def await_files(self, is_lost: Callable[[int, float], bool]) -> None:
        """Wait for every rank's file. `is_lost(rank, seconds)` judges a rank whose file has not grown for so long."""
        waiting = dict(zip(self._names, self._ranks, strict=True))
        start = time.monotonic()
        seen: dict[str, tuple[int | None, float]] = {}
        while True:
            with files.reading(self.folder):
                present = set(os.listdir(self.folder))
            waiting = {name: rank for name, rank in waiting.items() if name not in present}
            if not waiting:
                return
            now = time.monotonic()
            for name, rank in waiting.items():
                size = _size(partial(self.folder / name))
                if name not in seen or seen[name][0] != size:
                    seen[name] = size, now
                still = now - seen[name][1]
                if still > _LAG and (size is None or is_lost(rank, still)):
                    raise ZeroshardError(
                        f"The save to {self.folder} was given up: rank {rank} failed or died before it finished "
                        f"{name}. Look in its output for the cause."
                    )
            if self._cancelled.wait(min(1.0, 0.002 + (now - start) / 10)):
                raise ZeroshardError(f"The save to {self.folder} was given up, because another rank failed.")

    def cancel(self) -> None:
        self._cancelled.set()

    def commit(self, descriptions: Sequence[dict[str, Any]]) -> None:
        """Make the files the folder's checkpoint. `descriptions` say what each part holds."""
        names = iter(self._names)
        parts = [
            self._part(ranks, [next(names) for _ in ranks], description)
            for ranks, description in zip(self.groups, descriptions, strict=True)
        ]
        try:
            text = manifest.dump(self.save, self.world_size, parts)
        except Malformed as error:
            raise ZeroshardError(
                f"The ranks' files do not fit together: {error}. Pass the same model and optimizers on every rank."
            ) from error
        pending = partial(self.folder / f"zeroshard-{self.save}.json")
        files.write_durably(pending, text, files.mode_of([self.folder / manifest.NAME]))
        files.sync_folder(self.folder)
        with files.writing(self.folder / manifest.NAME):
            os.replace(pending, self.folder / manifest.NAME)
        files.sync_folder(self.folder)

    def _part(self, ranks: Sequence[int], names: list[str], description: dict[str, Any]) -> dict[str, Any]:
        tensors = {key: {**entry, "pieces": []} for key, entry in description["tensors"].items()}
        records = []
        for rank, name in enumerate(names):
            with files.open_regular(self.folder / name) as file:
                written = RankReader(self.folder / name, file)
            records.append(written.record)
            for key, piece in written.notes["pieces"].items():
                if key in tensors:
                    tensors[key]["pieces"].append([rank, *piece["span"]])
        for entry in tensors.values():
            entry["pieces"].sort(key=lambda piece: piece[1])
        return {"ranks": list(ranks), "files": records, **description, "tensors": tensors}

    def close(self) -> None:
        """Remove the files of whichever save lost, the old or this one, and let other writers in."""
        lock = self._lock
        self._lock = None
        if lock is not None:
            with lock:
                self._sweep()
                self._sweep()  # a rank that was still writing may have renamed its file under the first

    def _sweep(self) -> None:
        """Remove our own files that the manifest does not name. Under one that cannot be read, all may be needed."""
        with contextlib.suppress(ZeroshardError, OSError):
            names = os.listdir(self.folder)
            kept = manifest.read(self.folder)["save"] if manifest.NAME in names else None
            for name in names:
                if (match := manifest.OWN_FILE.fullmatch(name)) and match["save"] != kept:
                    files.remove(self.folder / name)


def earlier_mode(folder: Path) -> int | None:
    """Return the permissions for a rank's new file: those of the folder's first finished one, if there is any."""
    return files.mode_of(folder.glob(manifest.file_name("*", 0)))


def partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def check_shared(folder: Path, save: str, leader: int) -> None:
    """See that this rank's folder is the one in which the leader has begun its file."""
    deadline = time.monotonic() + _LAG
    name = partial(folder / manifest.file_name(save, 0))
    while _size(name) is None:
        if time.monotonic() > deadline:
            raise ZeroshardError(
                f"{folder} on host {os.uname().nodename} is not the folder that rank {leader} saves to. Pass every "
                "rank the same path, on a file system that all hosts share."
            )
        time.sleep(0.1)
        for each in (folder.parent, folder):  # listing a folder refreshes what NFS has cached of it
            with contextlib.suppress(OSError):
                os.listdir(each)


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None
