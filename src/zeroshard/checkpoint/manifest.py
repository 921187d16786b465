"""The manifest: the one file that says what a checkpoint holds, and whose replacement commits a save."""

from __future__ import annotations

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash

from zeroshard.checkpoint import files
from zeroshard.checkpoint.schema import ANYTHING, Malformed, blaming, expect, parse
from zeroshard.checkpoint.tensorfile import DTYPES, Encoding
from zeroshard.errors import ZeroshardError
from zeroshard.kernels.formats import FORMATS, Format
from zeroshard.layout.boxes import Box
from zeroshard.layout.splits import BLOCK

NAME = "zeroshard.json"
FORMAT = "zeroshard checkpoint"
# 2 adds the compact formats, 3 divided tensors, and 4 weights that are left out and other libraries' optimizers. A save
# has the lowest that it can.
VERSION = 4
OWN_FILE = re.compile(r"zeroshard-(?P<save>[0-9a-f]{16})(-\d{5,}\.safetensors(\.partial)?|\.json\.partial)")
_LONGEST = 1 << 28  # bytes. A job of a thousand ranks writes a few million
_LONGEST_UNCHECKED = 1 << 23  # JSON can take 25 times its size in memory, so more is parsed only if it is intact
_LAST_FIELD = b',"checksum":"'
_MOST_DIMENSIONS = 64

TENSORS = {str: {"dtype": str, "shape": [int], "order": [int], "parameter": str, "pieces": [(int, int, int)]}}
_OPTIMIZER = {
    "class": str,
    "groups": [{"params": [str], "settings": {str: ANYTHING}}],
    "state": {str: ANYTHING},
    "other state": ANYTHING,
    "other": {str: ANYTHING},
}
_PART = {
    "ranks": [int],
    "files": [{"name": str, "size": int, "header checksum": str}],
    "tensors": TENSORS,
    "parameters": {str: str},
    "optimizers": [_OPTIMIZER],
    "scalers": [ANYTHING],
    "transformers": {"files": {str: dict}, "tied": [str]},
}
_MANIFEST = {"save": str, "world size": int, "parts": [_PART]}


@dataclass(frozen=True)
class Stored:
    """A tensor in a checkpoint: flat, with its dimensions in `order`, and cut into (rank, start, stop) pieces."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]
    parameter: str  # for optimizer state that is sharded as a parameter is, that parameter's name
    pieces: tuple[tuple[int, int, int], ...]
    format: Format | None = None  # if the pieces hold its records, and not its elements
    box: Box | None = None  # if it is a part of a whole tensor
    of: str | None = None  # the key under which the others refer to that whole tensor, if it is not this one's

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.encoding.nbytes(self.numel)

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.dtype, self.format)


def file_name(save: str, number: int) -> str:
    return f"zeroshard-{save}-{number:05}.safetensors"


def dump(save: str, world_size: int, parts: list[dict[str, Any]]) -> bytes:
    """The manifest's bytes. Raises Malformed for one that `read` would refuse."""
    fields = {field for part in parts for entry in (part, *part["tensors"].values()) for field in entry}
    optimizers = json.dumps([part["optimizers"] for part in parts])
    version = 3 if fields & {"box", "stage"} else 1
    if fields & {"left out", "format"} or '"as given": true' in optimizers or '{"instance": [' in optimizers:
        version = 4
    content = {"format": FORMAT, "version": version, "save": save, "world size": world_size, "parts": parts}
    _check(content)
    return json.dumps({**content, "checksum": checksum_of(content)}, separators=(",", ":")).encode()


def checksum_of(content: dict[str, Any]) -> str:
    return files.checksum(json.dumps(content, separators=(",", ":")).encode())


def _is_as_written(file: BinaryIO) -> bool:
    """Whether the file ends with the checksum of the rest, as `dump` leaves it. It is read piece by piece."""
    length = os.fstat(file.fileno()).st_size - len(_LAST_FIELD) - files.CHECKSUM_DIGITS - len(b'"}')
    digest = xxhash.xxh3_64()
    for start in range(0, length, _LONGEST_UNCHECKED):
        digest.update(file.read(min(_LONGEST_UNCHECKED, length - start)))
    digest.update(b"}")
    return file.read() == _LAST_FIELD + digest.hexdigest().encode() + b'"}'


def read(folder: Path) -> dict[str, Any]:
    """The folder's manifest, checked in every way that needs no other file."""
    path = folder / NAME
    with files.reading(path):
        if not path.exists():
            raise ZeroshardError(
                f"There is no checkpoint in {folder}: {NAME} is missing. Pass the folder that save() was given, once "
                "a save has finished there."
            )
        with files.open_regular(path) as file:
            if os.fstat(file.fileno()).st_size > _LONGEST:
                raise files.damaged(path, f"it is far too long for a manifest, which has {_LONGEST >> 20} MiB at most")
            if os.fstat(file.fileno()).st_size > _LONGEST_UNCHECKED and not _is_as_written(file):
                raise files.damaged(
                    path, f"a manifest of over {_LONGEST_UNCHECKED >> 20} MiB must be byte for byte as it was written"
                )
            file.seek(0)
            text = file.read()
    with blaming(path):
        content = parse(text)
        expect(content, {"format": str, "version": int})
        if content["format"] != FORMAT or content["version"] < 1:
            raise Malformed("it is not a zeroshard manifest")
        if content["version"] > VERSION:
            raise ZeroshardError(
                f"{path} has format version {content['version']}, and this zeroshard reads up to {VERSION}. "
                "Upgrade zeroshard."
            )
        if content.pop("checksum", None) != checksum_of(content):
            raise Malformed("its checksum does not match")
        _check(content)
    return content


def _check(content: dict[str, Any]) -> None:
    expect(content, _MANIFEST)
    listed = [file["name"] for part in content["parts"] for file in part["files"]]
    for number, name in enumerate(listed):
        if name != file_name(content["save"], number) or not OWN_FILE.fullmatch(name):
            raise Malformed(f"it lists {name!r}, which is no file of this save in this folder")
    if not content["parts"] or not all(0 < len(part["files"]) == len(part["ranks"]) for part in content["parts"]):
        raise Malformed("it does not list a file for each rank")
    for part in content["parts"]:
        tensors = stored_tensors(part["tensors"], [file["size"] for file in part["files"]])
        for name, key in part["parameters"].items():
            if key not in tensors:
                raise Malformed(f"it has no tensor for {name}")
        for stored in (stored for stored in tensors.values() if stored.parameter):
            owner = tensors.get(part["parameters"].get(stored.parameter))
            if owner is None or owner.shape != stored.shape:
                raise Malformed(f"{stored.key} is not shaped as a parameter named {stored.parameter}")
        expect(part["transformers"].get("views", {}), {str: (str, [int], [int], int)}, "views")
        own = part.get("own parameters", [])
        expect(own, [str], "own parameters")
        left_out = part.get("left out", [])
        expect(left_out, [str], "left out")
        expect(part.get("stage", 0), int, "stage")
        expect(part.get("expert ranks", []), [int], "expert ranks")
        if any(rank >= len(part["files"]) for rank in part.get("expert ranks", [])):
            raise Malformed("it has experts on a rank that has no file")
        expect(part.get("roundings", []), [int], "roundings")
        for optimizer in part["optimizers"]:
            expect(optimizer.get("kind", ""), str, "kind")
            held = {name for group in optimizer["groups"] for name in group["params"]}
            if strangers := (held - {*part["parameters"], *own, *left_out}) | (optimizer["state"].keys() - held):
                raise Malformed(f"its optimizer has the unknown parameter {min(strangers)}")


def stored_tensors(table: dict[str, Any], sizes: list[int]) -> dict[str, Stored]:
    """Read a table of the form TENSORS. Each element must be in one piece, and the pieces must fit in their files."""
    tensors = {}
    room = list(sizes)
    for key, entry in table.items():
        shape = tuple(entry["shape"])
        order = tuple(entry["order"])
        if entry["dtype"] not in DTYPES:
            raise Malformed(f"{key} has the unknown dtype {entry['dtype']!r}")
        if len(shape) > _MOST_DIMENSIONS or math.prod(filter(None, shape)) >= 2**56:
            raise Malformed(f"{key} has an absurd shape")
        if sorted(order) != list(range(len(shape))):
            raise Malformed(f"{key} has no valid order of dimensions")
        pieces = tuple(map(tuple, entry["pieces"]))
        form = FORMATS.get(str(entry.get("format")))
        if "format" in entry and (not form or entry["dtype"] != "float32" or any(at % BLOCK for _, at, _ in pieces)):
            raise Malformed(f"{key} is not in a compact format as this zeroshard knows them")
        box = _box(key, entry, table)
        stored = Stored(
            key, DTYPES[entry["dtype"]], shape, order, entry["parameter"], pieces, form, box, entry.get("of")
        )
        tensors[key] = stored
        edges = [0, *(edge for _, *span in pieces for edge in span), stored.numel]
        if edges[::2] != edges[1::2] or any(start >= stop for _, start, stop in pieces):
            raise Malformed(f"the pieces of {key} do not make up its {stored.numel} elements")
        for rank, start, stop in pieces:
            if rank >= len(room) or (nbytes := stored.encoding.nbytes(stop - start)) > room[rank]:
                raise Malformed(f"{key} is larger than the file that should hold it")
            room[rank] -= nbytes
    return tensors


def _box(key: str, entry: dict[str, Any], table: dict[str, Any]) -> Box | None:
    if "box" not in entry and "of" not in entry:
        return None
    expect(entry, {"box": ([int], [[(int, int)]])}, key)
    expect(entry.get("of", key), str, key)
    box = Box.from_json(*entry["box"])
    fits = len(box.runs) == len(box.whole) and list(box.shape) == entry["shape"] and entry.get("of", key) in table
    if not fits or not all(
        low < high <= size for runs, size in zip(box.runs, box.whole, strict=True) for low, high in runs
    ):
        raise Malformed(f"{key} does not lie within a whole tensor")
    return box
