"""Reduce: average one model's gradients over the ranks, bucket by bucket, while backward runs."""

# Note [Reduction order]
# Ranks reduce-scatter buckets in an order that they agreed on at the end of the previous pass. A rank sends a bucket
# once the gradients that it expects are there, or once later buckets pile up behind it, with zeros for what is missing.
# When backward ends it sends the rest of that order, and the ranks agree. They then reduce, in a second round, whatever
# any rank still holds, and make the next order. So any rank may use any parameters in any order, and a loop that
# repeats itself has no second round.

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import torch

from zeroshard import _compat
from zeroshard._compat import grad_of
from zeroshard.comm.control.session import Work
from zeroshard.comm.control.votes import Json
from zeroshard.comm.packing import Flat, Packing
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.param import GradState, ParamState
from zeroshard.engine.reports import BucketReport, Report, as_flags, as_mask
from zeroshard.engine.special import sparse_embedding
from zeroshard.engine.special.higher_order import GradWithoutGraph
from zeroshard.engine.summing import Sum
from zeroshard.memory.offload import Downloads
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.sharded import ShardedTensor, flatten_like, whole

BACKWARD = "backward"
_IDLE_PASSES = 4  # a bucket that no rank has used for so long leaves the order


class _BucketGrads:
    """One bucket's gradients: what earlier passes taught, and where they stand in this one."""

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
        self.turn = -float(index)  # its place in the order: at first, the last bucket goes first
        self.idle_passes = _IDLE_PASSES - 1 if self.expected else _IDLE_PASSES
        self.reduce_in_fp32 = False  # rather than in the compute dtype
        self.begin()

    def begin(self) -> None:
        self.unsent: dict[ParamState, Flat] = {}  # this rank's gradients, until they are sent
        self.leaving: dict[ParamState, Flat] | None = None  # those that were here when it was due, if it had to wait
        self.arrived = 0
        self.last_arrival = 0
        self.saw_fp32 = False
        self.due = False
        self.sent = False

    def have_grads(self) -> list[bool]:
        """For each parameter, whether its `grad` is set."""
        return [grad is not None for grad in map(grad_of, self.params)]

    @property
    def ready(self) -> bool:
        return self.arrived >= self.expected

    @property
    def in_order(self) -> bool:
        return self.idle_passes < _IDLE_PASSES

    def learn(self, report: BucketReport | None) -> None:
        """At the end of a pass, from the ranks' merged report. There is none if no rank used the bucket."""
        if report is None:
            self.idle_passes += 1
        else:
            self.turn = report.finished_at
            self.idle_passes = 0
        if self.arrived:
            self.expected = max(self.arrived, self.expected) if self.learned else self.arrived
            self.learned = True
        elif report is not None and not self.expected:
            self.expected = 1


class Reducer:
    """One model's reductions. `Backward` calls it on every rank, within `_compat.no_torch_function`."""

    def __init__(
        self,
        context: ShardContext,
        buckets: Sequence[Sequence[ParamState]],
        overlap: bool,
        on_complete: Callable[[Bucket], None],
    ) -> None:
        self.context = context
        self._on_complete = on_complete
        self._serial = context.session.serial()
        self._downloads = Downloads(context.device)
        self._max_in_flight = 1 if overlap else 0  # besides the one that is being sent
        self._buckets: list[_BucketGrads] = []
        self._counts: collections.Counter[ShardContext] = collections.Counter()  # of parameters
        for index, param_states in enumerate(buckets):
            self._buckets.append(_BucketGrads(index, param_states, self._counts[param_states[0].bucket.context]))
            self._counts[param_states[0].bucket.context] += len(param_states)
        self._param_states = [p for param_states in buckets for p in param_states]
        self._bucket_of = [grads for grads in self._buckets for _ in grads.param_states]  # by parameter
        self._listed: dict[ShardContext, list[ParamState]] = {}  # the parameters of experts in lists
        for p in self._param_states:
            if p.division is not None and p.division.in_list:
                self._listed.setdefault(p.bucket.context, []).append(p)
        self._truly_used: dict[str, int] = {}  # as `Report.used_at`, of all the passes that `grad` now sums
        # Twice the second largest bucket, since the largest may be a huge embedding.
        sizes = sorted((grads.bucket.nbytes for grads in self._buckets), reverse=True)
        self._max_waiting_bytes = 2 * sizes[1] if len(sizes) > 1 else 0
        self._choose_order()
        self.begin(1.0)

    def _choose_order(self) -> None:
        self._order = sorted((grads for grads in self._buckets if grads.in_order), key=lambda grads: grads.turn)

    def begin(self, loss_scale: float) -> None:
        """Start a pass whose gradients are `loss_scale` times too large."""
        self._loss_scale = loss_scale
        self._due = 0  # how many of the order's buckets this rank is ready to send
        self.sent = 0  # and how many it has sent. On an accelerator the other ranks have a say in that
        self._arrivals = 0
        self._waiting_bytes = 0  # of buckets that are ready, behind one that is not
        self._used = bytearray(len(self._param_states))  # a flag for each parameter
        self._in_flight: collections.deque[Work] = collections.deque()
        self._peer_is_blocked = False
        self._all_have_come = False  # to the agreement that ends the pass
        self._has_graph = False  # whether this is backward(create_graph=True)
        self._squares = {
            context: torch.zeros(count, dtype=torch.float64, device=context.device)
            for context, count in self._counts.items()
        }
        for grads in self._buckets:
            grads.begin()

    def learned(self) -> Json:
        """For each bucket, what earlier passes have taught all ranks alike, and what they have taught this one."""
        return [
            [[grads.turn, grads.idle_passes, grads.reduce_in_fp32], [grads.expected, grads.learned]]
            for grads in self._buckets
        ]

    def restore(self, learned: Json) -> None:
        """Take back what `learned` gave. Every rank calls this, between passes."""
        for grads, (agreed, own) in zip(self._buckets, learned, strict=True):
            grads.turn, grads.idle_passes, grads.reduce_in_fp32 = agreed
            grads.expected, grads.learned = own
        self._choose_order()

    # While backward runs

    def add(self, p: ParamState, grad: torch.Tensor | None) -> None:
        """Take this rank's gradient, and send the buckets whose turn has come. It may block for earlier ones."""
        grads = self._bucket_of[p.index]
        if grad is not None and _is_usual(p, grad) and not grad.requires_grad and p not in grads.unsent:
            grads.unsent[p] = grad if len(p.shape) == 1 else grad.view(-1)
            self._used[p.index] = True
        elif grad is not None:
            self._has_graph |= grad.requires_grad
            rows = sparse_embedding.as_rows(p, grad) if grad.is_sparse else None
            self._hold(grads, p, _flatten(p, grad) if rows is None else rows)
        elif grads.bucket.bound_in_backward:
            return  # each reentrant checkpoint reports all that it did not use, and another may yet use it

        self._arrivals += 1
        grads.arrived += 1
        grads.last_arrival = self._arrivals
        if grads.arrived == grads.expected and grads.in_order and not grads.due:
            self._on_complete(grads.bucket)
            self._waiting_bytes += grads.bucket.nbytes
            while self._due < len(self._order):
                if not self._order[self._due].ready and self._waiting_bytes <= self._max_waiting_bytes:
                    break
                self._request_next()

    def add_local(self, p: ParamState, grad: torch.Tensor, loss_scale: float) -> None:
        """Under no_sync: add to this rank's own whole gradient, in the master's dtype. One rank alone may."""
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
            if state is GradState.SHARDED:
                storage.unsynced = torch.zeros_like(flat, dtype=p.bucket.dtype)
            storage.unsynced.add_(flat, alpha=1 / loss_scale)

    def _hold(self, grads: _BucketGrads, p: ParamState, flat: Flat, factor: float = 1.0) -> None:
        if p in grads.unsent:
            flat = torch.add(grads.unsent[p][:], flat[:], alpha=factor)
        elif factor != 1:
            flat = flat[:] * factor
        grads.unsent[p] = flat
        grads.saw_fp32 |= flat.dtype != grads.bucket.compute_dtype
        self._used[p.index] = True

    def _hold_local_grads(self, grads: _BucketGrads) -> None:
        """A gradient that is this rank's own, from no_sync or from the user, is averaged with the rest."""
        for p in itertools.compress(grads.param_states, grads.have_grads()):
            grad = grad_of(p.param)
            state = p.grad_state()
            if state is GradState.LOCAL:
                self._hold(grads, p, _flatten(p, grad), self._loss_scale)
                p.param.grad = None
            elif state is GradState.SHARDED_PLUS_LOCAL:
                self._hold(grads, p, grad._sharded_storage.unsynced, self._loss_scale)
                grad._sharded_storage.unsynced = None

    def _request_next(self) -> None:
        with self.context.session.uninterrupted(BACKWARD):
            grads = self._order[self._due]
            self._due += 1
            grads.due = True
            if grads.ready:
                self._waiting_bytes -= grads.bucket.nbytes
            self.context.transport.request_reductions(self._due)
            if not grads.sent:  # a peer was elsewhere. Timing must not decide in which round a later gradient goes
                grads.leaving = self._take_unsent(grads)

    def _take_unsent(self, grads: _BucketGrads) -> dict[ParamState, Flat]:
        """An fp32 gradient in a bucket that travels in 16 bits stays for the second round."""
        self._hold_local_grads(grads)
        taken = grads.unsent
        grads.unsent = {}
        if grads.saw_fp32 and not grads.reduce_in_fp32:
            grads.unsent = {p: flat for p, flat in taken.items() if flat.dtype != grads.bucket.compute_dtype}
            taken = {p: flat for p, flat in taken.items() if p not in grads.unsent}
        return taken

    def send(self, count: int) -> None:
        """Send the order's buckets, ready or not, until so many are sent. The transport says when."""
        while self.sent < min(count, len(self._order)):
            if self.context.transport.packs_whole_buckets:
                self._wait_until_in_flight(0)
            grads = self._order[self.sent]
            self.sent += 1
            self._reduce_scatter(grads)
            self._wait_until_in_flight(self._max_in_flight)

    def _wait_until_in_flight(self, most: int) -> None:
        """Waiting bounds the memory in flight. But a rank that never gets here must not be waited for."""
        while len(self._in_flight) > most and not self._peer_is_blocked:
            if not self._all_have_come and not self._in_flight[0].wait_unless_peer_blocked(BACKWARD, self._serial):
                # On an accelerator the peer goes on once this rank has issued the user's next collective.
                self._peer_is_blocked = not self.context.transport.packs_whole_buckets
                return
            self._in_flight.popleft().wait(BACKWARD)

    def _reduce_scatter(self, grads: _BucketGrads) -> None:
        """Send the bucket's gradients, with zeros for those that are missing."""
        bucket = grads.bucket
        dtype = bucket.dtype if grads.reduce_in_fp32 else bucket.compute_dtype
        sending = self._take_unsent(grads) if grads.leaving is None else grads.leaving
        grads.leaving = None

        had_grad = set(grads.param_states if grads.sent else itertools.compress(grads.param_states, grads.have_grads()))
        for p, shard in zip(grads.param_states, grads.shards, strict=True):
            shard.norm = None
            cleared = shard.holder()
            if cleared is not None and p not in had_grad and cleared.materialized is None:
                cleared.materialize()  # the user still holds a gradient that zero_grad() cleared

        transport = bucket.context.transport
        with _compat.span("reduce", bucket.name), self.context.session.failing_together(BACKWARD):
            self.context.tiers.observe(in_forward=False)
            bucket.grad_buffer.allocate(blank=transport.packs_whole_buckets)
            factor = 1 / (self.context.mesh.size * self._loss_scale)
            squares = self._squares[bucket.context][grads.norms]
            commit = Sum(grads.param_states, grads.offsets, had_grad, grads.sent, factor, squares, self._downloads)
            grads.sent = True
            if bucket.is_compressed:
                grads.packing.seed = self.context.tiers.seed_of_pass("sent")
            flats = list(map(sending.get, grads.param_states))
            sending.clear()
            self._in_flight.append(transport.reduce_scatter(grads.packing, flats, dtype, commit))

    # At the end of backward. `Backward.finish` explains these four.

    def flush(self) -> None:
        """Send the rest of the order, ready or not."""
        while self._due < len(self._order):
            self._request_next()

    def report(self) -> Report:
        """What this rank brings to the agreement."""
        buckets = {}
        for grads in self._buckets:
            self._hold_local_grads(grads)
            if grads.unsent or any(self._used[grads.span]):
                finished_at = grads.last_arrival / max(1, self._arrivals)
                buckets[str(grads.index)] = BucketReport(finished_at, grads.saw_fp32, bool(grads.unsent))
        had_grad = b"".join(bytes(grads.have_grads()) for grads in self._buckets)
        used = as_mask(self._used)
        used_at = {_place_key(number, context.mesh.ranks[0]): used for number, context in enumerate(self._listed)}
        return Report(used, as_mask(had_grad), buckets, used_at)

    def second_round(self, merged: Report) -> None:
        """Send the buckets in which any rank still holds a gradient. It blocks for all but the last."""
        self._peer_is_blocked = False
        self._all_have_come = True
        self.send(len(self._order))  # something is left only if this rank's pass, or its meeting, missed the model
        for grads in self._buckets:
            report = merged.buckets.get(str(grads.index))
            if report is None:
                continue
            grads.reduce_in_fp32 = report.needs_fp32
            if report.has_unsent:
                self._reduce_scatter(grads)
                self._wait_until_in_flight(1)

    def conclude(self, merged: Report, completed: bool) -> list[ParamState]:
        """Block for the sums, set `param.grad` and its norm, and learn. Returns the parameters that any rank used."""
        self._wait_until_in_flight(0)
        norms = {
            context: context.transport.all_reduce_norms(squares, BACKWARD) if completed else []
            for context, squares in self._squares.items()
        }
        self._downloads.finish()
        self.context.tiers.end_pass()
        self.sent = 0
        if not completed:
            return []

        used = list(itertools.compress(self._param_states, as_flags(merged.used)))
        for p in used:
            if grad_of(p.param) is None:
                grad = GradWithoutGraph.apply(p.param, p) if self._has_graph else p.new_grad()
                _compat.raw_grad.__set__(p.param, grad)
        for grads in self._buckets:
            if grads.sent:
                for shard, norm in zip(grads.shards, norms[grads.bucket.context][grads.norms], strict=True):
                    shard.norm = norm
                    shard.factor = 1.0
            if merged.buckets:  # a pass that gave the model nothing says nothing of its order
                grads.learn(merged.buckets.get(str(grads.index)))
        self._choose_order()
        for key in self._truly_used.keys() | merged.used_at.keys():
            earlier = self._truly_used.get(key, 0) & int(merged.had_grad or "0", 16)
            self._truly_used[key] = earlier | int(merged.used_at.get(key, "0"), 16)
        return used

    def idle_experts(self) -> dict[ParamState, bool]:
        """The listed experts' parameters that some place of their group has not used, each with whether ours is one."""
        idle = {}
        for number, (context, param_states) in enumerate(self._listed.items()):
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
    """Whether the gradient is in its bucket's dtype and order of elements already."""
    return (
        type(grad) is torch.Tensor and grad.dtype is p.usual_grad_dtype and not grad.is_sparse and grad.is_contiguous()
    )


def _flatten(p: ParamState, grad: torch.Tensor) -> torch.Tensor:
    """A gradient in its bucket's order of elements: in the compute dtype if it came so, and else in the master's."""
    if _is_usual(p, grad):
        return grad.view(-1)
    grad = whole(grad) if isinstance(grad, ShardedTensor) else grad.detach()
    if grad.dtype != p.bucket.compute_dtype:
        grad = grad.to(p.bucket.dtype)
    return flatten_like(grad.to_dense().resolve_conj(), p.like).contiguous()
