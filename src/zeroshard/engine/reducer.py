"""Reduce: hold one model's gradients, and average them over the ranks, a bucket at a time. The scheduler says when."""

# Note [Partial averages]
# With `shard_size`, a pass that a framework only accumulates need not cross to the replicas. If every rank says so at
# the pass's meeting, the gradient shards get the average of the shard ranks alone, as under DDP they would get each
# rank's own gradient. The bucket's next whole reduction sends what they hold along with the new sum, and overwrites
# them. If none comes, clipping or the step makes one.

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence

import torch

from zeroshard import _compat
from zeroshard._compat import grad_of
from zeroshard.comm.control.session import Work
from zeroshard.comm.packing import Flat, Packing
from zeroshard.comm.transport import Received, ReplicaSum
from zeroshard.engine.extensions import Extensions
from zeroshard.engine.param import GradState, ParamState
from zeroshard.engine.reports import BucketReport, Report, as_flags, as_mask
from zeroshard.engine.special import sparse_embedding
from zeroshard.engine.special.higher_order import GradWithoutGraph
from zeroshard.engine.summing import Sum, make_stored_true
from zeroshard.memory.budget import Budget
from zeroshard.memory.buffer import Kind
from zeroshard.memory.offload import Downloads
from zeroshard.memory.shard import Key, NormVector
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.sharded import ShardedTensor, flatten_like, whole

BACKWARD = "backward"


class BucketGrads:
    """One bucket's gradients: how many to expect, and where they stand in this pass."""

    def __init__(self, index: int, param_states: Sequence[ParamState], first_norm: int) -> None:
        self.index = index
        self.param_states = param_states
        self.bucket = param_states[0].bucket
        self.packing = Packing(
            self.bucket.splits, self.bucket.is_compressed, self.bucket.context.tiers.kernels_on_device
        )
        self.params = [p.param for p in param_states]
        self.shards = [p.grad_shard for p in param_states]
        self.offsets = [p.split.offset for p in param_states]
        self.span = slice(param_states[0].index, param_states[-1].index + 1)  # among all the model's parameters
        self.norms = slice(first_norm, first_norm + len(param_states))  # among those of its context

        self.expected = sum(p.param.requires_grad for p in param_states)  # gradients; a guess until it is `learned`
        self.learned = False
        self.reduce_in_fp32 = False  # rather than in the compute dtype
        context = self.bucket.context
        stays_on_device = Kind.GRADIENTS not in context.tiers.default and not isinstance(context.tiers, Budget)
        has_replicas = 1 < context.mesh.shard_size < context.mesh.size
        self.may_be_partial = has_replicas and stays_on_device and not self.bucket.is_compact
        self.begin()

    def begin(self) -> None:
        self.unsent: dict[ParamState, Flat] = {}  # this rank's gradients, until they are sent
        self.set_aside: dict[ParamState, Flat] | None = None  # those that were here when it was due, if it had to wait
        self.unsent_partial: torch.Tensor | None = None  # a partial average that a reduction with zeros has left out
        self.arrived = 0
        self.last_arrival = 0
        self.saw_fp32 = False
        self.is_sent = False

    @property
    def dtype(self) -> torch.dtype:
        """The widest dtype that the gradients have when they are sent."""
        return self.bucket.dtype if self.reduce_in_fp32 else self.bucket.compute_dtype

    def have_grads(self) -> list[bool]:
        """Say for each parameter whether its `grad` is set."""
        return [grad is not None for grad in map(grad_of, self.params)]


class Reducer:
    """One model's reductions. Every rank calls it, within `_compat.no_torch_function`."""

    def __init__(
        self,
        serial: int,
        context: ShardContext,
        buckets: Sequence[Sequence[ParamState]],
        overlap: bool,
        extensions: Extensions,
    ) -> None:
        self.serial = serial  # of the model
        self.context = context
        self.extensions = extensions
        self.is_syncing = True  # false within no_sync()
        self.is_accumulating = False  # whether a framework has said that no step follows this pass
        self.skips_replicas = False  # whether every rank has. See Note [Partial averages]
        self._partial_scale = 1.0  # the loss scale of the latest pass that did
        self._downloads = Downloads(context.device)
        self._overlap = overlap

        self.buckets: list[BucketGrads] = []
        self._places: dict[ShardContext, dict[Key, int]] = {}  # of the gradient shards' norms, in their context's
        for index, param_states in enumerate(buckets):
            places = self._places.setdefault(param_states[0].bucket.context, {})
            self.buckets.append(BucketGrads(index, param_states, len(places)))
            places.update(zip([p.grad_shard.key for p in param_states], itertools.count(len(places))))
        self.param_states = [p for param_states in buckets for p in param_states]
        self._bucket_of = [grads for grads in self.buckets for _ in grads.param_states]  # by parameter

        self.listed_experts: dict[ShardContext, list[ParamState]] = {}  # the parameters of experts in lists
        for p in self.param_states:
            if p.division is not None and p.division.in_list:
                self.listed_experts.setdefault(p.bucket.context, []).append(p)
        self._truly_used: dict[str, int] = {}  # as `Report.used_at`, of all the passes that `grad` now sums
        self.begin(1.0)

    def begin(self, loss_scale: float) -> None:
        """Start a pass whose gradients are `loss_scale` times too large."""
        for before_backward in self.extensions.before_backward:
            before_backward()
        self._loss_scale = loss_scale
        self.sent = 0  # how many of the order's buckets have left
        self._arrivals = 0
        self._used = bytearray(len(self.param_states))  # a flag for each parameter
        self._in_flight: collections.deque[Work] = collections.deque()  # each stage of a reduction is one
        self._stages = 1  # of the latest reduction. Only the first holds buffers of the whole bucket
        self._peer_is_blocked = False
        self._all_have_come = False  # to the agreement that ends the pass
        self._has_graph = False  # whether this is backward(create_graph=True)
        self._squares = {
            context: torch.zeros(len(places), dtype=torch.float64, device=context.device)
            for context, places in self._places.items()
        }
        for grads in self.buckets:
            grads.begin()

    def will_average(self) -> bool:
        """Say whether the running backward pass is one that every rank runs, before it has brought a gradient."""
        if not self.is_syncing or not _compat.in_plain_backward():
            return False
        with _compat.no_torch_function():
            return any(p.param.requires_grad for p in self.param_states)

    # Taking gradients

    def add(self, p: ParamState, grad: torch.Tensor | None) -> BucketGrads | None:
        """Hold this rank's gradient. If it is the last that its bucket expects, return the bucket's gradients."""
        grads = self._bucket_of[p.index]
        if grad is not None and _is_usual(p, grad) and not grad.requires_grad and p not in grads.unsent:
            grads.unsent[p] = grad if len(p.shape) == 1 else grad.view(-1)
            self._used[p.index] = True
        elif grad is not None:
            self._has_graph |= grad.requires_grad
            rows = sparse_embedding.as_rows(p, grad) if grad.is_sparse else None
            self._hold(grads, p, _flatten(p, grad) if rows is None else rows)
        elif grads.bucket.bound_in_backward:
            return None  # each reentrant checkpoint reports all that it did not use, and another may yet use it

        self._arrivals += 1
        grads.arrived += 1
        grads.last_arrival = self._arrivals
        return grads if grads.arrived == grads.expected else None

    def add_local(self, p: ParamState, grad: torch.Tensor, loss_scale: float) -> None:
        """Add to this rank's own whole gradient, under no_sync(). It has the master's dtype. One rank alone may."""
        earlier = grad_of(p.param)
        if type(earlier) is torch.Tensor and type(grad) is torch.Tensor:
            earlier.add_(grad, alpha=1 / loss_scale)
            return
        flat = _flatten(p, grad)
        state = p.grad_state()
        if state is GradState.NONE:
            flat = flat.to(p.bucket.dtype, copy=True)
            if loss_scale != 1:
                flat.div_(loss_scale)
            p.param.grad = flat.as_strided(p.shape, p.stride).data
        elif state is GradState.LOCAL:
            if isinstance(earlier, ShardedTensor):  # the user assigned some other sharded tensor
                earlier = whole(earlier)
                p.param.grad = earlier
            earlier.add_(flat.as_strided(p.shape, p.stride), alpha=1 / loss_scale)
        else:
            storage = earlier._sharded_storage
            if storage.unsynced is None:
                storage.unsynced = torch.zeros_like(flat, dtype=p.bucket.dtype)
            storage.unsynced.add_(flat, alpha=1 / loss_scale)

    def _hold(self, grads: BucketGrads, p: ParamState, flat: Flat, factor: float = 1.0) -> None:
        if p in grads.unsent:
            flat = torch.add(grads.unsent[p][:], flat[:], alpha=factor)
        elif factor != 1:
            flat = flat[:] * factor
        grads.unsent[p] = flat
        grads.saw_fp32 |= flat.dtype != grads.bucket.compute_dtype
        self._used[p.index] = True

    def _hold_local_grads(self, grads: BucketGrads) -> None:
        """Take the gradients that are this rank's own, from no_sync() or from the user, to average them too."""
        for p in itertools.compress(grads.param_states, grads.have_grads()):
            grad = grad_of(p.param)
            state = p.grad_state()
            if state is GradState.LOCAL:
                self._hold(grads, p, _flatten(p, grad), self._loss_scale)
                p.param.grad = None
            elif state is GradState.SHARDED_PLUS_LOCAL:
                self._hold(grads, p, grad._sharded_storage.unsynced, self._loss_scale)
                grad._sharded_storage.unsynced = None

    def _take_unsent(self, grads: BucketGrads) -> dict[ParamState, Flat]:
        """Take what can be sent now. An fp32 gradient in a bucket that travels in 16 bits goes in the second round."""
        self._hold_local_grads(grads)
        taken = grads.unsent
        grads.unsent = {}
        if grads.saw_fp32 and not grads.reduce_in_fp32:
            grads.unsent = {p: flat for p, flat in taken.items() if flat.dtype != grads.bucket.compute_dtype}
            taken = {p: flat for p, flat in taken.items() if p not in grads.unsent}
        return taken

    def set_aside(self, grads: BucketGrads) -> None:
        """Fix what a bucket will carry, since it is due and cannot leave yet."""
        grads.set_aside = self._take_unsent(grads)

    # Sending them

    def send(self, reductions: Sequence[BucketGrads], count: int, received: Mapping[BucketGrads, Received]) -> None:
        """Send these buckets in turn, ready or not, until so many have left. It may block for earlier ones.

        Those in `received` have gone already, with zeros. They are only summed.
        """
        while self.sent < min(count, len(reductions)):
            if self.context.transport.packs_whole_buckets:  # two such buffers would raise the peak
                self._wait_until_in_flight(self._stages - 1)
            grads = reductions[self.sent]
            self.sent += 1
            self._reduce_scatter(grads, received.get(grads))
            # This reduction runs while backward goes on. So does the second stage of the one before it.
            self._wait_until_in_flight(2 * self._stages - 1 if self._overlap else 0)

    def _wait_until_in_flight(self, most: int) -> None:
        """Wait for the oldest reductions, to bound their memory. Stop if a peer cannot come until this rank goes on."""
        while len(self._in_flight) > most and not self._peer_is_blocked:
            if not self._all_have_come and not self._in_flight[0].wait_unless_peer_blocked(BACKWARD, self.serial):
                # On an accelerator the peer goes on once this rank has issued the user's next collective.
                self._peer_is_blocked = not self.context.transport.packs_whole_buckets
                return
            self._in_flight.popleft().wait(BACKWARD)

    def _reduce_scatter(self, grads: BucketGrads, received: Received | None = None) -> None:
        """Send the bucket's gradients, with zeros for those that are missing. `Sum` will write the result."""
        bucket = grads.bucket
        sending = grads.set_aside
        if sending is None:
            sending = self._take_unsent(grads)
        grads.set_aside = None

        # The sum is added to the gradients that are there: those of earlier passes, and those of the first round.
        had_grad = set(grads.param_states)
        if not grads.is_sent:
            had_grad = set(itertools.compress(grads.param_states, grads.have_grads()))
        for p, shard in zip(grads.param_states, grads.shards, strict=True):
            shard.norm = None
            cleared = shard.holder()
            if cleared is not None and p not in had_grad and cleared.materialized is None:
                cleared.materialize()  # the user still holds a gradient that zero_grad() cleared

        transport = bucket.context.transport
        with _compat.span("reduce", bucket.name), self.context.session.failing_together(BACKWARD):
            self.context.tiers.observe(in_forward=False)
            bucket.grad_buffer.allocate(blank=transport.packs_whole_buckets)
            scale = 1 / (self.context.mesh.size * self._loss_scale)
            replicas = ReplicaSum()
            if grads.may_be_partial:
                replicas, scale = self._plan_replicas(grads, had_grad, scale)
            squares = self._squares[bucket.context][grads.norms]
            commit = Sum(grads.param_states, grads.offsets, had_grad, grads.is_sent, scale, squares, self._downloads)
            grads.is_sent = True
            if received is not None:  # what this rank has is left for the second round
                for p, flat in sending.items():
                    self._hold(grads, p, flat)
                if replicas.earlier is not None:
                    grads.unsent_partial = replicas.earlier.clone()
                self._in_flight.append(received(commit))
                return
            if bucket.is_compressed:
                grads.packing.seed = self.context.tiers.seed_of_pass("sent")
            flats = list(map(sending.get, grads.param_states))
            sending.clear()
            work = transport.reduce_scatter(grads.packing, flats, grads.dtype, commit, replicas)
            stages = [work] if work.first_stage is None else [work.first_stage, work]
            self._in_flight += stages
            self._stages = len(stages)

    def _plan_replicas(self, grads: BucketGrads, had_grad: set[ParamState], scale: float) -> tuple[ReplicaSum, float]:
        """Say what the replicas sum, and by what to scale the result. Empty `had_grad` if that replaces the shards."""
        bucket = grads.bucket
        sets = len(bucket.context.mesh.replica_ranks)
        if self.skips_replicas and not self._all_have_come:
            bucket.has_partial_grads = True
            self._partial_scale = self._loss_scale
            return ReplicaSum(is_skipped=True), scale * sets

        earlier = grads.unsent_partial
        grads.unsent_partial = None
        if bucket.has_partial_grads and had_grad:
            if grads.is_sent:
                self._wait_until_in_flight(0)  # for the first round's sum
            make_stored_true(grads.param_states, had_grad)
            earlier = bucket.grad_buffer.load(0, bucket.shard_numel)
            had_grad.clear()
        bucket.has_partial_grads = False
        return ReplicaSum(False, earlier, 1 / (scale * sets)), scale

    def scale_of_partial_grads(self) -> float | None:
        """Return the loss scale under which the model's partial averages were made, if it has any."""
        return self._partial_scale if any(grads.bucket.has_partial_grads for grads in self.buckets) else None

    # At the end of backward. `Backward.finish` explains these three.

    def report(self) -> Report:
        """Say what this rank has used and what it still holds, for the agreement."""
        buckets = {}
        for grads in self.buckets:
            self._hold_local_grads(grads)
            is_due = grads.bucket.has_partial_grads and not self.is_accumulating and any(grads.have_grads())
            has_unsent = bool(grads.unsent) or grads.unsent_partial is not None or is_due
            if has_unsent or any(self._used[grads.span]):
                finished_at = grads.last_arrival / max(1, self._arrivals)
                buckets[str(grads.index)] = BucketReport(finished_at, grads.saw_fp32, has_unsent)
        had_grad = b"".join(bytes(grads.have_grads()) for grads in self.buckets)
        used = as_mask(self._used)
        used_at = {
            _place_key(number, context.mesh.ranks[0]): used for number, context in enumerate(self.listed_experts)
        }
        return Report(used, as_mask(had_grad), buckets, used_at)

    def second_round(self, reductions: Sequence[BucketGrads], merged: Report) -> None:
        """Send the buckets in which any rank still holds a gradient. It blocks for all but the last."""
        self._peer_is_blocked = False
        self._all_have_come = True
        self.send(reductions, len(reductions), {})  # any are left only if this rank's pass or meeting missed them
        for grads in self.buckets:
            report = merged.buckets.get(str(grads.index))
            if report is None:
                continue
            grads.reduce_in_fp32 = report.needs_fp32
            if report.has_unsent:
                self._reduce_scatter(grads)
                self._wait_until_in_flight(1)

    def conclude(self, merged: Report, completed: bool) -> list[ParamState]:
        """Block for the sums, and set `param.grad` and its norm. Return the parameters that any rank used."""
        self._wait_until_in_flight(0)
        norms = {}
        if completed:
            for context, squares in self._squares.items():
                norms[context] = context.transport.all_reduce_norms(squares, BACKWARD)
        if self._downloads.last is not None:
            self._downloads.finish()
        self.sent = 0
        if not completed:
            return []

        used = list(itertools.compress(self.param_states, as_flags(merged.used)))
        for p in used:
            if grad_of(p.param) is None:
                grad = GradWithoutGraph.apply(p.param, p) if self._has_graph else p.new_grad()
                _compat.raw_grad.__set__(p.param, grad)
        for context, values in norms.items():
            sent = [grads for grads in self.buckets if grads.is_sent and grads.bucket.context is context]
            vector = None
            if isinstance(values, torch.Tensor):
                vector = NormVector(values, self._places[context], sum(sum(grads.have_grads()) for grads in sent))
            for grads in sent:
                for place, shard in enumerate(grads.shards, grads.norms.start):
                    shard.norm = vector or values[place]
                    shard.factor = 1.0
        for grads in self.buckets:
            # The next pass waits for as many gradients as any pass has brought.
            if grads.arrived and merged.buckets:
                grads.expected = max(grads.arrived, grads.expected) if grads.learned else grads.arrived
                grads.learned = True
            elif not grads.expected and str(grads.index) in merged.buckets:
                grads.expected = 1
        for key in self._truly_used.keys() | merged.used_at.keys():
            earlier = self._truly_used.get(key, 0) & int(merged.had_grad or "0", 16)
            self._truly_used[key] = earlier | int(merged.used_at.get(key, "0"), 16)
        return used

    def idle_experts(self) -> dict[ParamState, bool]:
        """Find the listed experts' parameters that some place of their group has not used, and if ours is one."""
        idle = {}
        for number, (context, param_states) in enumerate(self.listed_experts.items()):
            assert context.experts is not None
            masks = [self._truly_used.get(_place_key(number, rank), 0) for rank in context.experts.first_ranks]
            everywhere = functools.reduce(operator.and_, masks)
            for p in param_states:
                if not everywhere >> p.index & 1:
                    idle[p] = not masks[context.experts.place] >> p.index & 1
        return idle


def _place_key(number: int, first_rank: int) -> str:
    return f"{number} {first_rank}"


def _is_usual(p: ParamState, grad: torch.Tensor) -> bool:
    """Say whether the gradient is in its bucket's dtype and order of elements already."""
    return (
        type(grad) is torch.Tensor and grad.dtype is p.usual_grad_dtype and not grad.is_sparse and grad.is_contiguous()
    )


def _flatten(p: ParamState, grad: torch.Tensor) -> torch.Tensor:
    """Put a gradient in its bucket's order of elements, and in the master's dtype unless it has the compute dtype."""
    if _is_usual(p, grad):
        return grad.view(-1)
    grad = whole(grad) if isinstance(grad, ShardedTensor) else grad.detach()
    if grad.dtype != p.bucket.compute_dtype:
        grad = grad.to(p.bucket.dtype)
    return flatten_like(grad.to_dense().resolve_conj(), p.like).contiguous()
