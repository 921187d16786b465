"""Launches all-gathers and reductions in one order on every rank, as NCCL demands. See Note [The agreed order]."""

# Note [The agreed order]
# NCCL needs every rank to launch the same collectives in the same order, yet ranks may run different modules, and one
# may run forward alone. So when a pass first needs a collective, the ranks meet. Each proposes what it expects to need,
# going by its earlier passes, and they leave with one order that covers them all. From then on each rank launches that
# order by itself, from the thread that runs the loop, with no further message.
#
#   - It launches all-gathers a little ahead of their use, and a reduction once its gradients are there.
#   - What it skips, it launches all the same: an all-gather into scratch memory, a reduction with zeros.
#   - When its pass ends, or raises, it launches the rest.
#   - If it needs something that is not in the order, it proposes to meet again. A first pass meets for each collective.
#
# So an all-gather goes from `_Pass.not_yet_proposed`, by the meeting, to `_remaining`, and by its launch to
# `_prefetched`, until it is used. A pass's trace lists what it has needed, and earlier traces give the forecast.
#
# If a meeting does not take place, nothing is launched. The rank then reads the bucket alone, or keeps its gradients
# for later, and tries again at the next bucket.
#
# The meeting also settles whether the host must wait for each collective. See Note [Running ahead].

from __future__ import annotations

import collections
import functools
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from zeroshard import _compat
from zeroshard.comm.channels.mailbox import Json
from zeroshard.comm.control.meetings import PassKind, Request
from zeroshard.comm.control.session import Session
from zeroshard.comm.control.votes import if_alike
from zeroshard.comm.transport import Received, Transport
from zeroshard.engine import forecast
from zeroshard.engine.backward_pass import BackwardPass, BackwardState
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.cache import WeightCaches
from zeroshard.engine.forecast import Entry, History
from zeroshard.engine.reducer import BucketGrads, Reducer
from zeroshard.engine.steady import SteadyPasses

_SHARE_FOR_RETRIES = 0.25  # of the time that a rank spends reading alone


@dataclass(eq=False)
class ModelOrder:
    """What one model's scheduler shares with the agreed order, which may span several models."""

    serial: int
    buckets: dict[int, Bucket]  # by serial
    reducer: Reducer
    lookahead: float  # the bytes to all-gather ahead of their use
    lookahead_of_update: float  # those that the update gathers for the next forward pass
    reductions: list[BucketGrads] = field(default_factory=list)  # the order in which gradients leave
    kept: set[Bucket] = field(default_factory=set)  # those that stay unsharded until their weights change
    # By what each pass began with: its first collective, and whether any of `kept` was unsharded.
    histories: dict[tuple[PassKind, Entry, bool], History] = field(default_factory=dict)

    def forget_passes_with_kept(self) -> None:
        self.histories = {key: history for key, history in self.histories.items() if not key[2]}


class _Proposal(NamedTuple):
    """What a rank brings to a meeting. Merged, it is the outcome."""

    now: list[Entry]  # what it needs and has not foreseen
    then: list[Entry]
    models: list[int]  # the serials of those that it has
    first_gathers: list[Entry] | None  # of a forward pass that follows an update; None once two ranks differ
    cache_bytes: int  # that it could keep of what it gathers
    accumulating: list[int]  # the models whose replicas it would leave out. See Note [Partial averages]
    precedent: list[int] | None  # the earlier pass that it expects to repeat; None once two ranks differ


@dataclass
class _Pass:
    """One forward or backward pass on this rank, from its first collective on."""

    kind: PassKind
    history: History
    models: dict[int, ModelOrder]  # keeps them alive
    transport: Transport  # of the model that began it
    nbytes: int  # of that model
    expected: list[Entry]  # this rank's forecast
    already_launched: set[Entry]  # all-gathers from before it began, which the update has launched
    not_yet_proposed: list[Entry] = field(default_factory=list)  # the forecast, until a meeting has heard it
    owes_a_meeting: bool = False  # even if it needs nothing
    trace: list[Entry] = field(default_factory=list)
    # From when the standby thread takes the order over, until the loop has seen that it has launched all of it.
    standby_is_done: threading.Event | None = None
    # The reductions that the standby thread has launched, by model. The loop has yet to sum what they have brought.
    received: dict[int, dict[BucketGrads, Received]] = field(default_factory=dict)
    alone_since: float | None = None
    last_refused: float | None = None  # when its latest meeting failed to take place
    callback: Callable[[], object] | None = None  # a weak reference to autograd's, until that has run


class AgreedOrder:
    """One process group's. Its models' schedulers call it, on the training thread or on autograd's."""

    def __init__(self, session: Session, backward: BackwardPass, caches: WeightCaches) -> None:
        self.models: weakref.WeakValueDictionary[int, ModelOrder] = weakref.WeakValueDictionary()
        self.forward_kind = PassKind.INFERENCE  # that of the latest forward pass
        self.current: _Pass | None = None
        self._session = session
        self._backward = backward
        self._caches = caches
        self._steady = SteadyPasses(session, self._hand_over_the_rest)
        self._remaining: collections.deque[Entry] = collections.deque()  # agreed, and not launched yet
        self._prefetched: collections.deque[Entry] = collections.deque()  # launched, and not used yet
        self._first_gathers: list[Entry] = []  # what the first forward pass after an update begins with
        self._follows_update = True  # whether the next forward pass is such a one

    # What a pass needs

    def all_gather(self, model: ModelOrder, bucket: Bucket) -> bool:
        """See to it that a bucket's all-gather is launched, and prefetch. Return False if this rank must read alone."""
        entry = Entry(model.serial, bucket.serial, True)
        current = self._begin_or_continue(model, entry)
        with self._steady.lock:
            self._arrive(current, entry)
            current.trace.append(entry)
            if entry in current.already_launched:  # by the update. The meeting is for those that follow
                current.already_launched.remove(entry)
                if entry in current.not_yet_proposed:
                    current.not_yet_proposed.remove(entry)
                    self._meet_if_needed(current, None)
            else:
                self._meet_if_needed(current, entry)
                if entry not in self._prefetched and entry not in self._remaining:
                    self._prefetch()
                    return False
                # This rank has skipped whatever comes before it in the order. Other ranks may need that all the same.
                while self._prefetched and self._prefetched[0] != entry:
                    self._bucket(self._prefetched.popleft()).discard_all_gather()
                while not self._prefetched:
                    self._launch_next(keep=self._remaining[0] == entry)
                self._prefetched.popleft()
            self._prefetch()
        return True

    def begin_early(self, model: ModelOrder, bucket: Bucket) -> None:
        """Begin a pass at a bucket that is still unsharded, so that the all-gathers of the next ones can start."""
        entry = Entry(model.serial, bucket.serial, True)
        current = self._begin_or_continue(model, entry)
        with self._steady.lock:
            self._arrive(current, entry)
            self._meet_if_needed(current, None)
            self._prefetch()

    def reduce(self, model: ModelOrder, count: int) -> None:
        """Launch the order until so many of the model's reductions have left, unless some rank is elsewhere."""
        entry = Entry(model.serial, count, False)
        reducer = model.reducer
        if self.current is not None and self.current.kind is not PassKind.BACKWARD:
            self.end()
        if self.current is None and reducer.sent >= count:
            return
        current = self._begin_or_continue(model, entry)
        with self._steady.lock:
            self._arrive(current, entry)
            current.trace.append(entry)
            while reducer.sent < count:
                if not self._meet_if_needed(current, entry):
                    return
                while reducer.sent < count and entry in self._remaining:
                    self._launch_next(keep=self._may_prefetch())
            self._prefetch()

    def _arrive(self, current: _Pass, needed: Entry | None) -> None:
        """Make it safe to launch, and catch up with whatever the standby thread has launched meanwhile."""
        if self._remaining or needed is not None:
            self._steady.arrive(needed, bool(self._remaining), current.transport.pool.device)
        self._catch_up(current)

    def _catch_up(self, current: _Pass) -> None:
        if current.standby_is_done is None or not current.standby_is_done.is_set():
            return
        current.standby_is_done = None
        while current.received:
            serial, received = current.received.popitem()
            model = current.models[serial]
            self._send(model, model.reducer.sent + len(received), received)

    def after_update(self, bucket: Bucket) -> None:
        """Gather a bucket that every rank has just updated, if forward begins with it. The other updates hide that."""
        self._follows_update = True
        if any(entry.number == bucket.serial and entry.model in self.models for entry in self._first_gathers):
            bucket.start_all_gather()

    # The beginning and the end of a pass

    def _begin_or_continue(self, model: ModelOrder, first: Entry) -> _Pass:
        """Return the running pass. If there is none, begin one with this collective, and forecast the rest."""
        self.end_if_raised()
        if self.current is not None:
            return self.current

        if not first.is_gather:
            kind = PassKind.BACKWARD
        elif not _compat.in_backward():
            kind = self.forward_kind
        elif self._backward.state is BackwardState.RUNNING or model.reducer.will_average():
            kind = PassKind.BACKWARD
        else:
            kind = PassKind.LOCAL_BACKWARD
        has_kept = any(bucket.unsharded is not None for bucket in model.kept)
        if (kind, first, has_kept) not in model.histories:
            model.histories[kind, first, has_kept] = History()
        history = model.histories[kind, first, has_kept]

        models = dict(self.models)
        expected = [entry for entry in history.forecast() if entry.model in models]
        launched = {
            Entry(each.serial, bucket.serial, True)
            for each in models.values()
            for bucket in each.buckets.values()
            if bucket.gathers
        }
        nbytes = sum(bucket.nbytes for bucket in model.buckets.values())
        self.current = current = _Pass(
            kind, history, models, model.reducer.context.transport, nbytes, expected, launched
        )
        current.not_yet_proposed = forecast.with_prefetching(
            expected, lambda entry: self._bucket(entry).gathered_bytes, model.lookahead
        )
        # Another rank may have had to let go of the buckets that this one has kept.
        current.owes_a_meeting = has_kept and kind is not PassKind.INFERENCE
        self._session.end_pass = self.end

        if _compat.in_backward():

            def on_end() -> None:
                current.callback = None
                # A pass that averages must first send its last reductions, and ends this one after that.
                if self.current is current and self._backward.state is not BackwardState.RUNNING:
                    self.end()

            current.callback = weakref.ref(on_end)
            _compat.after_backward(on_end)
            self._session.pending[self] = self._backward.finish_if_raised
        return current

    def end_if_raised(self) -> None:
        """End a backward pass that autograd has left without calling back."""
        callback = self.current and self.current.callback
        # Autograd's thread may let go of the callback only after the training thread has gone on.
        if callback and (callback() is None or not _compat.in_backward()):
            self.end()

    def end(self) -> None:
        """Launch the rest of the order, since other ranks count on it, and remember what this pass needed."""
        current = self.current
        if current is None:
            return
        session = self._session
        with session.uninterrupted("the end of a pass"), self._steady.lock:
            current.callback = None
            if session.usable:
                self._arrive(current, None)
            if current.standby_is_done is not None and session.usable:
                session.poll(current.standby_is_done.is_set, "the end of a pass")
                self._catch_up(current)
            while self._remaining and session.usable:
                self._launch_next(keep=False)
            self._remaining.clear()
            while self._prefetched:
                self._bucket(self._prefetched.popleft()).discard_all_gather()
            current.history.add(current.trace)
            self._steady.end_pass()
            if current.alone_since is not None:
                session.meetings.alone[current.kind] = session.agreements, time.monotonic() - current.alone_since
            self.current = session.end_pass = None
            session.pending.pop(self, None)

    # Meeting

    def _meet_if_needed(self, current: _Pass, needed: Entry | None) -> bool:
        """Meet the others, if they have not heard this rank's forecast, or if it needs something unforeseen.

        Return False if that meeting did not take place.
        """
        now = []
        foreseen = (current.not_yet_proposed, self._remaining, self._prefetched)
        if needed is not None and not any(needed in entries for entries in foreseen):
            now = [needed]
        if not now and not current.not_yet_proposed and not current.owes_a_meeting:
            return True
        if current.standby_is_done is not None:  # nothing may be launched between that thread's collectives
            return False
        current.owes_a_meeting = False

        session = self._session
        operation = "backward" if current.kind >= PassKind.LOCAL_BACKWARD else "forward"
        if needed is not None and not needed.is_gather:
            # Every rank runs a backward pass that averages, so all will come. The limit is for a peer that first waits
            # for this rank, in a call of the user's that no count shows. torch would end that call after twice as long.
            request = Request(operation, current.kind, session.time_limit / 2, can_go_on_alone=False)
        elif current.last_refused is not None:
            request = Request(operation, current.kind, _SHARE_FOR_RETRIES * (time.monotonic() - current.last_refused))
        else:
            request = session.meetings.request_for(operation, current.kind, current.nbytes)

        if self._meet(current, now, request):
            current.alone_since = current.last_refused = None
            return True
        current.last_refused = time.monotonic()
        current.alone_since = current.alone_since or current.last_refused
        if needed in current.not_yet_proposed:  # this rank is past it now
            del current.not_yet_proposed[: current.not_yet_proposed.index(needed) + 1]
        return False

    def _meet(self, current: _Pass, now: list[Entry], request: Request) -> bool:
        """Propose an order. If all ranks do, adopt their merged one, and launch what any of them needs at once."""
        first_gathers: list[Entry] = []
        follows_update = current.kind is PassKind.FORWARD and self._follows_update
        if follows_update:
            nbytes = 0
            for entry in current.expected:
                if nbytes >= current.models[entry.model].lookahead_of_update:
                    break
                first_gathers.append(entry)
                nbytes += self._bucket(entry).gathered_bytes
        then = [*self._remaining, *(each for each in current.not_yet_proposed if each not in current.already_launched)]
        accumulating = sorted(serial for serial, model in current.models.items() if model.reducer.is_accumulating)
        precedent = None
        if current.transport.can_run_ahead and not now:
            precedent = self._steady.propose((current.kind, *accumulating, *then))
        own = _Proposal(now, then, sorted(current.models), first_gathers, self._caches.limit, accumulating, precedent)

        outcome = self._session.meetings.try_agree(request, own, _merge)
        if outcome is None:
            return False
        agreed = _parse(outcome)
        self._caches.limit = agreed.cache_bytes
        for serial, model in current.models.items():
            model.reducer.skips_replicas = serial in agreed.accumulating
        self._session.meetings.alone.pop(current.kind, None)
        current.not_yet_proposed = []
        if follows_update:
            self._first_gathers = agreed.first_gathers or []
            self._follows_update = False

        # A model that some rank has dropped cannot be gathered.
        urgent = [entry for entry in agreed.now if entry.model in agreed.models]
        self._remaining = collections.deque([*urgent, *(each for each in agreed.then if each.model in agreed.models)])
        self._steady.after_meeting(agreed.precedent, list(self._remaining))
        for entry in urgent:
            self._launch_next(keep=entry in now)
        return all(entry.model in agreed.models for entry in now)

    # Launching

    def _prefetch(self) -> None:
        """Launch the all-gathers that come next, up to the look-ahead. A reduction waits for its gradients."""
        while self._remaining and self._remaining[0].is_gather and self._may_prefetch():
            self._launch_next(keep=True)

    def _may_prefetch(self) -> bool:
        assert self.current is not None
        ahead = sum(self._bucket(entry).gathered_bytes for entry in self._prefetched)
        return ahead < self.current.models[self._remaining[0].model].lookahead

    def _launch_next(self, keep: bool) -> None:
        """Launch the first collective that remains. For an all-gather, `keep` says whether this rank will use it."""
        assert self.current is not None
        meetings = self._session.meetings
        entry = self._remaining[0]
        model = self.current.models[entry.model]
        with _compat.unobserved():
            if entry.is_gather:
                bucket = model.buckets[entry.number]
                if keep:
                    bucket.start_all_gather()
                    self._prefetched.append(entry)
                else:
                    bucket.context.transport.all_gather_for_others(bucket.to_gather)
                # Only now, so that the entry stays in the order if there was no memory for it.
                self._remaining.popleft()
                meetings.count_launch()
            else:
                # First, since sending may wait for a peer, which must see that this rank is ahead.
                self._remaining.popleft()
                meetings.count_launch()
                self._send(model, entry.number, {})

    def _send(self, model: ModelOrder, count: int, received: dict[BucketGrads, Received]) -> None:
        with _compat.unobserved(), _compat.no_torch_function(), torch.no_grad():
            self._backward.include(model.reducer)  # this rank may have brought it no gradient yet
            model.reducer.send(model.reductions, count, received)

    def _hand_over_the_rest(self) -> Callable[[], None]:
        """Take all that remains out of the order, and return the call that launches it on the standby thread."""
        current = self.current
        assert current is not None
        entries = list(self._remaining)
        self._remaining.clear()
        current.standby_is_done = threading.Event()
        return functools.partial(self._launch_for_others, current, entries, current.standby_is_done)

    def _launch_for_others(self, current: _Pass, entries: list[Entry], is_done: threading.Event) -> None:
        """The loop may wake meanwhile, so this touches none of its state."""
        with current.transport.apart_from_compute():
            for entry in entries:
                self._session.meetings.count_launch()
                model = current.models[entry.model]
                if entry.is_gather:
                    bucket = model.buckets[entry.number]
                    bucket.context.transport.all_gather_for_others(bucket.to_gather)
                else:
                    received = current.received.setdefault(entry.model, {})
                    for grads in model.reductions[model.reducer.sent + len(received) : entry.number]:
                        transport = grads.bucket.context.transport
                        skips_replicas = model.reducer.skips_replicas and grads.may_be_partial
                        received[grads] = transport.reduce_scatter_for_others(
                            grads.packing, grads.dtype, skips_replicas
                        )
        is_done.set()

    def _bucket(self, entry: Entry) -> Bucket:
        assert self.current is not None
        return self.current.models[entry.model].buckets[entry.number]


def _parse(fields: Json) -> _Proposal:
    """Rebuild a proposal that has travelled as JSON."""
    now, then, models, first_gathers, *rest = fields
    if first_gathers is not None:
        first_gathers = list(map(Entry._make, first_gathers))
    return _Proposal(list(map(Entry._make, now)), list(map(Entry._make, then)), models, first_gathers, *rest)


def _merge(our_fields: Json, their_fields: Json) -> _Proposal:
    """Merge two ranks' proposals into one that covers both."""
    ours, theirs = _parse(our_fields), _parse(their_fields)
    now = sorted({*ours.now, *theirs.now})
    return _Proposal(
        [entry for entry in now if entry.is_gather] or now,  # a reduction can wait for its gradients
        forecast.covering(ours.then, theirs.then),
        [serial for serial in ours.models if serial in theirs.models],
        if_alike(ours.first_gathers, theirs.first_gathers),
        min(ours.cache_bytes, theirs.cache_bytes),
        [serial for serial in ours.accumulating if serial in theirs.accumulating],
        if_alike(ours.precedent, theirs.precedent),
    )
