"""Where one model's shards live, and whether all ranks are known to be running the same lines."""

# Note [SPMD regions]
# A line that one rank may be running alone cannot produce a sharded result, since nobody would compute the other
# shards. So outside a region, `p * 2` is a whole plain tensor, and each in-place edit takes an agreement. Inside one,
# all ranks are known to run the same lines: `p * 2` stays sharded, which keeps any optimizer's state sharded, and edits
# need no agreement. An optimizer's step is the only region.

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from zeroshard import kernels
from zeroshard.comm.channels.mailbox import Json
from zeroshard.comm.control.session import Session, Work
from zeroshard.comm.control.votes import Merge
from zeroshard.comm.model_parallel import ModelParallel, agree
from zeroshard.comm.transport import Transport
from zeroshard.layout.splits import Split
from zeroshard.memory import raw
from zeroshard.memory.buffer import Tiers
from zeroshard.memory.shard import Shard, finish_norm, merge_norms, partial_norms
from zeroshard.tensor.digest import DeviceNumbers, Digest
from zeroshard.tensor.former_memory import FormerMemory


class Publishable(Protocol):
    def publish(self) -> None:
        """Let other ranks read this rank's shard."""


class Refreshable(Protocol):
    serial: int

    def refresh_all(self, is_an_update: bool = False) -> None:
        """Follow a change to any of the bucket's masters. Every rank calls this."""


class LoneEdits(Protocol):
    """Lets one rank alone edit or convert a weight, by giving that rank whole values of its own first."""

    def before_edit(self, call: Any) -> None:
        """Prepare for a `Call` that is about to write to sharded tensors. This may materialise their storages."""

    def takes_data(self, tensor: Any, values: torch.Tensor) -> bool:
        """Say whether this has dealt with `tensor.data = values`."""


@dataclass(eq=False)
class SpmdRegion:
    """Code that all ranks run together, within one mutation. See Note [SPMD regions]."""

    operation: str
    digest: Digest = field(default_factory=Digest)  # of the numbers that the ranks' edits have used
    made: list[weakref.ref[Publishable]] = field(default_factory=list)
    changed: dict[Refreshable, None] = field(default_factory=dict)
    is_compared: bool = True  # false if the ranks' experts may lead their code along different paths


class Copies(Protocol):
    """Whole copies of sharded tensors, which the user holds and may edit. See Note [State dicts]."""

    @property
    def entries(self) -> Mapping[Shard, object]:
        """The shards that have one. In a steady step there is none."""

    def hand_out(self, tensor: Any, device: torch.device, joint: Any) -> torch.Tensor:
        """Return a new copy of a sharded tensor."""

    def sync_edits(self, shards: Iterable[Shard]) -> None:
        """Carry the edits of copies over to the shards, if one of these shards has an edited copy."""

    def settle(self) -> bool:
        """Turn every copy into a view of its sharded tensor, which is about to change. Say if there were any."""


class Followers(Protocol):
    """The ranks that have run out of data, and that must be told of each edit of gradients. See Note [Joining]."""

    has_followers: bool

    def before_scaling(self, storages: Any, factor: float, verb: str) -> None: ...

    def before_unscaling(self, storages: Any, inverse: float) -> None: ...


class SharedState:
    """What the sharded tensors of all the models of a process group have in common."""

    def __init__(self, session: Session, copies: Copies) -> None:
        self.copies = copies
        self.device_numbers = DeviceNumbers(session)
        self.former_memory = FormerMemory()
        self.region: SpmdRegion | None = None  # all the models are in it together
        self.join: Followers | None = None  # within DistributedDataParallel.join()
        self.ties: dict[Shard, tuple[str, str]] = {}  # after `a.data = b.data`: both names, by the shard of `b`
        # The user's lines that have gathered a whole tensor, each with its last step and its steps in a row.
        self.gathering_lines: dict[tuple[str, int], tuple[int, int]] = {}


class Experts(NamedTuple):
    """Parameters that differ between a session's ranks."""

    place: int  # this rank's in its expert-parallel group
    first_ranks: list[int]  # for each place, the first of the ranks that have it


class ShardContext:
    """Where one model's shards live: on which ranks, and on which tiers. Its experts have a context of their own."""

    def __init__(
        self,
        transport: Transport,
        tiers: Tiers,
        shared: SharedState,
        model_parallel: ModelParallel | None = None,
        experts: Experts | None = None,
    ) -> None:
        self.transport = transport
        self.tiers = tiers
        self.shared = shared
        self.model_parallel = model_parallel
        self.experts = experts
        self.session = transport.session
        self.sessions = [self.session, *(model_parallel.sessions if model_parallel else ())]  # of the whole model
        self.server = transport.connection.server
        self.mesh = transport.mesh
        self.device = tiers.device
        self.lone_edits: LoneEdits | None = None  # without it, every rank must make each edit alike
        self.on_host = self.device.type == "cpu"
        counts_apart = experts is not None or self.mesh.shard_size == 1
        self._own_serial = self.session.serial() if counts_apart else None
        self._made = (0, 0)  # if it does: the latest version in which a tensor was made, and how many were

    def serial(self) -> int:
        """Name a new sharded tensor. All the shard ranks call this at the same points.

        Ranks with other experts may make more tensors or fewer, as when one expert has no optimizer state yet. So may
        ranks that share no shards. Theirs are counted apart from the session's, and anew in each version.
        """
        if self._own_serial is None:
            return self.session.serial()
        version = self.session.version
        count = self._made[1] + 1 if self._made[0] == version else 1
        self._made = version, count
        return -(self._own_serial << 72 | version << 32 | count)

    @property
    def region(self) -> SpmdRegion | None:
        return self.shared.region

    @contextlib.contextmanager
    def spmd_region(self, operation: str) -> Iterator[SpmdRegion]:
        """Open a region. Every rank does, within a mutation. It does not block."""
        region = SpmdRegion(operation)
        self.shared.region = region
        try:
            yield region
        finally:
            self.shared.region = None
            for reference in region.made:
                survivor = reference()
                if survivor is not None:
                    survivor.publish()

    def before_read(self, shards: Iterable[Shard]) -> None:
        """Bring these shards up to date, since they are about to be read. That may block."""
        if self.shared.copies.entries:
            self.shared.copies.sync_edits(shards)
        self.session.finish_pending()

    def note_operands(self, operands: Sequence[object]) -> None:
        """Add plain operands to the region's digest. Each shard is about to meet them, so all ranks need the same.

        A whole tensor on an accelerator is left out, since reading it would stall the device.
        """
        if self.region is not None and self.region.is_compared and self.mesh.shard_size > 1 and self.experts is None:
            self.region.digest.add(each for each in operands if not isinstance(each, torch.Tensor) or each.is_cpu)
            self.shared.device_numbers.note(self.region.operation, operands)

    def all_gather(self, shard: Shard, start: int, into: torch.Tensor) -> Work:
        """Start to fill `into`, on the device, with a tensor's elements from `start` on. Every rank calls this.

        It may reach past the tensor's end, which leaves those elements unset.
        """
        low = max(start, shard.span[0])
        high = min(start + into.numel(), shard.span[1])
        if low < high:
            into[low - start : high - start] = shard.read(low, high)
        return self.transport.all_gather(into, Split(shard.split.offset + start, into.numel(), shard.split.length))

    def norms(self, shards: Sequence[Shard], order: float) -> list[float]:
        """Return the norms of these shards' whole tensors. It blocks. Outside a region, one rank alone may call it."""
        region = self.region
        if region is None or self.mesh.shard_size == 1:
            totals = self.server.norms(shards, self.mesh.shard_ranks, order)
        else:
            own = partial_norms(shards, order) if self.mesh.in_first_set else []
            merge = functools.partial(_merge_partial_norms, order)
            totals = self.transport.mesh_agrees(f"a norm within {region.operation}", own, merge)
        return [finish_norm(order, total) for total in totals]

    def agree_across_the_model(self, operation: str, payload: Json, merge: Merge) -> Json:
        """Merge what this session has agreed on with what the model-parallel ranks' have. It blocks for all those."""
        return agree(self.sessions[1:], operation, payload, merge)

    def cpu_kernels(self) -> kernels.Kernels | None:
        """Return the kernels for shards on the host, or None if torch's own operations must do the work."""
        return kernels.load() if self.tiers.use_kernels else None

    def preload_cpu_kernels(self, compact: bool = False) -> None:
        """Load the CPU kernels now. That takes memory for a moment, which must not fall on a step's peak."""
        if self.device.type == "cpu" and self.cpu_kernels() is not None:
            if compact:
                kernels.load_compact()
            raw.forget_mapped(kernels.LOADER_LIBRARY)


def _merge_partial_norms(order: float, ours: list[float], theirs: list[float]) -> list[float]:
    return [merge_norms(order, one, other) for one, other in zip(ours, theirs, strict=True)]
