"""Writes whole weights in the Hugging Face layout, from any source that gives them a block at a time."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zeroshard.checkpoint import files, huggingface
from zeroshard.checkpoint.progress import progress
from zeroshard.checkpoint.schema import Malformed, expect, parse
from zeroshard.checkpoint.tensorfile import CODES, TensorFile, blocks, name_of, read_header
from zeroshard.errors import ZeroshardError
from zeroshard.layout.sizes import parse_bytes

MAX_SHARD_SIZE = "5GB"
FLOATS = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PENDING = re.compile(r"zeroshard-export-\d+\.partial")
_LOCK_TIMEOUT = 600.0  # seconds: a background save to the same folder may hold it


@dataclass(frozen=True)
class Weight:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]  # a range of its elements, in the order of a contiguous tensor
    is_read_whole: bool = False  # whether any range costs as much as all of it

    def blocks(self) -> Iterator[torch.Tensor]:
        numel = math.prod(self.shape)
        whole = self.read(0, numel) if self.is_read_whole else None
        for start, stop in blocks(0, numel, self.dtype):
            yield self.read(start, stop) if whole is None else whole[start:stop]

    def view(self, name: str, shape: Sequence[int], strides: Sequence[int], offset: int) -> Weight:
        """It reads only the stretch of this weight that it spans."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
        if offset + span > math.prod(self.shape):
            raise ZeroshardError(f"{name} does not lie within {self.name}, as the checkpoint says. Use an earlier one.")
        if torch.empty_strided(shape, strides, device="meta").is_contiguous():
            return Weight(
                name,
                self.dtype,
                tuple(shape),
                lambda low, high: self.read(offset + low, offset + high),
                self.is_read_whole,
            )

        def read(low: int, high: int) -> torch.Tensor:
            return self.read(offset, offset + span).as_strided(shape, strides).reshape(-1)[low:high]

        return Weight(name, self.dtype, tuple(shape), read, is_read_whole=True)


class Export:
    """Where weights go and in what form. `ranks` is given if they are those of a group within a larger job."""

    def __init__(self, path: Path, dtype: Any, max_shard_size: Any, ranks: Sequence[int] | None = None) -> None:
        self.dtype = ({name_of(each): each for each in FLOATS.values()} | FLOATS).get(dtype, dtype)
        if self.dtype not in (None, *FLOATS.values()):
            raise ZeroshardError(f"Weights cannot be exported as {dtype!r}. Choose one of {', '.join(FLOATS)}.")
        limit = parse_bytes(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
        if not isinstance(limit, int | float) or not limit > 0:
            raise ZeroshardError(f'max_shard_size={max_shard_size!r} is no size. Give bytes, or text such as "5GB".')
        self.bare = path.suffix == ".safetensors"  # one file, with nothing beside it
        self.path = path
        self.folder = path.parent if self.bare else path
        self.stem = "model"
        self._exact: set[str] = set()  # the names of quantisation data, which is never cast
        self.limit = math.inf if self.bare else limit
        self.metadata = {"format": "pt"} | ({"zeroshard ranks": json.dumps(list(ranks))} if ranks else {})

    @property
    def single(self) -> str:
        return self.path.name if self.bare else f"{self.stem}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.stem}.safetensors.index.json"

    def _dtype_of(self, weight: Weight) -> torch.dtype:
        return self.dtype if self.dtype and self._is_float(weight) else weight.dtype

    def _is_float(self, weight: Weight) -> bool:
        return weight.dtype in FLOATS.values() and weight.name not in self._exact

    def _nbytes(self, weight: Weight) -> int:
        return math.prod(weight.shape) * self._dtype_of(weight).itemsize

    def write(self, weights: Sequence[Weight], transformers: dict[str, Any]) -> None:
        """An earlier export stays as it is until every new file is on the disk."""
        self.stem = huggingface.stem_of(transformers)
        weights = _as_saved(weights, transformers)
        self._exact = _quantisation_data(weights)
        for weight in (weight for weight in weights if self._dtype_of(weight) not in CODES):
            raise ZeroshardError(f"{weight.name} is {weight.dtype}, which safetensors cannot hold. Use complex64.")
        shards = self._split(weights)
        total = sum(map(self._nbytes, weights))
        documents = {} if self.bare else huggingface.config_files(transformers, self._main_dtype(weights))
        if len(shards) > 1:
            places = {weight.name: name for name, held in shards.items() for weight in held}
            documents[self.index] = {"metadata": {"total_size": total}, "weight_map": places}
        pending = {
            name: self.folder / f"zeroshard-export-{number}.partial"
            for number, name in enumerate([*shards, *documents])
        }
        files.make_folder(self.folder)
        with files.locked(self.folder, _LOCK_TIMEOUT), progress(f"Exporting {self.folder.name}", total) as advance:
            self._refuse_another_groups_files()
            self._sweep()
            try:
                mode = files.mode_of(self.folder / name for name in self._earlier() if name != self.index)
                for name, held in shards.items():
                    self._write_file(pending[name], held, mode, advance)
                for name, document in documents.items():
                    text = json.dumps(document, indent=2).encode() + b"\n"
                    files.write_durably(pending[name], text, files.mode_of([self.folder / name]))
                self._publish(pending)
            finally:
                self._sweep()

    def _split(self, weights: Sequence[Weight]) -> dict[str, list[Weight]]:
        shards: list[list[Weight]] = [[]]
        size = 0
        for weight in weights:
            if shards[-1] and size + self._nbytes(weight) > self.limit:
                shards.append([])
                size = 0
            shards[-1].append(weight)
            size += self._nbytes(weight)
        if len(shards) == 1:
            return {self.single: shards[0]}
        return {
            f"{self.stem}-{number:05}-of-{len(shards):05}.safetensors": held for number, held in enumerate(shards, 1)
        }

    def _main_dtype(self, weights: Sequence[Weight]) -> torch.dtype | None:
        counts: Counter[torch.dtype] = Counter()
        for weight in filter(self._is_float, weights):
            counts[self._dtype_of(weight)] += math.prod(weight.shape)
        return max(counts, key=counts.__getitem__, default=None)

    def _write_file(
        self, path: Path, weights: Sequence[Weight], mode: int | None, advance: Callable[[int], Any]
    ) -> None:
        declared = {weight.name: (self._dtype_of(weight), weight.shape) for weight in weights}
        with contextlib.closing(TensorFile(path, declared, self.metadata, mode)) as file:
            for weight in weights:
                for block in weight.blocks():
                    advance(file.append(weight.name, _cast(block, self._dtype_of(weight), weight.name)).nbytes)
            file.finish(self.metadata)

    def _publish(self, pending: dict[str, Path]) -> None:
        """What a loader opens first goes first and comes back last, so that it never reads a mix of two exports."""
        with files.writing(self.folder):
            stale = (
                [] if self.bare else [name for name in self._earlier() if name != self.single or self.index in pending]
            )
            for name in stale:
                (self.folder / name).unlink()
            for name in sorted(pending, key=lambda name: name in (self.single, self.index)):
                os.replace(pending[name], self.folder / name)
        files.sync_folder(self.folder)

    def _earlier(self) -> list[str]:
        names = os.listdir(self.folder)
        first = [name for name in ([self.single] if self.bare else [self.index, self.single]) if name in names]
        numbered = re.compile(rf"{self.stem}-\d{{5}}-of-\d{{5}}\.safetensors")
        return first + sorted(name for name in names if numbered.fullmatch(name) and not self.bare)

    def _refuse_another_groups_files(self) -> None:
        ours = self.metadata.get("zeroshard ranks")
        for name in [name for name in self._earlier() if name != self.index][:1] if ours else ():
            try:
                with files.open_regular(self.folder / name) as file:
                    header = parse(read_header(file))
                expect(header, {"__metadata__": {"zeroshard ranks": str}})
            except Malformed:
                return
            if (theirs := header["__metadata__"]["zeroshard ranks"]) != ours:
                raise ZeroshardError(
                    f"{self.folder / name} holds the weights of ranks {theirs}, which ranks {ours} would overwrite. "
                    "Give each process group a path of its own."
                )

    def _sweep(self) -> None:
        with files.writing(self.folder):
            for name in filter(_PENDING.fullmatch, os.listdir(self.folder)):
                files.remove(self.folder / name)


def _as_saved(weights: Sequence[Weight], description: dict[str, Any]) -> list[Weight]:
    """Under the names that `save_pretrained` gives them."""
    views: dict[str, list[tuple[Any, ...]]] = {}
    for name, (source, *place) in description.get("views", {}).items():
        views.setdefault(source, []).append((name, *place))
    saved = []
    for weight in (weight for weight in weights if weight.name not in description["tied"]):
        saved += [weight.view(*view) for view in views[weight.name]] if weight.name in views else [weight]
    return saved


def _quantisation_data(weights: Sequence[Weight]) -> set[str]:
    """Return the names of packed weights, and of the scales and tables that go with them.

    A weight is packed if it is of no ordinary floating-point dtype, or if other tensors are named below it, as in
    `layer.weight.absmax`. Its layer's other tensors belong to it, except for the bias.
    """
    names = {weight.name for weight in weights}
    with_parts = {prefix for name in names for prefix in _prefixes(name)} & names
    packed = {
        weight.name
        for weight in weights
        if "weight" in weight.name.rpartition(".")[2]
        and not (weight.dtype in FLOATS.values() or weight.dtype.is_complex)
    }
    layers = {name.rpartition(".")[0] for name in packed | with_parts}
    beside = {name for name in names if name.rpartition(".")[0] in layers and name.rpartition(".")[2] != "bias"}
    return beside | {name for name in names if not with_parts.isdisjoint(_prefixes(name))}


def _prefixes(name: str) -> list[str]:
    return [name[:place] for place, letter in enumerate(name) if letter == "."]


def _cast(block: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    cast = block.to(dtype)
    if dtype == torch.float16 != block.dtype and (cast.isinf() & block.isfinite()).any():
        raise ZeroshardError(f"{name} has values too large for fp16. Export it as bf16 or fp32.")
    return cast
