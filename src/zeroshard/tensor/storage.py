"""What stands behind a sharded tensor: this rank's shard, and the means to read and edit the whole."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from zeroshard import _compat
from zeroshard.comm.health.advice import EDITING
from zeroshard.comm.server import READING
from zeroshard.kernels.formats import Format
from zeroshard.layout.splits import Split
from zeroshard.memory.buffer import HOST, Buffer, Kind
from zeroshard.memory.compact import AnyBuffer, CompactBuffer
from zeroshard.memory.shard import Key, Shard
from zeroshard.process.streams import refuse_graph_capture
from zeroshard.tensor.context import ShardContext, SpmdRegion
from zeroshard.tensor.digest import Digest
from zeroshard.tensor.joint import JointRead

_POOLED = 1 << 21  # elements
_SHORT_LIVED = 8  # operations


class MastersBucket(Protocol):
    """The bucket of a master, whose unsharded buffer must follow each change to it."""

    serial: int
    edits: int  # how often its masters have changed

    def current(self, master: Shard) -> torch.Tensor | None:
        """Return the whole tensor in the master's dtype, if it is at hand."""

    def before_read(self) -> None:
        """Prepare for a read of the masters' own memory."""

    def before_edit(self) -> None:
        """Prepare for a change to the masters."""

    def after_edit(self, master: Shard) -> None:
        """Follow a change to this master, before any other rank can have read it."""

    def refresh(self, masters: Sequence[Shard]) -> None:
        """Bring the unsharded buffer up to date with these masters. Every rank calls this."""

    def refresh_all(self, is_an_update: bool = False) -> None:
        """Bring it up to date with all of them. Every rank calls this."""


class _Owner:
    """Stands for a tensor's storage and any that replace it, for as long as one of them lives."""


class ShardedStorage:
    """The memory of one whole flat tensor, as torch's storage is. Views of the tensor share it."""

    __slots__ = (
        *("__weakref__", "bucket", "context", "edits", "materialized", "name", "owner", "shard", "unsynced"),
        *("copies_in_use", "latest_copy", "lent"),
    )

    def __init__(
        self, context: ShardContext, shard: Shard, name: str, bucket: MastersBucket | None = None, owner: object = None
    ) -> None:
        self.context = context
        self.shard = shard
        self.name = name
        self.bucket = bucket  # only a master has one
        self.owner = owner or _Owner()  # the shard is published while this lives
        self.edits = 0
        self.materialized: torch.Tensor | None = None  # whole values, once the shard is no longer ours
        self.unsynced: torch.Tensor | None = None  # what backward passes under no_sync() add, on this rank only
        self.latest_copy: weakref.ref[Any] | None = None  # a WholeCopy, which tied tensors must share
        self.copies_in_use: list[Any] | None = None  # while `data_ptr` must be an address: the copies behind those
        self.lent: tuple[tuple[int, int], torch.Tensor] | None = None  # `changes`, and the whole values as of then
        shard.holder = weakref.ref(self)

    @classmethod
    def zeros(
        cls, context: ShardContext, split: Split, dtype: torch.dtype, name: str, form: Format | None = None
    ) -> ShardedStorage:
        """Make a sharded tensor, as every rank does at the same point. It takes no memory until it is used."""
        start, stop = split.span(context.mesh.shard_rank)
        if form is None:
            storage = cls._over(context, split, Buffer(context.tiers, Kind.STATE, stop - start, dtype), name)
        else:
            storage = cls._over(context, split, CompactBuffer(context.tiers, Kind.STATE, stop - start, form), name)
        storage.publish()
        return storage

    @classmethod
    def result(cls, context: ShardContext, split: Split, values: torch.Tensor, name: str) -> ShardedStorage:
        """Within a region: an operation's result, of which `values` are this rank's part."""
        assert context.region is not None
        storage = cls._over(context, split, Buffer.over(context.tiers, Kind.STATE, values), name)
        made = context.region.made
        made.append(weakref.ref(storage))
        # One that is still alive several operations later may be state, which must not pile up on the device.
        lasting = made[-_SHORT_LIVED]() if len(made) > _SHORT_LIVED else None
        if isinstance(lasting, ShardedStorage):
            lasting.shard.buffer.allocate()
        return storage

    @classmethod
    def _over(cls, context: ShardContext, split: Split, buffer: AnyBuffer, name: str) -> ShardedStorage:
        serial = context.serial()
        if context.region is not None:  # other ranks will ask for it by its serial, so all must make it at this point
            context.note_operands([f"{name} as {serial}"])
        return cls(context, Shard(Key(serial, 0), split, context.mesh.shard_rank, buffer), name)

    @property
    def numel(self) -> int:
        return self.shard.split.numel

    def publish(self) -> None:
        """Let other ranks read this rank's shard."""
        if self.context.mesh.shard_size > 1:
            self.context.session.publish(self.shard.key.serial, [self.shard], self.owner)

    def changes(self) -> tuple[int, int]:
        """Return a value that differs after any edit, step or load that may have changed this tensor."""
        return self.edits, self.context.session.version if self.bucket is None else self.bucket.edits

    def materialize(self, dense: torch.Tensor | None = None) -> None:
        """The shard is about to hold another tensor. From now on be the memory of `dense`, or else a whole copy."""
        if dense is None:
            self.materialized = self.gather(0, self.numel, copy=True)
        else:
            self.materialized = dense.detach().as_strided([self.numel], [1])
        self.bucket = None
        self.owner = None
        self.unsynced = None

    def at_hand(self) -> torch.Tensor | None:
        """Return the whole tensor, if reading it takes no message. It may be on any tier's device."""
        if self.materialized is not None:
            return self.materialized
        if (lent := self.lent) is not None and lent[0] == self.changes() and self.context.region is None:
            return lent[1]
        if self.context.mesh.shard_size == 1:
            if self.bucket is not None:
                self.bucket.before_read()
            return self.shard.read()
        if self.bucket is not None and self.context.region is None and self.context.session.on_the_loops_thread():
            return self.bucket.current(self.shard)
        return None

    def gather(
        self,
        start: int,
        stop: int,
        copy: bool = False,
        device: torch.device | None = None,
        joint: JointRead | None = None,
    ) -> torch.Tensor:
        """Return elements [start, stop), by default on the model's device. Unless `copy`, they must not be changed.

        It blocks. Outside a region, one rank alone may call it.
        """
        self.context.before_read([self.shard])
        with self.context.session.reading(), _compat.unobserved():
            return self._gather(start, stop, copy, device or self.context.device, joint)

    def _gather(self, start: int, stop: int, copy: bool, device: torch.device, joint: JointRead | None) -> torch.Tensor:
        whole = self.at_hand()
        if whole is not None:
            values = whole[start:stop]
        elif self.context.region is not None:
            values = self._all_gather(start, stop, self.context.region)
        elif (
            joint is not None and (gathered := joint.gather(self.context, self.shard, start, stop, device)) is not None
        ):
            values = gathered
        else:
            values = self._read(start, stop, to_keep=copy)
        if self.unsynced is not None:
            return values.to(device) + self.unsynced[start:stop].to(device)
        return values.to(device, copy=copy and whole is not None)

    def _read(self, start: int, stop: int, to_keep: bool) -> torch.Tensor:
        context = self.context
        dtype = self.shard.buffer.dtype
        if to_keep or stop - start > _POOLED:
            values = torch.empty(stop - start, dtype=dtype, device=HOST)
        else:  # a stream of pieces, as in an export, would fragment the heap
            values = context.tiers.on_host(stop - start, dtype)
        context.server.read(self.shard, context.mesh.shard_ranks, start, values).wait(READING)
        return values

    def _all_gather(self, start: int, stop: int, region: SpmdRegion) -> torch.Tensor:
        context = self.context
        operation = f"a read of {self.name} within {region.operation}"
        context.session.agree(operation)
        values = torch.empty(stop - start, dtype=self.shard.buffer.dtype, device=context.device)
        context.all_gather(self.shard, start, values).wait(operation)
        return values

    def scatter(self, start: int, values: torch.Tensor) -> None:
        """Within `editing`: keep this rank's part of new values for the elements from `start` on."""
        if self.materialized is not None:
            self.materialized[start : start + values.numel()].copy_(values)
            return
        own_start, own_stop = self.shard.span
        low = max(start, own_start)
        high = min(start + values.numel(), own_stop)
        if low < high:
            self.shard.write(values[low - start : high - start], low)
        self.shard.norm = None


@contextlib.contextmanager
def editing(storages: Sequence[ShardedStorage], verb: str, operands: Sequence[object] = ()) -> Iterator[None]:
    """Let the block change these tensors' shards. Every rank enters it.

    Outside a region, entering blocks until all ranks have come with the same edit and the same operands.
    """
    for storage in storages:
        if storage.context.shared.copies.entries:
            storage.context.shared.copies.settle()
        storage.edits += 1
    storages = [storage for storage in storages if storage.materialized is None]
    if storages:
        refuse_graph_capture(storages[0].context.device, f"{EDITING} {verb}")
    with contextlib.ExitStack() as whole_edit:
        for session, context in {storage.context.session: storage.context for storage in storages}.items():
            session.finish_pending()
            if context.region is None:  # neither a signal nor another thread comes before the buckets have followed
                whole_edit.enter_context(session.uninterrupted(f"{EDITING} {verb}"))
                whole_edit.enter_context(session.gate.mutating())
        with _agreeing(storages, verb, operands):
            for tiers in {each.context.tiers for each in storages if isinstance(each.shard.buffer, CompactBuffer)}:
                tiers.roundings += 1
            for storage in storages:
                if storage.bucket is not None:
                    storage.bucket.before_edit()
            yield
            for storage in storages:
                if storage.bucket is not None and storage.context.region is None:
                    storage.bucket.after_edit(storage.shard)
        _refresh_buckets(storages)


@contextlib.contextmanager
def _agreeing(storages: Sequence[ShardedStorage], verb: str, operands: Sequence[object]) -> Iterator[None]:
    contexts = {storage.context.session: storage.context for storage in storages if storage.context.mesh.shard_size > 1}
    if any(storage.context.experts is not None for storage in storages):
        operands = ()  # each expert's are its own
    elif any(context.region is not None for context in contexts.values()):  # whose digest spans many edits
        operands = [*operands, *(f"{verb} {storage.name}" for storage in storages)]
    elif contexts:
        operands = [*operands, " ".join(sorted([storage.name for storage in storages]))]

    for context in {storage.context for storage in storages}:
        if context.mesh.shard_size == 1 and context.region is None:
            context.session.finish_transfers(f"{EDITING} {verb}")

    with contextlib.ExitStack() as mutations:
        for session, context in contexts.items():
            if context.region is not None:
                context.note_operands(operands)
            else:
                operation = f"{EDITING} {verb} of {storages[0].name}"
                merged = mutations.enter_context(session.mutation(operation, Digest(operands).vote()))
                merged.check(operation)
                context.shared.device_numbers.note(operation, operands)
        yield


def _refresh_buckets(storages: Sequence[ShardedStorage]) -> None:
    changed: dict[MastersBucket, dict[Shard, None]] = {}
    for storage in storages:
        if storage.bucket is not None and storage.context.region is not None:
            storage.context.region.changed[storage.bucket] = None
        elif storage.bucket is not None:
            changed.setdefault(storage.bucket, {})[storage.shard] = None
    # Ranks may list the same tensors in different orders, as they do in a set. Their all-gathers must have one order.
    for bucket in sorted(changed, key=lambda bucket: bucket.serial):
        bucket.refresh(sorted(changed[bucket], key=lambda master: master.key))
