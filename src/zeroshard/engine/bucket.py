"""A flat run of parameters that is sharded, unsharded and reduced as one."""

# Note [A bucket's states]
#
#   SHARDED     This rank holds only its masters. A resident bucket (stages 0 to 2) is never in this state.
#   GATHERING   An all-gather has been started, and nobody has waited for it yet.
#   UNSHARDED   The unsharded buffer holds every parameter, in the compute dtype.
#   BOUND       As UNSHARDED, and the modules' attributes are views of the buffer.
#
# Stage 3 goes through them in that order in forward, and back to SHARDED. The scheduler decides when. A resident bucket
# goes from UNSHARDED to GATHERING after each update.

from __future__ import annotations

import collections
import enum
import warnings
from collections.abc import Sequence

import torch

from zeroshard import _compat
from zeroshard.comm.control.session import Work
from zeroshard.comm.server import READING
from zeroshard.comm.transport import Gather
from zeroshard.errors import ZeroshardWarning
from zeroshard.kernels.formats import SIGNED, WEIGHTS, Format
from zeroshard.layout.splits import Formats, Split, alignment_for, lay_out
from zeroshard.memory.buffer import HOST, Buffer, Kind, Placement, Tier
from zeroshard.memory.compact import AnyBuffer, CompactBuffer
from zeroshard.memory.offload import WeightCopies, needs_staging, updates_on_host
from zeroshard.memory.shard import Key, Shard
from zeroshard.process import states
from zeroshard.tensor.context import ShardContext


class BucketState(enum.Enum):
    """See Note [A bucket's states]."""

    SHARDED = enum.auto()
    GATHERING = enum.auto()
    UNSHARDED = enum.auto()
    BOUND = enum.auto()


_TRANSITIONS = {
    BucketState.SHARDED: (BucketState.GATHERING, BucketState.UNSHARDED),  # the second, for a rank that reads alone
    BucketState.GATHERING: (BucketState.UNSHARDED, BucketState.SHARDED),  # the second, if it was prefetched in vain
    BucketState.UNSHARDED: (BucketState.BOUND, BucketState.GATHERING, BucketState.SHARDED),
    BucketState.BOUND: (BucketState.UNSHARDED,),
}


class BucketWatcher:
    """Hears of the uses of one bucket's memory, for as long as it is in `Bucket.watchers`. Most buckets have none."""

    def before_lookup(self, bucket: Bucket) -> None:
        """Act before an operation on a sharded tensor looks for its values in the unsharded buffer."""

    def before_read(self, bucket: Bucket) -> None:
        """Act before the unsharded buffer is read, or the masters' own memory."""

    def before_edit(self, bucket: Bucket) -> None:
        """Act before masters change, or are freed."""

    def after_refresh(self, masters: Sequence[Shard]) -> None:
        """Act once an edit of these masters has reached the unsharded buffer."""


class Bucket:
    """Holds this rank's masters and gradient shards and, while it is unsharded, all its parameters whole.

    The training thread calls it, or autograd's thread in backward. It never refers to a parameter, since a cycle
    through a tensor's gradient is one that Python cannot collect.
    """

    is_compressed = False  # whether it travels in 8 bits. A subclass does that

    def __init__(
        self,
        name: str,
        context: ShardContext,
        numels: Sequence[int],
        dtype: torch.dtype,
        compute_dtype: torch.dtype,
        resident: bool,
        formats: Formats,
    ) -> None:
        """Lay the bucket out, and allocate it. Every rank makes the same buckets in the same order."""
        self.name = name  # of its first parameter
        self.context = context
        self.dtype = dtype  # of masters and gradient shards
        self.compute_dtype = compute_dtype
        self.resident = resident
        self.is_compact = formats.stored

        mesh = context.mesh
        alignment = alignment_for(compute_dtype.itemsize, formats, context.on_host)
        self.splits = lay_out(numels, mesh.shard_size, alignment)
        self.shard_numel = self.splits[0].length
        self.shard_start = mesh.shard_rank * self.shard_numel
        self.numel = self.shard_numel * mesh.shard_size
        self.nbytes = self.numel * compute_dtype.itemsize  # when it is unsharded

        self.state = BucketState.UNSHARDED if resident else BucketState.SHARDED
        self.unsharded = context.tiers.pool.keep(self.numel, compute_dtype) if resident else None
        # Started and not yet used, oldest first. A pass that will need the bucket twice may have two under way.
        self.gathers: collections.deque[Gather] = collections.deque()
        self.pins = 0  # running units that need it unsharded
        self.edits = 0  # how often its masters have changed
        self.bound_in_backward = False  # whether it was last bound for a checkpoint's replay
        self.has_partial_grads = False  # see Note [Partial averages]
        self.watchers: tuple[BucketWatcher, ...] = ()

        self.serial = context.session.serial()
        self.placement = context.tiers.new_placement(self.shard_numel * (2 * dtype.itemsize + compute_dtype.itemsize))
        self.master_buffer = self._allocate_masters()
        self.grad_buffer = self._new_buffer(Kind.GRADIENTS, SIGNED)
        self._shards: list[Shard] = []
        self.master = self._add_shard(Split(0, self.numel, self.shard_numel), self.master_buffer)  # all masters as one
        self.master.compute_dtype = compute_dtype
        self.param_masters = [self._add_shard(split, self.master_buffer) for split in self.splits]
        self.param_grads = [self._add_shard(split, self.grad_buffer) for split in self.splits]
        self.to_gather = self._shard_to_gather()
        self.gathered_bytes = self.to_gather.split.numel * self.to_gather.compute_dtype.itemsize
        if mesh.shard_size > 1:
            context.session.publish(self.serial, self._shards, owner=self)

        for shard in self._shards:
            shard.buffer.follow(self.placement)
        self.copies = self._new_copies()
        if self.copies is not None:
            self.master.cast = self.copies.to_send

    @property
    def gathers_from_host(self) -> bool:
        """Whether an all-gather on an accelerator must first copy this rank's shard there."""
        return not self.resident and not self.context.on_host and Kind.PARAMETERS in self.placement

    def _kind_of_masters(self) -> Kind:
        return Kind.MASTERS if self.resident or updates_on_host(self.placement) else Kind.PARAMETERS

    def _new_copies(self) -> WeightCopies | None:
        """Put offloaded masters in their place, and make their copies in the compute dtype, which start empty."""
        if not updates_on_host(self.placement) or self.is_compressed or self.master_buffer.fixed:
            return None
        if needs_staging(self.master):
            self.master_buffer.stay_unpinned()
        self._move_buffers()
        return WeightCopies(self.master, on_device=not self.resident and Kind.PARAMETERS not in self.placement)

    def move(self, placement: Placement) -> None:
        """Move the shards, and the optimizer's state with them. One rank alone may, outside backward. It blocks."""
        if placement == self.placement:
            return
        self.master.cast = None
        if self.copies is not None:
            self.copies.wait_for_upload(f"the moving of {self.name}")
        self.copies = None
        self.placement.clear()
        self.placement.update(placement)
        self.master_buffer.follow(self.placement, self._kind_of_masters())
        self.copies = copies = self._new_copies()
        self._move_buffers()
        if copies is not None:
            copies.cast(self.master)
            if copies.on_device is not None:
                copies.on_device.copy_(copies.on_host)
            self.master.cast = copies.to_send  # only now, since another rank may be reading

    def _move_buffers(self) -> None:
        tiers = self.context.tiers
        if self.placement is not tiers.default:
            for buffer in list(tiers.buffers):
                if buffer.placement is self.placement and buffer.placed and not buffer.fixed:
                    buffer.move(tiers.place(buffer))

    def _new_buffer(self, kind: Kind, form: Format) -> AnyBuffer:
        if not self.is_compact:
            return Buffer(self.context.tiers, kind, self.shard_numel, self.dtype)
        ends = [split.offset + split.numel - self.shard_start for split in self.splits]
        return CompactBuffer(self.context.tiers, kind, self.shard_numel, form, ends)

    def _allocate_masters(self) -> AnyBuffer:
        tiers = self.context.tiers
        kind = self._kind_of_masters()
        in_transport = self.context.transport.allocate_masters(self.serial, self.shard_numel, self.dtype)
        if in_transport is not None:
            return Buffer.over(tiers, kind, in_transport, fixed=True)
        on_device = self.placement.get(kind, Tier.DEVICE) is Tier.DEVICE
        if self.resident and self.dtype == self.compute_dtype and on_device and not self.is_compressed:
            return Buffer.over(tiers, kind, self._own_part(), aliases_unsharded=True)
        return self._new_buffer(kind, WEIGHTS)

    def _add_shard(self, split: Split, buffer: AnyBuffer) -> Shard:
        start = min(max(split.offset - self.shard_start, 0), self.shard_numel)
        key = Key(self.serial, len(self._shards))
        self._shards.append(Shard(key, split, self.context.mesh.shard_rank, buffer, start))
        return self._shards[-1]

    def _shard_to_gather(self) -> Shard:
        """Return what stage 3 all-gathers."""
        return self.master

    def _own_part(self) -> torch.Tensor:
        assert self.unsharded is not None
        return self.unsharded[self.shard_start : self.shard_start + self.shard_numel]

    def unwatch(self, watcher: BucketWatcher) -> None:
        self.watchers = tuple(each for each in self.watchers if each is not watcher)

    def transition(self, state: BucketState) -> None:
        self.state = states.transition(self.name, self.state, state, _TRANSITIONS)

    def fill(self, values: torch.Tensor) -> None:
        """Take the initial values of the whole bucket or, unless it is resident, of this rank's shard."""
        if isinstance(self.master_buffer, CompactBuffer) and self.resident:
            kernels = self.context.tiers.compact_kernels(values.device)
            kernels.decode(WEIGHTS, kernels.encode(WEIGHTS, values), into=values)
        own = values if values.numel() < self.numel else values[self.shard_start : self.shard_start + self.shard_numel]
        self.master_buffer.store(0, own)
        self.after_edit(self.master)
        if self.unsharded is not None:
            self.unsharded.copy_(values)
        if self.copies is not None:
            self.copies.cast(self.master)
            self._upload(self.master)

    # In forward and backward

    def start_all_gather(self) -> None:
        """Start to gather the bucket into new memory, at stage 3. It does not block."""
        context = self.context
        with context.session.gate.lock:
            if context.mesh.shard_size == 1 and self.copies is None and not self.gathers_from_host:
                with torch.inference_mode(False):  # the buffer may outlast this pass, and serve one that trains
                    gather = Gather(self.master.weights().to(context.device, self.compute_dtype), None)
            else:
                with _compat.span("gather", self.name):
                    gather = context.transport.all_gather_on_demand(self.to_gather)
            self.gathers.append(gather)
            if self.state is BucketState.SHARDED:
                self.transition(BucketState.GATHERING)

    def unshard(self) -> torch.Tensor:
        """Return the unsharded buffer, having waited for its all-gather. On an accelerator only the stream waits."""
        if self.state is BucketState.GATHERING:
            session = self.context.session
            with session.uninterrupted("an all-gather"), session.gate.lock:
                if self.state is BucketState.GATHERING:  # unless another thread has waited meanwhile
                    gathered, work = self.gathers[0]
                    if work is not None:
                        self._wait_for(work)
                    self.gathers.popleft()
                    self.unsharded = self._decode(gathered) if self.is_compressed else gathered
                    self.transition(BucketState.UNSHARDED)
        for watcher in self.watchers:
            watcher.before_read(self)
        assert self.unsharded is not None, "the scheduler has started its all-gather"
        return self.unsharded

    def _wait_for(self, work: Work) -> None:
        with _compat.span("wait", self.name):
            work.wait(f"the gathering of {self.name}")

    def _decode(self, gathered: torch.Tensor) -> torch.Tensor:
        """Return the unsharded buffer, given the ranks' `to_gather` shards."""
        return gathered

    @torch.inference_mode(False)
    def read_alone(self) -> None:
        """Unshard the bucket through the host. That is slow, but launches nothing that another rank must match."""
        context = self.context
        warnings.warn(
            f"{context.session.name(context.session.rank)} runs a pass without the other ranks, so it reads the "
            "weights through the host, which is far slower than an all-gather. Where you can, run it on every rank, "
            "and on the thread that trains.",
            ZeroshardWarning,
            stacklevel=1,
        )
        shard = self.to_gather
        values = torch.empty(shard.split.numel, dtype=shard.compute_dtype, device=HOST)
        with _compat.span("gather", self.name):
            context.server.read(shard, context.mesh.shard_ranks, 0, values).wait(READING)
        self.unsharded = self._decode(values.to(context.device))
        self.transition(BucketState.UNSHARDED)

    def discard_all_gather(self) -> None:
        """Give up the oldest all-gather that has been started, at stage 3."""
        session = self.context.session
        with session.uninterrupted("an all-gather"), session.gate.lock:
            _, work = self.gathers.popleft()
            if self.state is BucketState.GATHERING and not self.gathers:
                self.transition(BucketState.SHARDED)
            if work is not None:
                work.abandon()

    def reshard(self) -> None:
        """Drop the unsharded buffer, unless it is resident or in use."""
        if self.state is BucketState.UNSHARDED and not self.resident and not self.pins:
            self.transition(BucketState.GATHERING if self.gathers else BucketState.SHARDED)
            self.unsharded = None

    # For an operation on a sharded tensor. One rank alone may call these.

    def current(self, master: Shard) -> torch.Tensor | None:
        """Return a master's whole tensor, if the unsharded buffer has it in the master's dtype."""
        with self.context.session.gate.lock:
            for watcher in self.watchers:
                watcher.before_lookup(self)
            if self.unsharded is None or self.compute_dtype != self.dtype or self.is_compressed:
                return None
            return self.unshard().narrow(0, master.split.offset, master.split.numel)

    def before_read(self) -> None:
        """Prepare for a read of the masters' own memory."""
        for watcher in self.watchers:
            watcher.before_read(self)

    # Around a change to masters. Every rank calls these.

    def before_edit(self) -> None:
        """Prepare for a change to the masters, or for their freeing."""
        for watcher in self.watchers:
            watcher.before_edit(self)

    def after_edit(self, master: Shard) -> None:
        """Follow a change to this master, or to all of them, within the mutation that made it."""

    def part_to_update(self) -> torch.Tensor | None:
        """Return the host memory where an update must also write the new weights, in the compute dtype, if any."""
        if self.copies is not None:
            return self.copies.staging
        if self.resident and self.context.on_host and not (self.master_buffer.aliases_unsharded or self.is_compressed):
            return self._own_part()
        return None

    def after_update(self, is_an_update: bool = True) -> None:
        """Start the all-gather of the new weights (stages 1 and 2), or drop what has the old ones (stage 3).

        The caller has written its masters and `part_to_update`. Only the weights of an update may travel compressed.
        """
        self.edits += 1
        if not self.resident:
            if self.copies is not None:
                self._upload(self.master)
            if self.is_compressed:
                self.after_edit(self.master)
            self._drop_old_values(self.master)
            return

        work = self._share_all(is_an_update)
        if work is None:
            return
        if self.state is BucketState.BOUND:  # a forward pass may read it at any moment
            self._wait_for(work)
        else:  # the next use waits, so that the update of the other buckets hides this all-gather
            assert self.unsharded is not None
            self.gathers.append(Gather(self.unsharded, work.tracked()))
            self.transition(BucketState.GATHERING)

    def refresh_all(self, is_an_update: bool = False) -> None:
        """Follow a change that any master may have had."""
        part = self.part_to_update()
        if part is not None:
            part.copy_(self.master.read())
        self.after_update(is_an_update)

    def refresh(self, masters: Sequence[Shard]) -> None:
        """Follow a change to these masters. On the CPU it may block for the new values."""
        self.edits += 1
        for master in [self.master] if len(masters) == len(self.param_masters) else masters:
            if self.copies is not None:
                self.copies.cast(master)
                self._upload(master)
            if not self.resident:
                self._drop_old_values(master)
            elif (work := self._share(master, own_part_is_written=False)) is not None:
                self._wait_for(work)
        for watcher in self.watchers:
            watcher.after_refresh(masters)

    def refill(self, unsharded: torch.Tensor, own: torch.Tensor | None) -> None:
        """Take a new resident buffer, and all-gather into it the masters, or else each rank's `own` part."""
        self.unsharded = unsharded
        if own is None:
            work = self._share(self.master, own_part_is_written=False)
        else:
            work = self.context.transport.all_gather(unsharded, self.master.split, own)
        if work is not None:
            self._wait_for(work)

    def _share_all(self, is_an_update: bool) -> Work | None:
        """Start to bring a resident buffer up to date with all the masters."""
        return self._share(self.master, own_part_is_written=self.context.on_host and not self.is_compressed)

    def _share(self, master: Shard, own_part_is_written: bool) -> Work | None:
        """Start to bring a resident buffer up to date with one master, or with `self.master`."""
        own = None
        if not own_part_is_written and not self.master_buffer.aliases_unsharded:
            on_host = None if self.copies is None else self.copies.on_host
            own = master.weights() if on_host is None else on_host.narrow(0, master.start, master.numel)
        part = self.unshard().narrow(0, master.split.offset, master.split.numel)
        if own is None and self.context.mesh.shard_size == 1:
            return None
        with _compat.span("share", self.name):
            return self.context.transport.all_gather(part, master.split, own)

    def _upload(self, master: Shard) -> None:
        """Start to copy offloaded weights to the device, if it keeps this rank's shard."""
        if self.copies is not None and self.copies.on_device is not None:
            span = slice(master.start, master.start + master.numel)
            upload = self.context.transport.upload(self.copies.on_device[span], self.copies.on_host[span])
            self.copies.wait_for_upload = upload.tracked().wait

    def _drop_old_values(self, master: Shard) -> None:
        """Reshard after a change. If a running unit needs the unsharded buffer, block to read the new values."""
        while self.gathers:
            self.discard_all_gather()
        self.reshard()
        if self.unsharded is not None:
            fresh = torch.empty(master.split.numel, dtype=self.dtype, device=HOST)
            self.context.server.read(master, self.context.mesh.shard_ranks, 0, fresh).wait(READING)
            self.unshard().narrow(0, master.split.offset, master.split.numel).copy_(fresh)


def holds_gradients(buckets: Sequence[Bucket]) -> bool:
    """Say whether any tensor on this rank still stands for a gradient shard of these buckets."""
    return any(shard.holder() is not None for bucket in buckets for shard in bucket.param_grads)
