"""One rank's file: its pieces of the tensors, and in its header their checksums and the rank's own state."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from zeroshard.checkpoint import files
from zeroshard.checkpoint.files import CHECKSUM_DIGITS
from zeroshard.checkpoint.manifest import TENSORS, Stored
from zeroshard.checkpoint.schema import ANYTHING, Malformed, blaming, expect, parse
from zeroshard.checkpoint.tensorfile import CODES, Encoding, TensorFile, header_size, read_header
from zeroshard.memory import raw

_NOTES = {
    "save": str,
    "pieces": {str: {"span": (int, int), "checksums": str}},
    "tensors": TENSORS,
    "model": {str: ANYTHING},
    "random": ANYTHING,
    "extra": ANYTHING,
}


@dataclass
class Piece:
    """Elements [start, stop) of a flat tensor, which this rank will write. `blocks` gives them, a block at a time."""

    key: str
    encoding: Encoding
    start: int
    stop: int
    blocks: Callable[[], Iterable[torch.Tensor]]
    on_disk: bool = False

    @property
    def nbytes(self) -> int:
        return self.encoding.nbytes(self.stop - self.start)


class RankWriter:
    def __init__(self, path: Path, save: str, pieces: Sequence[Piece], own: dict[str, Any], mode: int | None) -> None:
        self._spans = {
            piece.key: {
                "span": [piece.start, piece.stop],
                "checksums": "0" * _digits(piece.encoding, piece.stop - piece.start),
            }
            for piece in pieces
        }
        self._notes = {"save": save, "pieces": self._spans, **own}
        declared = {piece.key: piece.encoding.declared(piece.stop - piece.start) for piece in pieces}
        self._file = TensorFile(path, declared, self._metadata(), mode)

    def _metadata(self) -> dict[str, str]:
        return {"zeroshard": json.dumps(self._notes, separators=(",", ":"))}

    def write(self, piece: Piece, advance: Callable[[int], Any]) -> None:
        checksums = []
        for block in piece.blocks():
            written = self._file.append(piece.key, block)
            checksums.append(files.checksum(raw.bytes_of(written)))
            advance(written.nbytes)
        self._spans[piece.key]["checksums"] = "".join(checksums)

    def finish(self) -> None:
        self._file.finish(self._metadata())

    def close(self) -> None:
        self._file.close()


def _digits(encoding: Encoding, numel: int) -> int:
    return -(-numel // encoding.step) * CHECKSUM_DIGITS


class RankReader:
    """An open file whose header has been checked, against the manifest's `record` of it if one is given."""

    def __init__(self, path: Path, file: BinaryIO, record: dict[str, Any] | None = None) -> None:
        self.path = path
        self._file = file
        with files.reading(path), blaming(path):
            self._size = os.fstat(file.fileno()).st_size
            if record and self._size != record["size"]:
                raise Malformed(f"it has {self._size} bytes, where the manifest says {record['size']}")
            header = read_header(file)
            self.record = {"name": path.name, "size": self._size, "header checksum": files.checksum(header)}
            if record and self.record["header checksum"] != record["header checksum"]:
                raise Malformed("its header was altered, or it comes from another save")
            self._start = header_size(header)
            self._entries = parse(header)
            expect(self._entries, {"__metadata__": {"zeroshard": str}})
            self.notes = parse(self._entries["__metadata__"]["zeroshard"])
            expect(self.notes, _NOTES)
            expect(self.notes.get("experts", {}), {str: (str, int, int, bool)}, "experts")

    def locate(self, stored: Stored, start: int, stop: int) -> tuple[int, str]:
        """Where in the file a piece begins, and its checksums."""
        dtype, shape = stored.encoding.declared(stop - start)
        nbytes = stored.encoding.nbytes(stop - start)
        entry = self._entries.get(stored.key)
        piece = self.notes["pieces"].get(stored.key)
        with blaming(self.path):
            expect(entry, {"dtype": str, "shape": [int], "data_offsets": (int, int)}, f"the entry of {stored.key}")
            low, high = entry["data_offsets"]
            found = piece and (entry["dtype"], entry["shape"], high - low, piece["span"], len(piece["checksums"]))
            if (
                found != (CODES[dtype], shape, nbytes, [start, stop], _digits(stored.encoding, stop - start))
                or self._start + high > self._size
            ):
                raise Malformed(f"it does not hold {stored.key} as the manifest describes it")
        return self._start + low, piece["checksums"]

    def read_block(self, stored: Stored, place: tuple[int, str], index: int, into: torch.Tensor) -> None:
        """Fill the host tensor `into` with a whole block of the piece at `place`, and check it."""
        offset, checksums = place
        with files.reading(self.path):
            raw.read_at(self._file.fileno(), offset + stored.encoding.nbytes(index * stored.encoding.step), into)
        if files.checksum(raw.bytes_of(into)) != checksums[index * CHECKSUM_DIGITS : (index + 1) * CHECKSUM_DIGITS]:
            raise files.damaged(self.path, f"the checksum of {stored.key} does not match")

    def close(self) -> None:
        self._file.close()
