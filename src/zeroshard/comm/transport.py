"""What the engine asks of a way to move buckets. The engine does not know which transport it has."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from zeroshard.comm.connect import Connection
from zeroshard.comm.control.session import Work
from zeroshard.comm.packing import Flat, Packing, Run
from zeroshard.layout import Split
from zeroshard.memory.pool import Pool
from zeroshard.memory.shard import Shard

# Takes an offset in the bucket, and the terms of the ranks' sum from there on. A transport may have added some already.
Commit = Callable[[int, Sequence[torch.Tensor]], None]


@dataclass(frozen=True)
class Mesh:
    """The ranks of a group, in sets of `shard_size` neighbours. Each set holds one model between its ranks."""

    rank: int
    size: int
    shard_size: int

    @property
    def shard_rank(self) -> int:
        """This rank's place in its set."""
        return self.rank % self.shard_size

    @property
    def shard_ranks(self) -> range:
        """This rank's set."""
        first = self.rank - self.shard_rank
        return range(first, first + self.shard_size)

    @property
    def replica_ranks(self) -> range:
        """The ranks that hold the same shards as this one: one from each set."""
        return range(self.shard_rank, self.size, self.shard_size)


class Gather(NamedTuple):
    """An unsharded bucket, and the work to wait for before using it, if there is any."""

    unsharded: torch.Tensor
    work: Work | None


class Transport(abc.ABC):
    """One model's way to move buckets. The training thread calls it, or autograd's thread in backward.

    Unless a method says otherwise, every rank makes the same calls in the same order, and they do not block.
    """

    prefetches = True
    """Whether an all-gather on demand takes time, and so is worth starting ahead."""

    def __init__(self, connection: Connection, mesh: Mesh, pool: Pool) -> None:
        self.connection = connection
        self.session = connection.session
        self.mesh = mesh
        self.pool = pool

    def offer_masters(self) -> None:  # noqa: B027
        """Say that stage 3's masters will never leave the device, so that the transport may hold them. It blocks."""

    def allocate_masters(self, serial: int, length: int, dtype: torch.dtype) -> torch.Tensor | None:
        """Memory for this rank's masters of the bucket with this serial, if the transport holds them."""
        return None

    def all_gather_on_demand(self, master: Shard) -> Gather:
        """Start to unshard a bucket, in its compute dtype. One rank alone may, whatever the others are doing."""
        unsharded = self.pool.take(master.split.numel, master.compute_dtype)
        return Gather(unsharded, self._gather_into(master, unsharded))

    @abc.abstractmethod
    def all_gather(self, unsharded: torch.Tensor, split: Split) -> Work:
        """Start to fill in the rest of `unsharded`, in which each of the shard ranks has put its own span."""

    def reduce_scatter(
        self, packing: Packing, grads: Sequence[Flat | None], dtype: torch.dtype, commit: Commit
    ) -> Work:
        """Start to sum a bucket's gradients over all ranks, sending them as `dtype`.

        On a background thread, `commit` then gets the terms for this rank's shard, a part at a time.
        """
        return self._reduce_scatter_runs(packing.pack(grads, dtype, self.pool), packing.length, commit)

    @abc.abstractmethod
    def all_reduce_norms(self, squares: torch.Tensor, operation: str) -> Sequence[torch.Tensor | float]:
        """The 2-norms of whole tensors, from the sum of squares of each one's shard. It blocks."""

    @abc.abstractmethod
    def broadcast(self, values: torch.Tensor) -> Work:
        """Start to copy the first rank's flat tensor to all."""

    def flush(self, operation: str) -> None:  # noqa: B027
        """Block until this rank's all-gathers are launched, so that the user's next collective follows them."""

    def close(self) -> None:  # noqa: B027
        """Free the threads that this model alone uses."""

    @abc.abstractmethod
    def _gather_into(self, master: Shard, unsharded: torch.Tensor) -> Work: ...

    @abc.abstractmethod
    def _reduce_scatter_runs(self, runs: Sequence[Run], length: int, commit: Commit) -> Work: ...
