"""The safetensors layout, written and read a block at a time. The library's own calls need every tensor whole."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from zeroshard.checkpoint import files
from zeroshard.checkpoint.schema import Malformed
from zeroshard.errors import ZeroshardError
from zeroshard.kernels.formats import Format
from zeroshard.layout.sizes import format_bytes
from zeroshard.memory import raw
from zeroshard.memory.buffer import HOST

BLOCK = 1 << 22  # bytes that move at a time, and that share a checksum
CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_LENGTH = struct.Struct("<Q")
_LONGEST_HEADER = 100_000_000  # the format's own limit


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {name_of(dtype): dtype for dtype in (*CODES, torch.complex128)}


def blocks(start: int, stop: int, dtype: torch.dtype) -> Iterator[tuple[int, int]]:
    """Cut elements [start, stop) into blocks."""
    step = BLOCK // dtype.itemsize
    return ((low, min(low + step, stop)) for low in range(start, stop, step))


class Encoding(NamedTuple):
    """How a tensor lies in a rank's file: as its elements, or as the records of a compact format."""

    dtype: torch.dtype
    format: Format | None = None

    def nbytes(self, numel: int) -> int:
        return numel * self.dtype.itemsize if self.format is None else self.format.nbytes(numel)

    @property
    def step(self) -> int:
        """The elements that share a checksum."""
        return BLOCK // self.dtype.itemsize

    def declared(self, numel: int) -> tuple[torch.dtype, list[int]]:
        """Complex numbers go in as pairs of real ones, which every version of safetensors reads."""
        if self.format is not None:
            return torch.uint8, [self.nbytes(numel)]
        return (self.dtype.to_real(), [numel, 2]) if self.dtype.is_complex else (self.dtype, [numel])


def read_header(file: BinaryIO) -> bytes:
    """The JSON at the head of the file. The data starts `header_size` bytes in."""
    size = os.fstat(file.fileno()).st_size
    prefix = os.pread(file.fileno(), _LENGTH.size, 0)
    length = _LENGTH.unpack(prefix)[0] if len(prefix) == _LENGTH.size else size
    if length > min(size - _LENGTH.size, _LONGEST_HEADER):
        raise Malformed("its header is longer than it can be")
    return os.pread(file.fileno(), length, _LENGTH.size)


def header_size(header: bytes) -> int:
    return _LENGTH.size + len(header)


class TensorFile:
    """A file being written. Its tensors are declared first, and then filled in any order.

    The header goes in last, so its metadata may change until then, as long as the length stays the same.
    """

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]],
        metadata: Mapping[str, str],
        mode: int | None,
    ) -> None:
        self.path = path
        self._entries = {}
        end = 0
        self._cursors: dict[str, int] = {}
        for key, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):  # all aligned
            self._cursors[key] = end
            end = end + math.prod(shape) * dtype.itemsize
            self._entries[key] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [self._cursors[key], end]}
        self._start = len(self._header(metadata))
        if self._start > _LONGEST_HEADER:
            raise ZeroshardError(
                f"The header of {path} would be {format_bytes(self._start)}, more than safetensors allows. "
                "Turn long lists in `extra` into tensors."
            )
        self._file = files.create(path, mode)

    def _header(self, metadata: Mapping[str, str]) -> bytes:
        text = json.dumps({"__metadata__": metadata, **self._entries}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return _LENGTH.pack(len(text)) + text

    def append(self, key: str, values: torch.Tensor) -> torch.Tensor:
        """Write the tensor's next elements. Returns them as they were written: flat, and on the host."""
        values = values.to(HOST).resolve_conj().resolve_neg().contiguous()
        offset = self._start + self._cursors[key]
        with files.writing(self.path):
            raw.write_at(self._file.fileno(), offset, values)
            if values.nbytes >= BLOCK // 8:
                files.write_behind(self._file.fileno(), offset, values.nbytes)
        self._cursors[key] += values.nbytes
        return values

    def finish(self, metadata: Mapping[str, str]) -> None:
        """Returns once the file is on the disk."""
        header = self._header(metadata)
        assert len(header) == self._start, "the metadata keeps its length"
        with files.writing(self.path), self._file:
            raw.write_at(self._file.fileno(), 0, torch.frombuffer(bytearray(header), dtype=torch.uint8))
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
