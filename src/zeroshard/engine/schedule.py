"""The scheduler: decides when each of a model's buckets is all-gathered, resharded and reduced, on every device.

Forward and backward tell it what they use and what they have finished. It calls the buckets and the reducer, which call
the transport. Where the transport needs one order on every rank, those calls go by way of agreed_order.py.
"""

# Note [Order of uses]
# At stage 3 the scheduler expects a step to use the buckets in the order of the last one. Each use starts the
# all-gathers of the next buckets, up to the look-ahead, and reshards those that are not expected again soon. So the
# last buckets of forward stay unsharded into backward. A wrong guess costs a wait and never a wrong result, so ranks
# need not agree on any of this.
#
# Note [Order of reductions]
# Ranks reduce-scatter the buckets in an order that they agreed on at the end of the previous pass. A bucket is due once
# the gradients that it expects are there, or once later buckets pile up behind it. It then goes with zeros for what is
# missing. When backward ends, the rest of that order is due, and the ranks agree. They then reduce, in a second round,
# whatever any rank still holds, and make the next order. So any rank may use any parameters in any order, and a loop
# that repeats itself has no second round.

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Iterable, Sequence

import torch

from zeroshard import _compat
from zeroshard.comm.control.meetings import LONG_WAIT, PassKind
from zeroshard.comm.transport import Gather
from zeroshard.engine.agreed_order import AgreedOrder, ModelOrder
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.cache import WeightCache, WeightCaches
from zeroshard.engine.reducer import BACKWARD, BucketGrads, Reducer
from zeroshard.engine.reports import Report
from zeroshard.engine.views import BucketViews
from zeroshard.tensor.context import ShardContext

_HORIZON = 16  # expected uses of buckets that are looked at
_MOST_USES = 64  # times the number of buckets
_IDLE_PASSES = 4  # a bucket that no rank has used for so long leaves the order of reductions


class Scheduler:
    """One model's. The thread that calls the model calls it, or autograd's thread in backward."""

    def __init__(
        self,
        context: ShardContext,
        views: dict[Bucket, BucketViews],
        reducer: Reducer,
        first_guess: Sequence[Bucket],
        overlap: bool,
        agreed_order: AgreedOrder,
        caches: WeightCaches,
    ) -> None:
        """Start from a guess at the order of forward. Without `overlap`, nothing is gathered ahead of its use."""
        self.views = views
        self.reducer = reducer
        self.reshards = not all(bucket.resident for bucket in views)  # at stage 3
        self.cache = WeightCache(context, caches, lambda: self._reshard_all_but(()))
        self._context = context
        self._session = context.session
        self._agreed_order = agreed_order
        self._caches = caches

        # Buckets differ in size, so one with three quarters of the mean counts as a whole one.
        self._usual_bytes = 0.75 * sum(bucket.nbytes for bucket in views) / max(1, len(views))
        by_serial = {bucket.serial: bucket for bucket in views}
        self.order = ModelOrder(reducer.serial, by_serial, reducer, 0.0, self._usual_bytes if overlap else 0.0)
        self.fit_lookahead()

        self._needs_one_order = context.transport.needs_one_order
        self._gathered_together: set[Bucket] = set()  # those whose all-gathers are in the agreed order
        if self._needs_one_order:
            agreed_order.models[reducer.serial] = self.order
            self._gathered_together = {each for each in views if not each.resident and each.context.mesh.shard_size > 1}
            gathers = [bucket.gathers for bucket in self._gathered_together]
            weakref.finalize(self, _abandon, gathers).atexit = False

        # See Note [Order of uses]. With gradients, a record of uses covers forward and backward.
        self.expected = {
            PassKind.INFERENCE: list(first_guess),
            PassKind.FORWARD: [*first_guess, *reversed(first_guess[:-1])],
        }
        self._knows_inference = False  # whether a pass without gradients has shown its order
        self._kind = PassKind.FORWARD
        self._uses: list[Bucket] = []  # so far
        self._cursor = 0  # in the expected order
        self._latest: Bucket | None = None
        self._held: dict[Bucket, int | None] = {}  # to reshard. Each has its buffer's storage, once it has been used
        self._by_storage: dict[int, Bucket] = {}
        self._tied: list[Bucket] = []
        self._last: Bucket | None = None
        if first_guess and not context.on_host:
            self._last = first_guess[-1]
            # A tied embedding is needed again where activations peak, so keeping it until then raises no peak.
            if first_guess[0] in first_guess[1:]:
                self._tied = [first_guess[0]]

        # See Note [Order of reductions]. At first the last bucket goes first.
        self.turns = [-float(grads.index) for grads in reducer.buckets]
        self.idle_passes = [_IDLE_PASSES - 1 if grads.expected else _IDLE_PASSES for grads in reducer.buckets]
        self._not_due: collections.deque[BucketGrads] = collections.deque()
        self._waiting_bytes = 0  # of buckets that have their gradients, behind one that has not
        # Twice the second largest bucket, since the largest may be a huge embedding.
        sizes = sorted((grads.bucket.nbytes for grads in reducer.buckets), reverse=True)
        self._max_waiting_bytes = 2 * sizes[1] if len(sizes) > 1 else 0
        self.choose_reductions()

    def fit_lookahead(self) -> None:
        """Look one bucket ahead, or two if each must first come from the host."""
        depth = 2 if any(bucket.gathers_from_host for bucket in self.views) else 1
        self.order.lookahead = depth * self.order.lookahead_of_update

    def keep(self, buckets: Iterable[Bucket]) -> None:
        """From now on, leave these buckets unsharded once a pass has gathered them, and no others."""
        kept = set(buckets)
        if kept != self.order.kept:
            self.reshard_kept()
            self.order.kept = kept
            self.order.forget_passes_with_kept()

    def reshard_kept(self) -> None:
        """Let go of them for now, as before their weights change."""
        with self._session.gate.lock:
            for bucket in self.order.kept - self._held.keys():
                bucket.reshard()

    def reshard_all(self) -> None:
        """Let go of every bucket that is unsharded or prefetched, at stage 3. Every rank calls this, between passes."""
        self.cache.release()
        self._reshard_all_but(())
        for bucket in self.views:
            while bucket.gathers and not bucket.resident:
                bucket.discard_all_gather()
            bucket.reshard()

    # The beginning and the end of a pass

    def begin_forward(self, kind: PassKind, is_only_pass: bool) -> None:
        """Begin a call of the model, or of a part of it. `is_only_pass` says that no other thread is within one."""
        if self._session.on_the_loops_thread():
            agreed_order = self._agreed_order
            if agreed_order.current is not None and agreed_order.current.kind >= PassKind.LOCAL_BACKWARD:
                agreed_order.end()  # it has raised
            agreed_order.forward_kind = kind
            if kind is PassKind.FORWARD:
                if self._caches.in_use:
                    self._caches.release()
            elif self.reshards:
                self.cache.begin_pass()
        # Calls with gradients go on with one trace, since several may share a backward pass.
        if is_only_pass and (kind is not self._kind or len(self._uses) > _MOST_USES * len(self.views)):
            self._kind = kind
            self._uses = []
            self._cursor = 0

    def end_forward(self, is_final: bool) -> None:
        """End such a call. With `is_final`, it was of the whole model, and no backward pass will follow."""
        if self._session.on_the_loops_thread():
            self._agreed_order.end()
        if is_final:
            if self.cache.buckets:  # their uses are missing from the record
                self._uses = []
            self._knows_inference |= bool(self._uses)
            self.learn_uses(PassKind.INFERENCE)
        elif not self._knows_inference and self._kind is PassKind.FORWARD and self._uses:
            self.expected[PassKind.INFERENCE] = self._uses.copy()  # a better guess than the order of the modules

    def learn_uses(self, kind: PassKind) -> None:
        """Expect this order of uses next time, and reshard everything."""
        if kind is self._kind and self._uses:
            self.expected[kind] = self._uses
        self._uses = []
        self._cursor = 0
        self._latest = None
        self._reshard_all_but(())

    # Weights

    def unshard(self, bucket: Bucket) -> torch.Tensor:
        """Return the unsharded buffer of a bucket that forward or backward uses now. It may block to gather that."""
        if bucket is not self._latest:
            self._latest = bucket
            self._context.tiers.observe(in_forward=not _compat.in_backward())
        if bucket.resident or (bucket in self.cache.buckets and bucket.unsharded is not None):  # an edit reshards it
            return bucket.unshard()

        with self._session.gate.lock:
            if not self._uses or self._uses[-1] is not bucket:
                self._uses.append(bucket)
                self._look_ahead(bucket)
            if bucket.unsharded is None:
                self._all_gather(bucket)
            elif self._agreed_order.current is None and bucket in self._gathered_together:
                self._begin_pass_early(bucket)
            unsharded = bucket.unshard()

            is_first_use = self._held.get(bucket) is None
            if self._kind is PassKind.INFERENCE and is_first_use and self._session.on_the_loops_thread():
                self.cache.keep_if_repeated(bucket)
            self._held[bucket] = storage = _compat.storage_id(unsharded)
            self._by_storage[storage] = bucket
        return unsharded

    def _look_ahead(self, bucket: Bucket) -> None:
        """Find what followed this use of the bucket last time. Reshard all else, and then prefetch that.

        On several accelerators this only reshards. `AgreedOrder._prefetch` launches their all-gathers.
        """
        expected = self.expected[self._kind]
        for start in (self._cursor, 0):  # if the order has changed, go by the bucket's first use
            with contextlib.suppress(ValueError):
                self._cursor = expected.index(bucket, start) + 1
                break
        upcoming = expected[self._cursor : self._cursor + _HORIZON]

        wanted = [bucket]
        bytes_ahead = 0
        for later in upcoming:
            if later not in wanted and bytes_ahead < self.order.lookahead:
                wanted.append(later)
                if not later.pins:
                    bytes_ahead += later.nbytes
        in_forward = not _compat.in_backward()
        if in_forward and bucket is self._last:
            # Activations peak here. Beside a small head there is memory for the last block, and not for two blocks.
            wanted = [each for each in wanted if each is bucket or each.nbytes > bucket.nbytes]

        # A small bucket that many units share, such as that of the norms, stays between its uses.
        staying = {*wanted, *(later for later in upcoming if later.nbytes <= self._usual_bytes / 4)}
        # So does one whose all-gather is under way, which would otherwise be wasted.
        staying.update(later for later in upcoming if later.gathers and later.unsharded is None)
        if in_forward:
            staying.update(self._tied)
        self._reshard_all_but(staying)  # first, so that the all-gathers can have their memory

        for each in wanted:
            if each not in self._gathered_together and not each.context.transport.gathers_at_once:
                self._start_all_gather(each)
        if self._context.tiers.disk is not None:
            for later in upcoming[: len(wanted) + 1]:
                if later.unsharded is None and not later.gathers:
                    later.master.read_ahead()

    def _all_gather(self, bucket: Bucket) -> None:
        """Get the values of a sharded bucket, so that `bucket.unshard()` never waits for a rank that may not come."""
        if bucket not in self._gathered_together:
            self._start_all_gather(bucket)
            return
        session = self._session
        with session.uninterrupted("an all-gather"):
            # Only the loop's thread launches, or the order would differ by rank.
            if session.on_the_loops_thread() and self._agreed_order.all_gather(self.order, bucket):
                work = bucket.gathers[0].work
                assert work is not None
                with _compat.span("wait", bucket.name):
                    if work.is_sure_to_end("an all-gather", max(LONG_WAIT, session.time_limit)):
                        return
                bucket.discard_all_gather()
            bucket.read_alone()

    def _start_all_gather(self, bucket: Bucket) -> None:
        """Start an all-gather that needs no other rank's loop, unless the bucket has its values or one is under way."""
        self._held.setdefault(bucket, None)
        if bucket.unsharded is None and not bucket.gathers:
            with self._session.uninterrupted("an all-gather"):
                bucket.start_all_gather()
                if (work := bucket.gathers[0].work) is not None:
                    work.tracked()

    def _begin_pass_early(self, bucket: Bucket) -> None:
        """Meet the other ranks at a bucket that forward has left unsharded, so that backward prefetches at once."""
        for later in self.expected[self._kind][self._cursor : self._cursor + 1]:
            if later is not bucket and later.unsharded is not None and bucket not in self.order.kept:
                return  # the next one is here too, and a third would raise the peak
        if self._session.on_the_loops_thread():
            with self._session.uninterrupted("an all-gather"):
                self._agreed_order.begin_early(self.order, bucket)

    def _reshard_all_but(self, staying: Iterable[Bucket]) -> None:
        with self._session.gate.lock:
            needed = {*staying, *self.cache.buckets}
            for bucket in [bucket for bucket in self._held if bucket not in needed and not bucket.pins]:
                with self._session.uninterrupted("forward"):
                    storage = self._held.pop(bucket)
                    if storage is not None and self._by_storage.get(storage) is bucket:
                        del self._by_storage[storage]
                    self.views[bucket].unbind(for_good=True)
                    if bucket.gathers and bucket not in self._gathered_together:
                        bucket.discard_all_gather()
                    if bucket not in self.order.kept:  # its views go all the same, so gradients add up in one order
                        bucket.reshard()

    def bucket_of(self, tensor: torch.Tensor) -> Bucket | None:
        """Return the bucket whose unsharded buffer `tensor` is a view of, if there is one."""
        storage = _compat.storage_id(tensor)
        bucket = self._by_storage.get(storage)
        if bucket is None or bucket.unsharded is None or _compat.storage_id(bucket.unsharded) != storage:
            return None
        return bucket

    # Gradients

    def on_complete(self, grads: BucketGrads) -> None:
        """Send the buckets whose turn has come, now that this one has all the gradients that it expects."""
        if grads not in self._not_due:
            return
        bucket = grads.bucket
        if bucket in self._held and bucket not in self.expected[self._kind][self._cursor : self._cursor + _HORIZON]:
            self._reshard_all_but(self._held.keys() - {bucket})  # the reduction needs memory
        self._waiting_bytes += bucket.nbytes
        while self._not_due:
            first = self._not_due[0]
            if first.arrived < first.expected and self._waiting_bytes <= self._max_waiting_bytes:
                break
            self._reduce_next()

    def flush_reductions(self) -> None:
        """Send the rest of the order, ready or not, since backward has ended."""
        try:
            while self._not_due:
                self._reduce_next()
        finally:
            self._not_due = collections.deque(self.order.reductions)
            self._waiting_bytes = 0

    def _reduce_next(self) -> None:
        with self._session.uninterrupted(BACKWARD):
            grads = self._not_due.popleft()
            if grads.arrived >= grads.expected:
                self._waiting_bytes -= grads.bucket.nbytes
            count = len(self.order.reductions) - len(self._not_due)
            if self._needs_one_order:
                self._agreed_order.reduce(self.order, count)
            else:
                self.reducer.send(self.order.reductions, count, {})
            if not grads.is_sent:  # a peer was elsewhere. Timing must not decide in which round a later gradient goes
                self.reducer.set_aside(grads)

    def learn_reductions(self, merged: Report) -> None:
        """Order the next pass's reductions by when the slowest rank finished each bucket in this one."""
        if not merged.buckets:  # a pass that gave the model nothing says nothing of its order
            return
        for grads in self.reducer.buckets:
            report = merged.buckets.get(str(grads.index))
            if report is None:
                self.idle_passes[grads.index] += 1
            else:
                self.turns[grads.index] = report.finished_at
                self.idle_passes[grads.index] = 0
        self.choose_reductions()

    def choose_reductions(self) -> None:
        """Make the order of reductions from `turns` and `idle_passes`. Every rank calls this, between passes."""
        in_use = [grads for grads in self.reducer.buckets if self.idle_passes[grads.index] < _IDLE_PASSES]
        self.order.reductions = sorted(in_use, key=lambda grads: self.turns[grads.index])
        self._not_due = collections.deque(self.order.reductions)


def _abandon(gathers_by_bucket: list[collections.deque[Gather]]) -> None:
    """Keep the buffers of a dropped model's all-gathers until those are over. Any thread may call this."""
    for gathers in gathers_by_bucket:
        while gathers:
            _, work = gathers.popleft()
            if work is not None:
                work.abandon()
