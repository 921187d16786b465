"""Finds the checkpoint that a path stands for, and whose format it has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from zeroshard.checkpoint import deepspeed, files, manifest
from zeroshard.checkpoint.reader import Reader
from zeroshard.checkpoint.source import Source
from zeroshard.errors import ZeroshardError

SHARDS = "zeroshard"  # within the folder of a framework's checkpoint, the one that `save` wrote
LATEST = "latest"  # in a folder of checkpoints as DeepSpeed keeps them, a file with the newest one's name


def newest(folder: Path) -> Path:
    """The folder itself, unless it only points to a checkpoint."""
    pointer = folder / LATEST
    with files.reading(pointer):
        if (folder / manifest.NAME).exists():
            return folder
        if (folder / SHARDS / manifest.NAME).exists():
            return folder / SHARDS
        if not pointer.is_file():
            return folder
        tag = pointer.read_text("utf-8-sig", errors="replace").strip()
    if not tag or not (folder / tag).is_dir():
        raise ZeroshardError(
            f"{pointer} names {tag[:80]!r}, which is no folder there. Pass the checkpoint's own folder."
        )
    return folder / tag


def parts_in(path: Path) -> list[Callable[[], Source]]:
    """For each model-parallel part, a function that opens it."""
    folder = newest(path)
    if not (folder / manifest.NAME).exists() and deepspeed.is_in(folder):
        return [functools.partial(deepspeed.DeepSpeedReader, folder)]
    content = manifest.read(folder)
    return [functools.partial(Reader, folder, part, content["save"]) for part in content["parts"]]
