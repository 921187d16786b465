"""What the engine asks of a way to move buckets. The engine does not know which transport it has."""

from __future__ import annotations

import abc
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from zeroshard.comm.connect import Connection
from zeroshard.comm.control.session import Work
from zeroshard.comm.control.votes import Json, Merge
from zeroshard.comm.packing import Flat, Packing
from zeroshard.layout.splits import Split
from zeroshard.memory.pool import Pool
from zeroshard.memory.shard import Shard

Terms = Sequence[torch.Tensor] | torch.Tensor  # a list, or the rows of one tensor
# Takes an offset in the bucket, and the terms of the ranks' sum from there on. A transport may have added some already.
Commit = Callable[[int, Terms], None]


Ranks = range | tuple[int, ...]  # of a session


@dataclass(frozen=True)
class Mesh:
    """The ranks that hold the same parameters, in sets of `shard_size` neighbours. Each set holds one copy.

    They are all of the session's, except for experts.
    """

    rank: int
    ranks: Ranks
    shard_size: int

    @property
    def size(self) -> int:
        return len(self.ranks)

    @functools.cached_property
    def shard_rank(self) -> int:
        """This rank's place in its set."""
        return self.ranks.index(self.rank) % self.shard_size

    @functools.cached_property
    def shard_ranks(self) -> Ranks:
        """This rank's set."""
        first = self.ranks.index(self.rank) - self.shard_rank
        return self.ranks[first : first + self.shard_size]

    @functools.cached_property
    def replica_ranks(self) -> Ranks:
        """The ranks that hold the same shards as this one: one from each set."""
        return self.ranks[self.shard_rank :: self.shard_size]

    @property
    def in_first_set(self) -> bool:
        return self.shard_ranks[0] == self.ranks[0]


class Gather(NamedTuple):
    """An unsharded bucket, and the work to wait for before using it, if there is any."""

    unsharded: torch.Tensor
    work: Work | None


class BucketTraffic(NamedTuple):
    """What a bucket will send in each step."""

    length: int  # the elements of a rank's shard
    dtype: torch.dtype  # the compute dtype
    is_trained: bool
    is_compressed: bool


class Model(Protocol):
    """What a transport may ask of its engine, in order to launch a collective because other ranks want it."""

    serial: int
    masters: dict[int, Shard]  # each bucket's, by the bucket's serial
    shard_ranks: dict[int, Ranks]  # the same
    nbytes: int  # of all its buckets, unsharded
    lookahead: float  # the bytes to all-gather ahead of their use

    @property
    def reductions_sent(self) -> int:
        """In the running backward pass."""

    def send_reductions(self, count: int) -> None:
        """Send the agreed order's reductions, ready or not, until so many are sent."""

    def will_average(self) -> bool:
        """Whether the running backward pass is one that every rank runs."""

    def is_averaging(self) -> bool:
        """Whether it has brought a gradient, so that it will end in an agreement."""


class Transport(abc.ABC):
    """One model's way to move buckets. The training thread calls it, or autograd's thread in backward.

    Unless a method says otherwise, every rank makes the same calls in the same order, and they do not block.
    """

    prefetches = True
    """Whether the engine should start an all-gather on demand ahead of its use."""
    has_all_to_all = True
    packs_whole_buckets = False
    """Whether a reduction holds buffers of a whole bucket, so that the last must be over before the next is packed."""

    def __init__(self, connection: Connection, mesh: Mesh, pool: Pool, reduce_dtype: torch.dtype) -> None:
        self.connection = connection
        self.session = connection.session
        self.mesh = mesh
        self.pool = pool
        self.reduce_dtype = reduce_dtype

    def enrol(self, model: Model) -> None:
        """The engine is built. Until then, only `broadcast` and `all_gather` are called."""
        self._model = weakref.ref(model)

    @property
    def model(self) -> Model:
        model = self._model()
        assert model is not None, "only a live engine runs a pass"
        return model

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

    def offer_masters(self) -> None:  # noqa: B027
        """Say that stage 3's masters will never leave the device, so that the transport may hold them. It blocks."""

    def allocate_masters(self, serial: int, length: int, dtype: torch.dtype) -> torch.Tensor | None:
        """Memory for this rank's masters of the bucket with this serial, if the transport holds them."""
        return None

    def masters_changed(self, master: Shard, all_of_them: bool) -> None:  # noqa: B027
        """At stage 3: some of a bucket's masters have changed, or all of them, as in an update."""

    # All-gathers. One rank alone may call the first five, whatever the others are doing.

    def begin_forward(self, training: bool) -> None:  # noqa: B027
        """The outermost unit is called, outside backward."""

    def note_use(self, master: Shard) -> None:  # noqa: B027
        """A pass uses a bucket that is unsharded already."""

    def offer_room(self, nbytes: int) -> None:  # noqa: B027
        """After `begin_forward`: this rank could keep so much of what the pass gathers."""

    def agreed_room(self, offered: int) -> int:
        """After an all-gather: what it may keep. Ranks that gather together must keep the same buckets."""
        return offered

    @abc.abstractmethod
    def all_gather_on_demand(self, master: Shard) -> Gather:
        """Start to unshard a bucket, in its compute dtype. If the transport does not prefetch, it may block."""

    def all_will_read(self, what: Json, nbytes: int, total_bytes: int) -> bool:
        """Say whether every rank is about to read the same, so that each must now call `all_gather` for it.

        One rank alone may ask, and it blocks. `what` has `nbytes`, and is one of several reads of `total_bytes` in all.
        """
        return False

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

    def bytes_gathered_ahead(self) -> int:
        """What the transport holds between passes, for the next one."""
        return 0

    # Reductions

    def request_reductions(self, count: int) -> None:
        """This rank is ready for so many of the agreed order's reductions. Have the model send what can go now."""
        self.model.send_reductions(count)

    @abc.abstractmethod
    def reduce_scatter(self, packing: Packing, grads: list[Flat | None], dtype: torch.dtype, commit: Commit) -> Work:
        """Start to sum a bucket's gradients over all ranks. They have `dtype`, or less. It may empty the list.

        By the time the work has been waited for, `commit` has had the terms for this rank's shard, whole or in parts.
        """

    def sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which the ranks' gradients of `dtype` are summed."""
        narrows = self.reduce_dtype.itemsize < 4 and dtype in (torch.float32, torch.bfloat16, torch.float16)
        return self.reduce_dtype if narrows and self.mesh.size > 1 else torch.promote_types(dtype, torch.float32)

    def headroom(self, sum_dtype: torch.dtype) -> int:
        """Dividing each term by this power of two is exact, and keeps a sum in fp16 finite."""
        return 1 << (self.mesh.size - 1).bit_length() if sum_dtype == torch.float16 else 1

    @abc.abstractmethod
    def all_reduce_norms(self, squares: torch.Tensor, operation: str) -> Sequence[torch.Tensor | float]:
        """The 2-norms of whole tensors, from the sum of squares of each one's shard. It may block."""

    def say_cleared(self, passes: int, cleared: bool) -> None:  # noqa: B027
        """Tell the others, once, whether this rank has dropped the gradients of its backward pass of this number."""

    def all_have_cleared(self, passes: int) -> bool:
        """Block for their answers. One rank alone may."""
        return False
