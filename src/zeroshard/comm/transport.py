"""The interface of a transport, which moves buckets between ranks when the engine says so, and decides no order."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from zeroshard.comm.channels.mailbox import Json
from zeroshard.comm.connect import Connection
from zeroshard.comm.control.session import Work
from zeroshard.comm.control.votes import Merge
from zeroshard.comm.mesh import Mesh
from zeroshard.comm.packing import Flat, Packing
from zeroshard.layout.splits import Split
from zeroshard.memory.pool import Pool
from zeroshard.memory.shard import Shard

Terms = Sequence[torch.Tensor] | torch.Tensor  # a list, or the rows of one tensor
# Takes an offset in the bucket, and the terms of the ranks' sum from there on. A transport may have added some already.
Commit = Callable[[int, Terms], None]
Received = Callable[[Commit], Work]  # hands over the terms of a reduction that has been launched already


class Gather(NamedTuple):
    """An unsharded bucket, and the work to wait for before using it, if there is any."""

    unsharded: torch.Tensor
    work: Work | None


class ReplicaSum(NamedTuple):
    """What becomes of a sum over the shard ranks. See Note [Partial averages]."""

    is_skipped: bool = False  # if so, the replicas exchange nothing
    earlier: torch.Tensor | None = None  # a shard to add to it before they do, times `weight`
    weight: float = 1.0


class BucketTraffic(NamedTuple):
    """What a bucket will send in each step."""

    length: int  # the elements of a rank's shard
    dtype: torch.dtype  # the compute dtype
    is_trained: bool
    is_compressed: bool


class Transport(abc.ABC):
    """One model's way to move buckets. The training thread calls it, or autograd's thread in backward.

    Unless a method says otherwise, every rank makes the same calls in the same order, and they do not block.
    """

    needs_one_order = False
    """Whether every rank must start the same all-gathers and reductions in the same order, as NCCL demands."""
    can_run_ahead = False
    """Whether a stream can wait for a collective while the host goes on. It then has the methods `..._for_others`."""
    gathers_at_once = False
    """Whether an all-gather on demand is over when the call returns, so that there is nothing to prefetch."""
    has_all_to_all = True
    packs_whole_buckets = False
    """Whether a reduction holds buffers of a whole bucket, so that the last must be over before the next is packed."""

    def __init__(self, connection: Connection, mesh: Mesh, pool: Pool, reduce_dtype: torch.dtype) -> None:
        self.connection = connection
        self.session = connection.session
        self.mesh = mesh
        self.pool = pool
        self.reduce_dtype = reduce_dtype

    def warm_up(self, buckets: Sequence[BucketTraffic], needs_all_to_all: bool) -> None:  # noqa: B027
        """Do now whatever the first transfers of these buckets would have to set up. It blocks."""

    def close(self) -> None:  # noqa: B027
        """Free what this model alone uses."""

    def mesh_agrees(self, operation: str, own: Json, merge: Merge) -> Json:
        """Block for the shard ranks' payloads, merged. The first set speaks for all, so all get the very same."""

        def merge_by_mesh(ours: dict[str, Json], theirs: dict[str, Json]) -> dict[str, Json]:
            return ours | {key: merge(ours[key], each) if key in ours else each for key, each in theirs.items()}

        key = str(self.mesh.ranks[0])
        return self.session.agree(operation, {key: own} if self.mesh.in_first_set else {}, merge_by_mesh).get(key, own)

    # Masters

    def place_masters_in_shared_memory(self) -> None:  # noqa: B027
        """Hold stage 3's masters where the host's other ranks can read them, if that is possible. It blocks."""

    def allocate_masters(self, serial: int, length: int, dtype: torch.dtype) -> torch.Tensor | None:
        """Return memory for this rank's masters of the bucket with this serial, if the transport holds them."""
        return None

    # Moving weights

    @abc.abstractmethod
    def all_gather_on_demand(self, master: Shard) -> Gather:
        """Start to gather a bucket into new memory, in its compute dtype.

        Unless the transport `needs_one_order`, one rank alone may call this.
        """

    def all_gather_for_others(self, master: Shard) -> None:
        """Take part in an all-gather on demand whose result this rank has no use for."""
        raise NotImplementedError

    @abc.abstractmethod
    def all_gather(self, unsharded: torch.Tensor, split: Split, own: torch.Tensor | None = None) -> Work:
        """Start to fill `unsharded` with the shard ranks' spans. This rank's comes from `own`, or is there already."""

    @abc.abstractmethod
    def broadcast(self, values: torch.Tensor) -> Work:
        """Start to copy a flat tensor from the mesh's first rank to its others."""

    @abc.abstractmethod
    def all_to_all(self, into: torch.Tensor, sizes: list[int], values: torch.Tensor, sent_sizes: list[int]) -> Work:
        """Start to send each shard rank its run of `values`, and to receive a run of `into` from each."""

    @abc.abstractmethod
    def all_gather_between_replicas(self, rows: torch.Tensor) -> Work:
        """Start to fill a matrix that has a row for each replica rank. This rank's is there already."""

    def upload(self, into: torch.Tensor, values: torch.Tensor) -> Work:
        """Start to copy from the host to an accelerator, ahead of any later all-gather."""
        raise NotImplementedError

    # Moving gradients

    @abc.abstractmethod
    def reduce_scatter(
        self, packing: Packing, grads: list[Flat | None], dtype: torch.dtype, commit: Commit, replicas: ReplicaSum
    ) -> Work:
        """Start to sum a bucket's gradients over all ranks. They have `dtype`, or less. It may empty the list.

        By the time the work has been waited for, `commit` has had the terms for this rank's shard, whole or in parts.
        `replicas` is the default unless the transport `needs_one_order`.
        """

    def reduce_scatter_for_others(self, packing: Packing, dtype: torch.dtype, skips_replicas: bool) -> Received:
        """Take part in a `reduce_scatter` with zeros, and keep what it brings for this rank's shard."""
        raise NotImplementedError

    def apart_from_compute(self) -> AbstractContextManager[None]:
        """Return a context for launches that must start even if the compute stream is stuck. Any thread may use it."""
        raise NotImplementedError

    def summing(self, dtype: torch.dtype) -> tuple[torch.dtype, int]:
        """Return the dtype in which the ranks' gradients of `dtype` are summed, and the headroom for that.

        Each term is first divided by the headroom. That keeps a sum in fp16 finite, and is exact for a power of two.
        """
        is_narrowed = self.reduce_dtype.itemsize < 4 and dtype in (torch.float32, torch.bfloat16, torch.float16)
        if not is_narrowed or self.mesh.size == 1:
            return torch.promote_types(dtype, torch.float32), 1
        return self.reduce_dtype, headroom_of(self.reduce_dtype, self.mesh.size)

    @abc.abstractmethod
    def all_reduce_norms(self, squares: torch.Tensor, operation: str) -> torch.Tensor | list[float]:
        """Return the 2-norms of whole tensors, from the sum of squares of each one's shard. It may block."""


def headroom_of(dtype: torch.dtype, terms: int) -> int:
    """Return a power of two by which to divide a sum of so many terms, so that it is finite in their dtype."""
    return 1 << (terms - 1).bit_length() if dtype == torch.float16 else 1
