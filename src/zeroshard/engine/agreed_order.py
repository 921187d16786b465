"""One order for the collectives of forward and backward, which ranks agree on once a pass. See Note [The tape]."""

# Note [The tape]
# NCCL needs every rank to launch the same collectives in the same order, yet ranks may run different modules, and one
# may run forward alone. So when a pass first wants a collective, the ranks meet. Each brings what it expects to want,
# going by its earlier passes, and they leave with one sequence that covers them all: the tape. From then on each rank
# launches the tape by itself, from the thread that runs the loop, with no further message.
#
#   - It launches all-gathers a little ahead of their use, and a reduction once its gradients are there.
#   - What it skips, it launches all the same: an all-gather into scratch memory, a reduction with zeros.
#   - When its pass ends, or raises, it launches the rest.
#   - If it wants something that is not on the tape, it offers to meet again. A first pass meets for each collective.
#
# If a meeting does not take place, nothing is launched. The rank then reads the bucket from its owners' serving
# threads, or keeps its gradients for later.

from __future__ import annotations

import collections
import enum
import math
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zeroshard import _compat
from zeroshard.comm.control.meetings import Meetings, Wish
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.control.votes import Json, if_alike
from zeroshard.comm.launcher import Launcher
from zeroshard.comm.transport import Gather, Model
from zeroshard.engine import forecast
from zeroshard.engine.forecast import Entry, History


class Kind(enum.IntEnum):
    """Only passes of one kind meet. The value is the priority."""

    READ = 1  # no pass, but a state dict
    INFERENCE = 2
    FORWARD = 3
    LOCAL_BACKWARD = 4  # one that averages nothing: under no_sync(), of a frozen model, or for autograd.grad
    BACKWARD = 5


# Note [Late or elsewhere]
# A rank stops waiting for a meeting at once if a peer is seen to be elsewhere: in an agreement, a collective or another
# kind of pass. Otherwise it cannot tell a peer that is late from one that waits for a file which this rank will write.
# Reading alone is right for the second, and for the first it would send the whole model through the host of every rank
# that waits. So it waits longer, the more likely it is that all ranks will come:
#
#                          few ranks wait     most of its neighbours wait with it
#   without gradients      SHORT_WAIT         LONG_WAIT
#   with gradients         LONG_WAIT          the process group's time limit
#
# It always waits at least as long as reading would take. Once it reads alone, it tries again at each bucket.
SHORT_WAIT = 1.0  # seconds
LONG_WAIT = 40.0
_LEAST_WAIT = 0.05  # in which a meeting can take place, if all ranks are there
_READING_SPEED = 1e9  # bytes a second, through the host
_SHARE_FOR_RETRIES = 0.25  # of the time that a rank spends reading alone


class _Proposal(NamedTuple):
    """What a rank brings to a meeting."""

    now: list[Entry]  # what it wants and has not foreseen
    then: list[Entry]
    models: list[int]  # the serials of those that it has
    head: list[Entry] | None  # the first all-gathers of this forward pass; None once two ranks differ
    room: int  # the bytes that it could keep of what it gathers

    @classmethod
    def from_json(cls, now: Json, then: Json, models: Json, head: Json, room: Json) -> _Proposal:
        return cls(_entries(now), _entries(then), models, head and _entries(head), room)

    def merge(self, other: _Proposal) -> _Proposal:
        now = sorted({*self.now, *other.now})
        return _Proposal(
            [entry for entry in now if entry.is_gather] or now,  # a reduction can wait for its gradients
            forecast.covering(self.then, other.then),
            [serial for serial in self.models if serial in other.models],
            if_alike(self.head, other.head),
            min(self.room, other.room),
        )


@dataclass
class _Pass:
    kind: Kind
    history: History
    models: dict[int, Model]  # keeps them alive
    nbytes: int  # of the model that began it
    expected: list[Entry]  # this rank's forecast
    unoffered: list[Entry] = field(default_factory=list)  # that as a tape, until a meeting has heard it
    trace: list[Entry] = field(default_factory=list)
    alone_since: float | None = None
    last_refused: float | None = None  # when its latest meeting failed to take place
    has_raised: Callable[[], bool] = bool


class Tape:
    """All the models of a session share it. The training thread calls it, or autograd's thread in backward."""

    def __init__(self, session: TreeSession) -> None:
        self.models: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()
        self.room = 0  # for weights to keep, in a pass without gradients: this rank's, and after a meeting the least
        self._session = session
        self._meetings = session.shared(Meetings)
        self._launcher = session.shared(Launcher)
        self._histories: weakref.WeakKeyDictionary[Model, dict[tuple[Kind, int], History]] = weakref.WeakKeyDictionary()

        self._pass: _Pass | None = None
        self._training = False  # whether the latest forward pass was called with gradients enabled
        self._remaining: collections.deque[Entry] = collections.deque()
        self._ahead: list[tuple[Entry, Gather]] = []  # launched, and not yet used
        self._head: list[Entry] = []  # what the first forward pass after an update begins with
        self._head_is_due = True
        self._early: dict[Entry, Gather] = {}  # those, launched by the update
        self._alone: dict[Kind, tuple[int, float]] = {}  # the last lone pass: after which agreement, and how long

        session.passes = self
        session.call_before_agreeing(self._end_if_raised)

    # What a pass wants

    def begin_forward(self, training: bool) -> None:
        if self._pass is not None and self._pass.kind >= Kind.LOCAL_BACKWARD:
            self.end()  # it has raised
        self._training = training

    def gather(self, model: Model, serial: int) -> Gather | None:
        """The launched all-gather of a bucket, or None if this rank must read the bucket alone."""
        entry = Entry(model.serial, serial)
        current = self._open(model, entry)
        current.trace.append(entry)
        gather = self._early.pop(entry, None)
        try:
            if gather is None:
                self._meet_if_needed(current, entry)
                gather = self._take(entry)
            elif entry in current.unoffered:
                current.unoffered.remove(entry)
                self._meet_if_needed(current, None)
            self._prefetch()
        except BaseException:
            if gather is not None:  # its buffer is still being written
                self._launcher.abandon(gather.work)
            raise
        return gather

    def note_use(self, model: Model, serial: int) -> None:
        """A bucket that is unsharded already is being used. If that begins a pass, its all-gathers can start."""
        if self._pass is None:
            self._meet_if_needed(self._open(model, Entry(model.serial, serial)), None)
            self._prefetch()

    def reduce(self, model: Model, count: int) -> None:
        """This rank is ready for so many of the model's reductions. They are sent, unless some rank is elsewhere."""
        entry = Entry(model.serial, -count)
        if self._pass is not None and self._pass.kind is not Kind.BACKWARD:
            self.end()
        if self._pass is None and model.reductions_sent >= count:
            return
        current = self._open(model, entry)
        current.trace.append(entry)
        while model.reductions_sent < count:
            if not self._meet_if_needed(current, entry):
                return
            while model.reductions_sent < count and entry in self._remaining:
                self._launch_next(keep=self._has_room())
        self._prefetch()

    def _open(self, model: Model, first: Entry) -> _Pass:
        self._end_if_raised()
        if self._pass is not None:
            return self._pass
        if not first.is_gather:
            kind = Kind.BACKWARD
        elif _compat.in_backward():
            kind = Kind.BACKWARD if model.will_average() else Kind.LOCAL_BACKWARD
        else:
            kind = Kind.FORWARD if self._training else Kind.INFERENCE
        history = self._histories.setdefault(model, {}).setdefault((kind, first.number), History())
        models = dict(self.models)
        expected = [entry for entry in history.forecast() if entry.model in models]
        self._pass = current = _Pass(kind, history, models, model.nbytes, expected)
        current.unoffered = forecast.with_prefetching(expected, self._nbytes, model.lookahead)
        if _compat.in_backward():
            self._end_with_backward(current, model)
        return current

    def _end_with_backward(self, current: _Pass, model: Model) -> None:
        def finished() -> None:
            current.has_raised = bool
            if self._pass is current and not model.is_averaging():  # otherwise `Backward.finish` ends it
                self.end()

        # Autograd holds the only strong reference, so the callback dies with a backward pass that raises. Its thread
        # may let go of it only after the training thread has gone on.
        reference = weakref.ref(finished)
        current.has_raised = lambda: reference() is None or not _compat.in_backward()
        _compat.after_backward(finished)

    # Meeting

    def _meet_if_needed(self, current: _Pass, wanted: Entry | None) -> bool:
        """Offer this rank's forecast, and what it wants if that is not foreseen. False if no meeting took place."""
        known = (current.unoffered, self._remaining, [entry for entry, _ in self._ahead])
        now = [] if wanted is None or any(wanted in entries for entries in known) else [wanted]
        if not now and not current.unoffered:
            return True
        must_come = wanted is not None and not wanted.is_gather  # every rank runs a backward pass that averages
        operation = "backward" if current.kind >= Kind.LOCAL_BACKWARD else "forward"
        if must_come:
            wish = Wish(operation, current.kind, math.inf)
        elif current.last_refused is not None:
            wish = Wish(operation, current.kind, _SHARE_FOR_RETRIES * (time.monotonic() - current.last_refused))
        else:
            wish = self._first_wish(operation, current.kind, current.nbytes)
        if self._meet(current, now, wish):
            current.alone_since = current.last_refused = None
            return True
        current.last_refused = time.monotonic()
        current.alone_since = current.alone_since or current.last_refused
        if wanted in current.unoffered:
            del current.unoffered[: current.unoffered.index(wanted) + 1]
        return False

    @property
    def longest_wait(self) -> float:
        return max(LONG_WAIT, self._session.time_limit)

    def _first_wish(self, operation: str, kind: Kind, nbytes: int) -> Wish:
        """Say how long to wait before reading `nbytes` alone. See Note [Late or elsewhere]."""
        agreements, seconds = self._alone.get(kind, (None, 0.0))
        if agreements == self._session.agreements:  # it has just had to do so, which took so long
            return Wish(operation, kind, seconds)
        with_few, with_most = (SHORT_WAIT, LONG_WAIT) if kind <= Kind.INFERENCE else (LONG_WAIT, self.longest_wait)
        return Wish(operation, kind, max(with_few, nbytes / _READING_SPEED), with_most)

    def meet_to_read(self, what: Json, nbytes: int, total_bytes: int) -> bool:
        """Say whether every rank is between passes, and about to read the same. One rank alone may ask."""
        if self._pass is not None or _compat.in_backward():
            return False
        wish = self._first_wish("a state dict", Kind.READ, total_bytes)
        # In a list, since a meeting that gives None has not taken place.
        outcome = self._meetings.meet(wish, [what], lambda ours, theirs: [if_alike(ours[0], theirs[0])])
        if outcome is None:
            self._alone[Kind.READ] = (self._session.agreements, max(_LEAST_WAIT, nbytes / _READING_SPEED))
            return False
        self._alone.pop(Kind.READ, None)
        return outcome[0] is not None

    def _meet(self, current: _Pass, now: list[Entry], wish: Wish) -> bool:
        then = [*self._remaining, *(entry for entry in current.unoffered if entry not in self._early)]
        own = _Proposal(now, then, sorted(current.models), self._own_head(current), self.room)
        outcome = self._meetings.meet(wish, own, _merge)
        if outcome is None:
            return False
        agreed = _Proposal.from_json(*outcome)
        self.room = agreed.room
        first = [entry for entry in agreed.now if entry.model in agreed.models]
        self._remaining = collections.deque([*first, *(entry for entry in agreed.then if entry.model in agreed.models)])
        current.unoffered = []
        self._alone.pop(current.kind, None)
        if current.kind is Kind.FORWARD and self._head_is_due:
            self._head = agreed.head or []
            self._head_is_due = False
        for entry in first:
            self._launch_next(keep=entry in now)
        return all(entry.model in agreed.models for entry in now)

    def _own_head(self, current: _Pass) -> list[Entry]:
        """The all-gathers that an update may launch for this pass: as many as are ever ahead of their use."""
        head: list[Entry] = []
        if current.kind is Kind.FORWARD and self._head_is_due:
            for entry in current.expected:
                if sum(map(self._nbytes, head)) >= self._model(entry).lookahead:
                    break
                head.append(entry)
        return head

    # Launching

    def _take(self, wanted: Entry) -> Gather | None:
        """Launch the tape up to an all-gather, and let go of those that this rank has passed by."""
        if wanted not in self._remaining and all(entry != wanted for entry, _ in self._ahead):
            return None
        while self._ahead:
            entry, gather = self._ahead.pop(0)
            if entry == wanted:
                return gather
            self._launcher.abandon(gather.work)
        while not self._ahead:
            self._launch_next(keep=self._remaining[0] == wanted)
        return self._ahead.pop()[1]

    def _prefetch(self) -> None:
        while self._remaining and self._remaining[0].is_gather and self._has_room():
            self._launch_next(keep=True)

    def _has_room(self) -> bool:
        held = sum(gather.unsharded.nbytes for _, gather in self._ahead)
        return held < self._model(self._remaining[0]).lookahead

    def _launch_next(self, keep: bool) -> None:
        entry = self._remaining[0]
        model = self._model(entry)
        with _compat.unobserved():
            if not entry.is_gather:
                self._advance()  # first, since sending may wait for a peer, which must see that this rank is ahead
                model.send_reductions(-entry.number)
                return
            master, ranks = model.masters[entry.number], model.shard_ranks[entry.number]
            if keep:
                self._ahead.append((entry, self._launcher.all_gather(master, ranks)))
            else:
                self._launcher.all_gather_for_others(master, ranks)
        self._advance()  # last, so that the entry stays on the tape if there was no memory for it

    def _advance(self) -> None:
        self._remaining.popleft()
        self._session.watchdog.launched += 1

    def _model(self, entry: Entry) -> Model:
        assert self._pass is not None
        return self._pass.models[entry.model]

    def _nbytes(self, entry: Entry) -> int:
        master = self._model(entry).masters[entry.number]
        return master.split.numel * master.compute_dtype.itemsize

    # Between passes

    def end(self) -> None:
        """Launch the rest of the tape, and remember what this pass wanted."""
        current = self._pass
        if current is None:
            return
        current.has_raised = bool
        while self._remaining and self._session.usable:
            self._launch_next(keep=False)
        self._remaining.clear()
        while self._ahead:
            self._launcher.abandon(self._ahead.pop()[1].work)
        current.history.add(current.trace)
        if current.alone_since is not None:
            self._alone[current.kind] = (self._session.agreements, time.monotonic() - current.alone_since)
        self._pass = None

    def _end_if_raised(self) -> None:
        if self._pass is not None and self._pass.has_raised():
            self.end()

    def before_mutation(self) -> None:
        self._launcher.join_abandoned()

    def let_go_of_transfers(self) -> None:
        self._launcher.let_go_of_transfers()

    def forget(self, model: int, serial: int) -> None:
        """The bucket's masters have changed."""
        early = self._early.pop(Entry(model, serial), None)
        if early is not None:
            self._launcher.abandon(early.work)

    def after_update(self, model: Model, serial: int) -> None:
        """Every rank has updated a bucket. If forward begins with it, gather it while the others are updated."""
        entry = Entry(model.serial, serial)
        self._head_is_due = True
        if entry in self._head:
            self._early[entry] = self._launcher.all_gather(model.masters[serial], model.shard_ranks[serial])

    def remove(self, model: int) -> None:
        """The model is released, or has been collected. Any thread may call this."""
        self.models.pop(model, None)
        for entry in [entry for entry in list(self._early) if entry.model == model]:
            self._launcher.abandon(self._early.pop(entry).work)

    def learned(self, models: Sequence[Model]) -> Json:
        """What this rank has wanted in these models' backward passes. That can decide when a reduction leaves."""
        codes = {entry: code for code, entry in _coded_entries(models).items()}
        found = []
        for index, model in enumerate(models):
            for (kind, first), history in self._histories.get(model, {}).items():
                if kind is Kind.BACKWARD:
                    traces = [[codes[entry] for entry in trace if entry in codes] for trace in history._traces]
                    found.append([index, codes[Entry(model.serial, first)][1], history._passes, traces])
        return found

    def restore(self, models: Sequence[Model], learned: Json) -> None:
        """Take back what `learned` gave, between passes."""
        entries = _coded_entries(models)
        for model in models:
            histories = self._histories.get(model, {})
            self._histories[model] = {key: each for key, each in histories.items() if key[0] is not Kind.BACKWARD}
        for index, first, passes, traces in learned:
            if (index, first) in entries:
                history = self._histories[models[index]][Kind.BACKWARD, entries[index, first].number] = History()
                history._passes = passes
                history._traces.extend([entries[key] for key in map(tuple, each) if key in entries] for each in traces)

    def early_bytes(self, model: int) -> int:
        return sum(gather.unsharded.nbytes for entry, gather in self._early.items() if entry.model == model)


def _coded_entries(models: Sequence[Model]) -> dict[tuple[int, ...], Entry]:
    """All that a tape can have of these models, by pairs of numbers that are the same in another job."""
    entries: dict[tuple[int, ...], Entry] = {}
    for index, model in enumerate(models):
        reductions = range(-len(model.masters), 0)
        for code, number in enumerate([*model.masters, *reductions]):
            entries[index, code] = Entry(model.serial, number)
    return entries


def _entries(pairs: Sequence[Sequence[int]]) -> list[Entry]:
    return [Entry(*pair) for pair in pairs]


def _merge(ours: Json, theirs: Json) -> _Proposal:
    return _Proposal.from_json(*ours).merge(_Proposal.from_json(*theirs))
