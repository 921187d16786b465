"""What the engine asks of a way to move buckets."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from zeroshard.comm.joining import Link
from zeroshard.comm.session import Pending
from zeroshard.comm.shard import Shard
from zeroshard.layout import Split
from zeroshard.memory.pool import Pool


class Flat(Protocol):
    """A flat tensor, or something that makes slices of one. Ask it for no more at a time than is needed."""

    @property
    def dtype(self) -> torch.dtype: ...

    def numel(self) -> int: ...

    def __getitem__(self, part: slice, /) -> torch.Tensor: ...


Run = tuple[int, Flat]  # flat values, and where they start in their bucket
Part = tuple[int, torch.Tensor]
Commit = Callable[[int, Sequence[torch.Tensor]], None]  # given a start in the bucket, and the terms of the sum there


@dataclass(frozen=True)
class Mesh:
    """The ranks of a group in rows of `shards`. A row holds one copy of the model; a column, replicas of a shard."""

    rank: int
    size: int
    shards: int

    @property
    def position(self) -> int:
        return self.rank % self.shards

    @property
    def row(self) -> range:
        return range(self.rank - self.position, self.rank - self.position + self.shards)

    @property
    def column(self) -> range:
        return range(self.position, self.size, self.shards)


class Transport(abc.ABC):
    """Apart from `fetch` and `flush`, every rank makes the same calls in the same order. Only `flush` blocks."""

    def __init__(self, link: Link, mesh: Mesh, pool: Pool) -> None:
        self.link, self.session, self.mesh, self.pool = link, link.session, mesh, pool

    @abc.abstractmethod
    def reduce(self, runs: Sequence[Run], length: int, commit: Commit) -> Pending:
        """Sum a bucket over all ranks. In the background, `commit` gets each run's overlap with this rank's shard."""

    @abc.abstractmethod
    def share(self, whole: torch.Tensor, split: Split) -> Pending:
        """Fill in the rest of `whole`, in which each rank of the row has put its own span."""

    @abc.abstractmethod
    def fetch(self, shard: Shard, whole: torch.Tensor) -> Pending:
        """Fill `whole` with the tensor that `shard` is part of, whatever the other ranks are doing."""

    @abc.abstractmethod
    def broadcast(self, values: torch.Tensor) -> Pending:
        """Copy the first rank's flat tensor to all."""

    @abc.abstractmethod
    def total(self, vector: torch.Tensor, doing: str) -> Sequence[torch.Tensor | float]:
        """The square roots of a short vector's sums over the row."""

    def flush(self, doing: str) -> None:  # noqa: B027
        """Block until every gather is launched, so that the user's next collective follows it on every rank."""

    @abc.abstractmethod
    def close(self) -> None: ...


def spans(runs: Sequence[Run], start: int, stop: int) -> list[tuple[int, int]]:
    """Where the parts of the runs that lie within [start, stop) begin and end."""
    bounds = ((max(offset, start), min(offset + values.numel(), stop)) for offset, values in runs)
    return [(low, high) for low, high in bounds if low < high]


def overlaps(runs: Sequence[Run], start: int, stop: int) -> list[Part]:
    """The parts of the runs that lie within [start, stop)."""
    return [
        (max(offset, start), values[max(start - offset, 0) : stop - offset])
        for offset, values in runs
        if max(offset, start) < min(offset + values.numel(), stop)
    ]
