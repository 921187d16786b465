"""Reads any range of any tensor in a checkpoint, and checks every byte that it reads. It needs no model."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zeroshard.checkpoint import files, manifest
from zeroshard.checkpoint.experts import Saved
from zeroshard.checkpoint.files import damaged
from zeroshard.checkpoint.manifest import Stored
from zeroshard.checkpoint.progress import progress
from zeroshard.checkpoint.rankfile import RankReader
from zeroshard.checkpoint.schema import blaming
from zeroshard.checkpoint.source import Block, Source, decode
from zeroshard.checkpoint.tensorfile import blocks
from zeroshard.kernels.compact import WITH_TORCH
from zeroshard.memory.buffer import HOST

_MOST_OPEN = 128  # files


class Reader(Source):
    """One part of a checkpoint: what one data-parallel group saved.

    Files stay open once read, so a save that replaces the checkpoint meanwhile does not take them away.
    """

    def __init__(self, folder: Path, part: dict[str, Any], identity: str = "") -> None:
        super().__init__(folder)
        self.identity = identity
        self.part = part
        self.size = len(part["files"])
        self._sizes = [record["size"] for record in part["files"]]
        self.tensors = manifest.stored_tensors(part["tensors"], self._sizes)
        self.parameters = {name: self.tensors[key] for name, key in part["parameters"].items()}
        self._open: dict[int, RankReader] = {}

    def __exit__(self, *_: Any) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def file(self, rank: int) -> RankReader:
        if rank not in self._open:
            if len(self._open) == _MOST_OPEN:
                self._open.pop(next(iter(self._open))).close()
            record = self.part["files"][rank]
            file = files.open_regular(self.folder / record["name"])
            try:
                self._open[rank] = RankReader(self.folder / record["name"], file, record)
            except BaseException:
                file.close()
                raise
        return self._open[rank]

    def own_tensors(self, rank: int) -> dict[str, Stored]:
        """The tensors that belong to one rank, such as its buffers."""
        file = self.file(rank)
        with blaming(file.path):
            return manifest.stored_tensors(file.notes["tensors"], self._sizes)

    def own(self, rank: int, section: str) -> Any:
        file = self.file(rank)
        tensors = self.own_tensors(rank)
        if section not in file.notes:
            raise damaged(file.path, f"it lacks {section!r}")
        encoded = file.notes[section]
        encoded = {"dict": [list(pair) for pair in encoded.items()]} if section == "model" else encoded
        return decode(encoded, tensors, self.whole, file.path)

    def rest(self, rank: int) -> dict[str, Saved]:
        """See Note [Experts' state]."""
        if "expert ranks" not in self.part:
            return super().rest(rank)
        pieces: dict[str, dict[int, Callable[[], Any]]] = {}
        layouts = {}
        for holder in dict.fromkeys([rank, *self.part["expert ranks"]]):
            file = self.file(holder)
            tensors = self.own_tensors(holder)
            experts = file.notes.get("experts", {})
            for local, encoded in file.notes["model"].items():
                if local in experts or holder == rank:
                    name, place, places, is_stacked = experts.get(local, (local, 0, 1, False))
                    read = functools.partial(decode, encoded, tensors, self.whole, file.path)
                    pieces.setdefault(name, {}).setdefault(place, read)
                    layouts[name] = places, is_stacked
        rest = {}
        for name, (places, is_stacked) in layouts.items():
            if len(pieces[name]) != places or max(pieces[name]) >= places:
                raise damaged(self.folder / manifest.NAME, f"its ranks do not have {name} for every expert")
            rest[name] = Saved([pieces[name][place] for place in range(places)], is_stacked)
        return rest

    def learned(self, rank: int) -> Any:
        return self.file(rank).notes.get("learned")

    def check_own(self, rank: int) -> None:
        for stored in self.own_tensors(rank).values():
            self.check(stored, 0, stored.numel)

    def whole(self, stored: Stored) -> torch.Tensor:
        for rank, start, stop in stored.pieces:  # no memory goes to a size that the files do not bear out
            self.file(rank).locate(stored, start, stop)
        return super().whole(stored)

    def _blocks(self, stored: Stored, start: int, stop: int) -> Iterator[Block]:
        step = stored.encoding.step
        for rank, first, last in stored.pieces:
            if max(first, start) >= min(last, stop):
                continue
            place = self.file(rank).locate(stored, first, last)
            for low, high in blocks(first + max(0, start - first) // step * step, last, stored.dtype):
                if low >= stop:
                    break

                def fill(into: torch.Tensor, rank: int = rank, place: Any = place, at: int = low - first) -> None:
                    nbytes = stored.encoding.nbytes(into.numel())
                    block = into if stored.format is None else torch.empty(nbytes, dtype=torch.uint8, device=HOST)
                    self.file(rank).read_block(stored, place, at // step, block)
                    if stored.format is not None:
                        into.copy_(WITH_TORCH.decode(stored.format, block)[: into.numel()])
                    self.advance(nbytes)

                yield low, high, fill


@dataclass(frozen=True)
class Summary:
    version: int
    ranks: int
    parts: int
    parameters: int  # elements, with tied ones counted once
    optimizers: list[str]
    nbytes: int


def verify(path: files.StrPath) -> Summary:
    """Read a whole checkpoint and check it, or raise ZeroshardError, naming the first damaged file."""
    folder = files.as_path(path, "verify")
    content = manifest.read(folder)
    parts = content["parts"]
    parameters = {}
    nbytes = sum(record["size"] for part in parts for record in part["files"])
    with progress(f"Verifying {folder.name}", nbytes) as advance:
        for number, part in enumerate(parts):
            with Reader(folder, part) as reader:
                reader.advance = advance
                for rank in range(reader.size):
                    for section in ("model", "random", "extra"):
                        reader.own(rank, section)
                for stored in reader.tensors.values():
                    reader.check(stored, 0, stored.numel)
                for stored in reader.parameters.values():
                    shape = stored.shape if stored.box is None else stored.box.whole
                    parameters[part.get("stage", number), stored.key] = math.prod(shape)
    optimizers = [optimizer["class"] for optimizer in parts[0]["optimizers"]]
    ranks = sum(len(part["files"]) for part in parts)
    return Summary(content["version"], ranks, len(parts), sum(parameters.values()), optimizers, nbytes)
