"""A flat run of parameters that is sharded, unsharded and reduced as one, and the views that modules get of it."""

# Note [A bucket's states]
#
#   SHARDED     This rank holds only its masters. A resident bucket (stages 0 to 2) is never in this state.
#   GATHERING   The unsharded buffer exists, and an all-gather is filling it.
#   UNSHARDED   The unsharded buffer holds every parameter, in the compute dtype.
#   BOUND       As UNSHARDED, and the modules' attributes are views of the buffer.
#
# Stage 3 goes through them in that order in forward, and back to SHARDED. It skips GATHERING where there is nothing to
# wait for, as with masters that are mapped within a host. A resident bucket goes from UNSHARDED to GATHERING after each
# update.

from __future__ import annotations

import bisect
import contextlib
import enum
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.comm.control.session import Work
from zeroshard.comm.server import READING
from zeroshard.engine.interop import recurrent
from zeroshard.engine.options import compression
from zeroshard.engine.param import ParamState
from zeroshard.engine.special import grad_hooks
from zeroshard.engine.special.unversioned import UnversionedWrites
from zeroshard.engine.weights.classes import Binding, make_view_of, write_back
from zeroshard.kernels.formats import SIGNED, WEIGHTS, Format
from zeroshard.layout.splits import Formats, Split, alignment_for, lay_out
from zeroshard.memory.buffer import HOST, Buffer, Kind, Tier
from zeroshard.memory.compact import AnyBuffer, CompactBuffer
from zeroshard.memory.offload import WeightCopies, updates_on_host
from zeroshard.memory.shard import Key, Shard
from zeroshard.memory.shared import ForkFlag
from zeroshard.process import states
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.sharded import ShardedParameter


class BucketState(enum.Enum):
    """See Note [A bucket's states]."""

    SHARDED = enum.auto()
    GATHERING = enum.auto()
    UNSHARDED = enum.auto()
    BOUND = enum.auto()


_TRANSITIONS = {
    BucketState.SHARDED: (BucketState.GATHERING, BucketState.UNSHARDED),
    BucketState.GATHERING: (BucketState.UNSHARDED,),
    BucketState.UNSHARDED: (BucketState.BOUND, BucketState.GATHERING, BucketState.SHARDED),
    BucketState.BOUND: (BucketState.UNSHARDED,),
}


class Bucket:
    """Holds this rank's masters and gradient shards and, while it is unsharded, all its parameters whole.

    The training thread calls it, or autograd's thread in backward. It never refers to a parameter, since a cycle
    through a tensor's gradient is one that Python cannot collect.
    """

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
        """Every rank makes the same buckets in the same order."""
        self.name = name  # of its first parameter
        self.context = context
        self.dtype = dtype  # of masters and gradient shards
        self.compute_dtype = compute_dtype
        self.resident = resident
        self.is_compact = formats.stored
        self.is_compressed = formats.sent and context.mesh.shard_size > 1

        alignment = alignment_for(compute_dtype.itemsize, formats, context.on_host)
        self.splits = lay_out(numels, context.mesh.shard_size, alignment)
        self.shard_numel = self.splits[0].length
        self.shard_start = context.mesh.shard_rank * self.shard_numel
        self.numel = self.shard_numel * context.mesh.shard_size
        self.nbytes = self.numel * compute_dtype.itemsize  # when it is unsharded

        self.state = BucketState.UNSHARDED if resident else BucketState.SHARDED
        self.unsharded = context.tiers.pool.keep(self.numel, compute_dtype) if resident else None
        self.edits = 0  # how often its masters have changed
        self.after_refresh: Callable[[Sequence[Shard]], None] = lambda masters: None
        self.before_read: Callable[[Bucket], None] = lambda bucket: None
        self.pins = 0  # running units that need it unsharded
        self.bound_in_backward = False  # whether it was last bound for a checkpoint's replay
        self.fork_flag: ForkFlag | None = None  # if this rank has forked since the last edit, or is the child
        self._gathering: Work | None = None

        self.serial = context.session.serial()
        self.master_buffer = self._allocate_masters()
        self.grad_buffer = self._new_buffer(Kind.GRADIENTS, SIGNED)
        self._make_shards()
        has_copies = updates_on_host(context.tiers) and not self.is_compressed
        self._copies = WeightCopies(self.master, resident) if has_copies else None

    def _new_buffer(self, kind: Kind, form: Format) -> AnyBuffer:
        if not self.is_compact:
            return Buffer(self.context.tiers, kind, self.shard_numel, self.dtype)
        ends = [split.offset + split.numel - self.shard_start for split in self.splits]
        return CompactBuffer(self.context.tiers, kind, self.shard_numel, form, ends)

    def _allocate_masters(self) -> AnyBuffer:
        tiers = self.context.tiers
        kind = Kind.MASTERS if self.resident or updates_on_host(tiers) else Kind.PARAMETERS
        in_transport = self.context.transport.allocate_masters(self.serial, self.shard_numel, self.dtype)
        if in_transport is not None:
            return Buffer.over(tiers, kind, in_transport, fixed=True)
        on_device = tiers.default.get(kind, Tier.DEVICE) is Tier.DEVICE
        if self.resident and self.dtype == self.compute_dtype and on_device and not self.is_compressed:
            return Buffer.over(tiers, kind, self._own_part(), aliases_unsharded=True)
        return self._new_buffer(kind, WEIGHTS)

    def _make_shards(self) -> None:
        mesh = self.context.mesh
        shards: list[Shard] = []

        def add(split: Split, buffer: AnyBuffer) -> Shard:
            start = min(max(split.offset - self.shard_start, 0), self.shard_numel)
            shards.append(Shard(Key(self.serial, len(shards)), split, mesh.shard_rank, buffer, start))
            return shards[-1]

        self.master = add(Split(0, self.numel, self.shard_numel), self.master_buffer)  # all the masters as one
        self.master.compute_dtype = self.compute_dtype
        self.param_masters = [add(split, self.master_buffer) for split in self.splits]
        self.param_grads = [add(split, self.grad_buffer) for split in self.splits]
        self._encoded = None
        self.to_gather = self.master  # what stage 3 all-gathers
        if self.is_compressed and not self.resident:
            self._encoded = compression.EncodedMasters(self.context, self.master, Key(self.serial, len(shards)))
            self.to_gather = self._encoded.shard
            shards.append(self.to_gather)
        if mesh.shard_size > 1:
            self.context.session.publish(self.serial, shards, owner=self)

    def _own_part(self) -> torch.Tensor:
        assert self.unsharded is not None
        return self.unsharded[self.shard_start : self.shard_start + self.shard_numel]

    def _transition(self, state: BucketState) -> None:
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
        if self._copies is not None:
            self._copies.cast(self.master)
            self._upload(self.master)

    def gathers_from_host(self) -> bool:
        """Whether an all-gather on an accelerator must first copy this rank's shard there."""
        return not self.resident and not self.context.on_host and Kind.PARAMETERS in self.context.tiers.default

    # In forward and backward. One rank alone may call these.

    def prefetch(self) -> None:
        """Start to unshard, if that takes time. It does not block."""
        if self.context.transport.prefetches:
            self._start_all_gather()

    def unshard(self) -> torch.Tensor:
        """Return the unsharded buffer. It blocks until that is filled, or on an accelerator until that is queued."""
        self._start_all_gather()
        self._wait()
        if self.fork_flag is not None:
            self.check_fork()
        assert self.unsharded is not None
        return self.unsharded

    def reshard(self) -> None:
        """Drop the unsharded buffer, unless it is resident or in use. It blocks for an all-gather in flight."""
        if self.resident or self.pins or self.state in (BucketState.BOUND, BucketState.SHARDED):
            return
        self._wait()
        self._transition(BucketState.SHARDED)
        self.unsharded = None

    def pin(self) -> None:
        """Keep the bucket from being resharded, until `unpin`."""
        self.pins += 1

    def unpin(self) -> None:
        self.pins -= 1

    def mark_bound(self) -> None:
        self._transition(BucketState.BOUND)
        self.bound_in_backward = _compat.in_backward()

    def mark_unbound(self) -> None:
        self._transition(BucketState.UNSHARDED)

    def check_fork(self) -> None:
        """In a forked child: keep the weights of the moment of the fork, or raise. See Note [Forks]."""
        if self.fork_flag is not None and self.fork_flag.in_child:
            self.fork_flag.keep(self.unsharded, self.name)
            if self.resident:
                self.fork_flag = None

    def _start_all_gather(self) -> None:
        if self.state is not BucketState.SHARDED:
            return
        with self.context.session.uninterrupted("an all-gather"):
            if self.context.mesh.shard_size == 1 and self._copies is None and not self.gathers_from_host():
                with torch.inference_mode(False):  # the buffer may outlast this pass, and serve one that trains
                    self.unsharded = self.master.weights().to(self.context.device, self.compute_dtype)
            else:
                with _compat.span("gather", self.name):
                    self.unsharded, self._gathering = self.context.transport.all_gather_on_demand(self.to_gather)
            if self._gathering is None:
                self._finish_all_gather()
            else:
                self._transition(BucketState.GATHERING)

    def _finish_all_gather(self) -> None:
        if self._encoded is not None:
            assert self.unsharded is not None
            self.unsharded = self._encoded.decode(self.unsharded)
        self._transition(BucketState.UNSHARDED)

    def _wait(self) -> None:
        if self.state is not BucketState.GATHERING:
            return
        session = self.context.session
        with session.uninterrupted("an all-gather"), session.gate.lock:
            if self._gathering is not None:  # unless another thread has waited for it
                self._wait_for(self._gathering)
                self._finish_all_gather()
                self._gathering = None

    def _wait_for(self, work: Work) -> None:
        with _compat.span("wait", self.name):
            work.wait(f"the gathering of {self.name}")

    # Around a change to masters

    def before_edit(self) -> None:
        """Its masters are about to change, or to be freed."""
        if self.fork_flag is not None:
            self.check_fork()
        if self.fork_flag is not None and not self.fork_flag.in_child:
            self.fork_flag.set()
            self.fork_flag = None

    def after_edit(self, master: Shard) -> None:
        """Within the mutation in which this master has changed, or all of them."""
        if self._encoded is not None:
            self._encoded.follow(master)

    def part_to_update(self) -> torch.Tensor | None:
        """Host memory where an update must write the new weights too, in the compute dtype, if there is any."""
        if self._copies is not None:
            return self._copies.staging
        if self.resident and self.context.on_host and not (self.master_buffer.aliases_unsharded or self.is_compressed):
            return self._own_part()
        return None

    def after_update(self, is_an_update: bool = True) -> None:
        """Start the all-gather of updated weights (stages 1, 2), or drop the stale unsharded buffer (stage 3).

        Every rank calls this, once it has written its masters and `part_to_update`. Only the weights of an update
        may travel compressed.
        """
        self.edits += 1
        if not self.resident:
            self._upload(self.master)
            self.after_edit(self.master)
            self.context.transport.masters_changed(self.master, all_of_them=True)
            self._reshard_or_read(self.master)
            return
        if self.is_compressed and is_an_update:
            work: Work | None = compression.share_changes(self.context, self.unshard(), self.master)
        else:
            work = self._share(self.master, own_part_is_written=self.context.on_host and not self.is_compressed)
        if work is not None and self.state is BucketState.BOUND:  # a forward pass may read it at any moment
            self._wait_for(work)
        elif work is not None:
            self._gathering = work.tracked()
            self._transition(BucketState.GATHERING)

    def refresh_all(self, is_an_update: bool = False) -> None:
        """Any master may have changed. Every rank calls this."""
        part = self.part_to_update()
        if part is not None:
            part.copy_(self.master.read())
        self.after_update(is_an_update)

    def refresh(self, masters: Sequence[Shard]) -> None:
        """These masters have changed. Every rank calls this, and on the CPU it may block for the new values."""
        self.edits += 1
        for master in [self.master] if len(masters) == len(self.param_masters) else masters:
            if self._copies is not None:
                self._copies.cast(master)
            if not self.resident:
                self._upload(master)
                self.context.transport.masters_changed(self.master, all_of_them=False)
                self._reshard_or_read(master)
            elif (work := self._share(master, own_part_is_written=False)) is not None:
                self._wait_for(work)
        self.after_refresh(masters)

    def _share(self, master: Shard, own_part_is_written: bool) -> Work | None:
        """Start to bring a resident buffer up to date with a master, or with all of them."""
        own = None
        if not own_part_is_written and not self.master_buffer.aliases_unsharded:
            on_host = None if self._copies is None else self._copies.on_host
            own = master.weights() if on_host is None else on_host.narrow(0, master.start, master.numel)
        part = self.unshard().narrow(0, master.split.offset, master.split.numel)
        if own is None and self.context.mesh.shard_size == 1:
            return None
        with _compat.span("share", self.name):
            return self.context.transport.all_gather(part, master.split, own)

    def _upload(self, master: Shard) -> None:
        if self._copies is not None and self._copies.on_device is not None:
            span = slice(master.start, master.start + master.numel)
            self.context.transport.upload(self._copies.on_device[span], self._copies.on_host[span]).tracked()

    def _reshard_or_read(self, master: Shard) -> None:
        """If the unsharded buffer is in use, and so must stay, this blocks to read the new values."""
        self.reshard()
        if self.state is not BucketState.SHARDED:
            fresh = torch.empty(master.split.numel, dtype=self.dtype, device=HOST)
            self.context.server.read(master, self.context.mesh.shard_ranks, 0, fresh).wait(READING)
            self.unshard().narrow(0, master.split.offset, master.split.numel).copy_(fresh)

    def current(self, master: Shard) -> torch.Tensor | None:
        """A master's whole tensor, if the unsharded buffer has it in the master's dtype."""
        with self.context.session.gate.lock:
            self.before_read(self)
            if self.state is BucketState.SHARDED or self.compute_dtype != self.dtype or self.is_compressed:
                return None
            return self.unshard().narrow(0, master.split.offset, master.split.numel)


class Attribute(NamedTuple):
    """A module's attribute that holds a parameter. A tied parameter has several."""

    owner: nn.Module
    name: str
    p: ParamState


class ParamViews:
    """One bucket's parameters as plain tensors: views of its unsharded buffer, which forward computes with.

    While they are bound, each is in its module's `__dict__`, where `self.weight` finds it before the parameter. They
    last as long as the unsharded buffer, so stages 0 to 2 make them only once. One rank alone may bind and unbind.
    """

    def __init__(self, bucket: Bucket, param_states: Sequence[ParamState], attributes: Sequence[Attribute]) -> None:
        self.bucket = bucket
        self.param_states = param_states
        self.attributes = attributes
        self.tensors: dict[ParamState, torch.Tensor] = {}
        self._dtensors: dict[ParamState, torch.Tensor] = {}  # around some of those whose parameters are DTensors
        self._offsets = [p.split.offset for p in param_states]
        self._recurrent = recurrent.adapt(attributes)
        self._bound: list[Attribute] = []
        self._binding = self._new_binding()
        self._made_from: torch.Tensor | None = None
        self._made_for: list[tuple[ParamState, bool, bool]] = []  # each, if it trains, and if it has hooks
        self._edit_counts: dict[ParamState, int] = {}  # their version counters, when they were last written back
        self._unversioned = UnversionedWrites()
        reference = weakref.WeakMethod(self._accept)  # a bucket never refers to a parameter
        bucket.after_refresh = lambda masters: (accept := reference()) and accept(masters)

    def _accept(self, masters: Sequence[Shard]) -> None:
        """These masters have changed, and the views with them. That is nothing to write back."""
        for p in list(self._unversioned.expected):
            if p.master in masters:
                del self._unversioned.expected[p]
                with _compat.no_torch_function():
                    self.expect_write(p, is_certain=False)

    def _new_binding(self) -> Binding:
        bucket = self.bucket
        return Binding(
            bucket.context.device.type, bucket.compute_dtype != bucket.dtype, not bucket.resident, bucket.edits
        )

    def to_bind(self) -> list[Attribute]:
        """Not all: a parameter may have been replaced, as `functional_call` does, or be plain within `gathered`."""
        return [
            attribute
            for attribute in self.attributes
            if attribute.owner._parameters.get(attribute.name) is attribute.p.outer
            and issubclass(type(attribute.p.param), ShardedParameter)  # isinstance() is slow for parameters
        ]

    def bind(self, attributes: list[Attribute], unsharded: torch.Tensor) -> None:
        """Put the views in the modules."""
        with _compat.no_torch_function():
            made_for = [
                (p, p.param.requires_grad, bool(_compat.gradient_hooks(p.param)))
                for p in self.param_states
                if issubclass(type(p.param), ShardedParameter)
            ]
            if unsharded is not self._made_from or made_for != self._made_for:
                self._binding = self._new_binding()
                self.tensors = _make_views([p for p, _, _ in made_for], unsharded, self._binding)
                self._dtensors = {}
                self._made_from = unsharded
                self._made_for = made_for
        self._edit_counts = {p: _compat.version_of(p.version_probe) for p in self.tensors}
        self._binding.is_bound = True
        self._bound = attributes
        self.bucket.mark_bound()
        for owner, name, p in attributes:
            if p.dtensor is None:  # a DTensor stays in its module, and asks for `dtensor_of` at each use
                owner.__dict__[name] = self.tensors[p]
            p.bound_since_step = True
        for layer in self._recurrent:
            _compat.rebind_rnn(layer)

    def dtensor_of(self, p: ParamState) -> torch.Tensor:
        """Return a plain DTensor around a bound view."""
        if p not in self._dtensors:
            self._dtensors[p] = p.dtensor.linked_to(self.tensors[p])
        return self._dtensors[p]

    def bind_dtensors(self) -> None:
        """Put plain DTensors in the modules too, for torch.compile, which cannot trace a prepared one."""
        for owner, name, p in self._bound:
            if p.dtensor is not None:
                owner.__dict__[name] = self.dtensor_of(p)

    def unbind(self) -> None:
        """Take the views out of the modules. If forward has edited one, every rank must come here, and it blocks."""
        if self.bucket.state is not BucketState.BOUND:
            return
        for owner, name, _ in self._bound:
            owner.__dict__.pop(name, None)
        self._bound = []
        self.bucket.mark_unbound()
        self._binding.is_bound = False
        for layer in self._recurrent:
            _compat.rebind_rnn(layer)
        try:
            self.write_back(self.param_states)
        finally:
            self._edit_counts = {}
            self._unversioned.expected.clear()
            self._binding.edits = self.bucket.edits

    def drop(self) -> None:
        """Let go of the unsharded buffer, so that the bucket can be resharded."""
        self.unbind()
        self.tensors = {}
        self._dtensors = {}
        self._made_from = None

    def version_probe_at(self, offset: int) -> torch.Tensor:
        """The probe of the parameter that lies at this offset of the unsharded buffer's storage."""
        assert self.bucket.unsharded is not None
        place = bisect.bisect_right(self._offsets, offset - self.bucket.unsharded.storage_offset()) - 1
        return self.param_states[place].version_probe

    def expect_write(self, p: ParamState, is_certain: bool) -> None:
        """Forward is about to write to this view without bumping its version, or it may."""
        self._unversioned.expect(p, self.tensors[p], is_certain)

    def write_back(self, param_states: Sequence[ParamState]) -> None:
        """Carry to the masters what forward has changed in these views."""
        expected = self._unversioned.expected
        for p in param_states:
            edit_count = _compat.version_of(p.version_probe)
            is_edited = self._edit_counts.get(p, edit_count) != edit_count
            if self._dtensors and p in self._dtensors and _compat.version_of(self._dtensors[p]):
                is_edited = True  # a DTensor counts its own edits, and not those of its local tensor
                del self._dtensors[p]
                self.bind_dtensors()
            if not is_edited and not (expected and p in expected):
                continue
            with _compat.no_torch_function(), _compat.unobserved():
                if is_edited:
                    self._made_from = None  # the edit may have changed the view's shape or its graph
                    expected.pop(p, None)
                elif not self._unversioned.has_changed(p, self.tensors[p]):
                    continue
                self._edit_counts[p] = edit_count
                write_back(p, self.tensors[p])

    @contextlib.contextmanager
    def editing_parameter(self, p: ParamState) -> Iterator[None]:
        """The block edits the parameter itself. That reaches the view too, and is nothing to write back."""
        self.write_back([p])
        yield
        if p in self._edit_counts:
            self._edit_counts[p] = _compat.version_of(p.version_probe)


def _make_views(
    param_states: Sequence[ParamState], unsharded: torch.Tensor, binding: Binding
) -> dict[ParamState, torch.Tensor]:
    """Views that share their parameters' version counters, and whose gradients go to their parameters."""
    views: dict[ParamState, torch.Tensor] = {}
    without_hooks: list[ParamState] = []
    groups = [without_hooks]
    each_alone = _compat.may_split_backward()
    with torch.inference_mode(False), torch.enable_grad():
        for p in param_states:
            views[p] = _compat.with_version_of(p.version_probe, p.make_view(unsharded))
            make_view_of(p.param, views[p], binding)
            if not p.param.requires_grad:
                continue
            if each_alone or _compat.gradient_hooks(p.param):
                groups.append([p])  # alone, since a hook must not hear of a weight that was not used
            else:
                without_hooks.append(p)
        for group in filter(None, groups):
            routed = _RouteGradsToParams.apply([views[p] for p in group], *[p.param for p in group])
            node = routed[0].grad_fn
            node.may_be_sparse = [index for index, p in enumerate(group) if p.grad_may_be_sparse]
            _compat.run_first(node)
            views.update(zip(group, routed, strict=True))
    return views


class _RouteGradsToParams(torch.autograd.Function):
    """The graph's link from views to their parameters. It saves no tensor, so one node can serve pass after pass."""

    @staticmethod
    def forward(ctx: Any, views: list[torch.Tensor], *params: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.routes_to = params
        return tuple(views)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Gradients pass on unchanged, to each parameter's accumulation node. See `Backward.on_gradient`."""
        passed = list(grads)
        with _compat.no_torch_function():
            for param in ctx.routes_to:
                if _compat.gradient_hooks(param):
                    grad_hooks.adapt_gradient_hooks(param)
            for index in ctx.may_be_sparse:
                passed[index] = recurrent.dense_if_seen(ctx.routes_to[index], grads[index])
        return None, *passed
