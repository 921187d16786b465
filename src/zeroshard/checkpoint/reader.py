"""Reads any range of any tensor in a checkpoint, and checks every byte that it reads. It needs no model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zeroshard.checkpoint import files, manifest, tree
from zeroshard.checkpoint.files import damaged
from zeroshard.checkpoint.manifest import Stored
from zeroshard.checkpoint.progress import progress
from zeroshard.checkpoint.rankfile import RankReader
from zeroshard.checkpoint.schema import Malformed, blaming
from zeroshard.checkpoint.tensorfile import BLOCK, blocks
from zeroshard.memory.buffer import HOST

_MOST_OPEN = 128  # files


class Reader:
    """One part of a checkpoint: what one data-parallel group saved.

    Files stay open once read, so a save that replaces the checkpoint meanwhile does not take them away.
    """

    def __init__(self, folder: Path, part: dict[str, Any]) -> None:
        self.folder = folder
        self.part = part
        self.size = len(part["files"])
        self._sizes = [record["size"] for record in part["files"]]
        self.tensors = manifest.stored_tensors(part["tensors"], self._sizes)
        self.parameters = {name: self.tensors[key] for name, key in part["parameters"].items()}
        self.advance: Callable[[int], Any] = lambda nbytes: None
        self._open: dict[int, RankReader] = {}
        self._scratch = torch.empty(BLOCK, dtype=torch.uint8, device=HOST)

    def __enter__(self) -> Reader:
        return self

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

    def shared(self, encoded: Any, get: Callable[[Stored], torch.Tensor] | None = None) -> Any:
        """Decode a value of the manifest."""
        return _decode(encoded, self.tensors, get or self.whole, self.folder / manifest.NAME)

    def own(self, rank: int, section: str) -> Any:
        """Decode a rank's "model", "random", "extra" or, if it has ignored parameters, "optimizers"."""
        file = self.file(rank)
        tensors = self.own_tensors(rank)
        if section not in file.notes:
            raise damaged(file.path, f"it lacks {section!r}")
        encoded = file.notes[section]
        encoded = {"dict": [list(pair) for pair in encoded.items()]} if section == "model" else encoded
        return _decode(encoded, tensors, self.whole, file.path)

    def whole(self, stored: Stored) -> torch.Tensor:
        """The tensor, on the host."""
        for rank, start, stop in stored.pieces:  # no memory goes to a size that the files do not bear out
            self.file(rank).locate(stored, start, stop)
        flat = torch.empty(stored.numel, dtype=stored.dtype, device=HOST)
        self.read(stored, 0, flat)
        dimensions = sorted(range(len(stored.order)), key=stored.order.__getitem__)
        return flat.view([stored.shape[dim] for dim in stored.order]).permute(dimensions).data

    def read(self, stored: Stored, start: int, into: torch.Tensor) -> None:
        """Fill the flat tensor `into`, of any dtype and on any device, with the stored elements from `start` on."""
        stop = start + into.numel()
        direct = into.is_cpu and into.dtype == stored.dtype
        for low, high, fill in self._blocks(stored, start, stop):
            if direct and start <= low and high <= stop:
                fill(into[low - start : high - start])
            else:
                fill(block := self._scratch.view(stored.dtype)[: high - low])
                first = max(low, start)
                last = min(high, stop)
                into[first - start : last - start] = block[first - low : last - low]

    def check(self, stored: Stored, start: int, stop: int) -> None:
        for low, high, fill in self._blocks(stored, start, stop):
            fill(self._scratch.view(stored.dtype)[: high - low])

    def cuts(self, stored: Stored, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Cut [start, stop) where the stored blocks end, so that reading the ranges in turn reads each block once."""
        return ((max(low, start), min(high, stop)) for low, high, _ in self._blocks(stored, start, stop))

    def _blocks(
        self, stored: Stored, start: int, stop: int
    ) -> Iterator[tuple[int, int, Callable[[torch.Tensor], None]]]:
        """The blocks that overlap [start, stop): each one's range, and a function that reads it."""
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
                        into.copy_(stored.format.decode(block, None)[: into.numel()])
                    self.advance(nbytes)

                yield low, high, fill


def _decode(encoded: Any, tensors: dict[str, Stored], get: Callable[[Stored], torch.Tensor], path: Path) -> Any:
    made: dict[str, torch.Tensor] = {}

    def tensor(key: str) -> torch.Tensor:
        if key not in tensors:
            raise Malformed(f"it refers to the unknown tensor {key}")
        if key not in made:
            made[key] = get(tensors[key])
        return made[key]

    with blaming(path):
        return tree.decode(encoded, tensor)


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
    parameters = 0
    nbytes = sum(record["size"] for part in parts for record in part["files"])
    with progress(f"Verifying {folder.name}", nbytes) as advance:
        for part in parts:
            with Reader(folder, part) as reader:
                reader.advance = advance
                for rank in range(reader.size):
                    for section in ("model", "random", "extra"):
                        reader.own(rank, section)
                for stored in reader.tensors.values():
                    reader.check(stored, 0, stored.numel)
                parameters += sum(stored.numel for stored in set(reader.parameters.values()))
    optimizers = [optimizer["class"] for optimizer in parts[0]["optimizers"]]
    ranks = sum(len(part["files"]) for part in parts)
    return Summary(content["version"], ranks, len(parts), parameters, optimizers, nbytes)
