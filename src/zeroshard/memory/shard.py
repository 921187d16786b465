"""This rank's part of one whole tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from zeroshard.layout import Split
from zeroshard.memory.buffer import Buffer

CHUNK = 1 << 20  # elements whose norm is taken at a time


class Key(NamedTuple):
    """Names a sharded tensor on every rank."""

    serial: int  # of its bucket, or of the tensor itself if it is in none
    number: int


class Shard:
    """Elements `span` of a flat tensor, held in `buffer` from `start` on. `key` names it on every rank.

    The true values are the stored ones times `factor`. That lets clipping cost no pass over memory: the update applies
    the factor as it reads.
    """

    __slots__ = ("buffer", "compute_dtype", "factor", "holder", "key", "norm", "numel", "span", "split", "start")

    def __init__(self, key: Key, split: Split, shard_rank: int, buffer: Buffer, start: int = 0) -> None:
        self.key = key
        self.split = split
        self.span = split.span(shard_rank)
        self.buffer = buffer
        self.start = start
        self.numel = self.span[1] - self.span[0]
        self.compute_dtype = buffer.dtype
        self.holder: Callable[[], Any] = _nobody  # a weak reference to the tensor whose values these are
        self.factor = 1.0
        self.norm: torch.Tensor | float | None = None  # the 2-norm of the whole tensor, where it is known

    def stored(self, start: int | None = None, stop: int | None = None) -> torch.Tensor:
        """Elements [start, stop) of the tensor as they are stored, on their tier. By default, all that are here."""
        shift = self.start - self.span[0]
        return self.buffer.load(
            shift + (self.span[0] if start is None else start), shift + (self.span[1] if stop is None else stop)
        )

    def read(self, start: int | None = None, stop: int | None = None) -> torch.Tensor:
        """The true values, which the caller must not change."""
        return self.stored(start, stop) if self.factor == 1 else self.stored(start, stop) * self.factor

    def write(self, values: torch.Tensor, start: int | None = None) -> None:
        """Store true values: all of them, or some from `start` on."""
        if values.numel() != self.numel:
            self.fold()
        self.buffer.store(self.start + (0 if start is None else start - self.span[0]), values)
        self.factor = 1.0
        self.norm = None

    def scale(self, factor: float) -> None:
        """Multiply the true values, without touching the stored ones."""
        self.factor *= factor
        self.norm = None if self.norm is None else self.norm * abs(factor)
        if not 1e-20 < abs(self.factor) < 1e20:  # beyond what fp32 multiplies by, or not a number
            self.fold()

    def fold(self) -> None:
        """Make the stored values the true ones."""
        if self.factor != 1:
            self.buffer.store(self.start, self.stored().mul_(self.factor))
            self.factor = 1.0

    def read_ahead(self) -> None:
        self.buffer.read_ahead(self.start, self.start + self.numel)


def _nobody() -> None:
    return None


def partial_norms(shards: Sequence[Shard], order: float) -> list[float]:
    """What each shard adds to its tensor's norm, in the form that `merge_norms` combines."""
    return [partial_norm(_chunks(shard), order) for shard in shards]


def _chunks(shard: Shard) -> Iterator[torch.Tensor]:
    for start in range(shard.span[0], shard.span[1], CHUNK):
        yield shard.read(start, min(start + CHUNK, shard.span[1]))


def partial_norm(chunks: Iterable[torch.Tensor], order: float) -> float:
    total = math.inf if order == -math.inf else 0.0
    for values in filter(torch.Tensor.numel, chunks):
        wide = torch.promote_types(values.dtype, torch.float32)
        norm = torch.linalg.vector_norm(values, order, dtype=wide).double()
        total = merge_norms(order, total, float(norm if order == 0 or math.isinf(order) else norm**order))
    return total


def merge_norms(order: float, ours: float, theirs: float) -> float:
    if not math.isinf(order) or math.isnan(ours) or math.isnan(theirs):
        return ours + theirs
    return max(ours, theirs) if order > 0 else min(ours, theirs)


def finish_norm(order: float, total: float) -> float:
    return total if order == 0 or math.isinf(order) else total ** (1 / order)
