"""Says when the host may run ahead of its device, and stands by in case that goes wrong. See Note [Running ahead]."""

# Note [Running ahead]
# A compute stream that waits for a collective cannot give up. It deadlocks if a peer, before it launches that
# collective, waits for this rank in a call of the user's that comes later here. So by default the host polls each
# collective before the stream may wait for it, and gives up if it must. That keeps the host level with its device.
#
# A pass needs no polls if it repeats a precedent: an earlier pass with the same agreed order, in which no rank gave up
# a wait, and the user's calls of torch.distributed lay between the same collectives of ours on every rank. The ranks
# find out at the pass's meeting whether all expect to repeat the same one. If so, the pass is steady. It cannot
# deadlock, though any rank may still depart from the precedent without notice:
#
# 1. At each point where a rank launches or waits, it first compares its path so far with the precedent's: which
#    collectives it has needed, and how many calls the user has made between them.
# 2. While the paths match, it launches, and only its stream waits. All that lies ahead of those launches on its stream
#    also lay there in the precedent, which ran to its end.
# 3. Once they differ, it polls again, so its stream waits for nothing that is unfinished. It also lets its stream
#    drain before each launch, so no launch of ours lies behind a call that the precedent did not have.
# 4. If the loop is held up, in that drain or in the user's code, the `standby` thread launches the rest of the order.
#    Those launches depend on nothing that the compute stream has yet to do: they are all-gathers into scratch memory,
#    and reductions with zeros. The rank then reads alone, and its gradients go in the second round.
# 5. The loop waits for that thread only at the end of the pass. A launch may block the host until a peer has caught up,
#    as when the allocator must free memory first, and that peer may need the loop's next call to do so.
#
# So every rank launches the whole order, whatever its loop does, and every launch can start. The standby thread acts
# after two seconds if the user has made a call that the precedent lacks. No count shows a wait for a file, so for that
# it acts after half of the process group's time limit.
#
# The argument has one gap. NCCL's sends and receives are not counted either, and they hold up only a stream. If one
# rank issues its half before a collective of ours, and the other rank after it, torch's time limit ends the job.

from __future__ import annotations

import itertools
import threading
import zlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from zeroshard.comm.control.session import Session
from zeroshard.engine.forecast import Entry

_REMEMBERED = 24  # precedents
_TICK = 0.5  # seconds. The standby thread counts ticks, so that a suspended job does not age
_SURELY_HELD_UP = 2.0  # seconds

Calls = tuple[int, ...]  # of torch.distributed by the user, for each backend. It is empty if there were none


class _Point(NamedTuple):
    """A place in a pass where a rank may launch or wait."""

    needed: Entry | None  # None for the end of the pass
    calls: Calls  # since the point before it


class _Precedent(NamedTuple):
    name: list[int]  # the same on every rank that has it: the number of its meeting, and a digest of the user's calls
    order: list[Entry]
    path: list[_Point]


class SteadyPasses:
    """Follows this rank's passes. The agreed order calls it, from the loop's thread and under `lock`.

    Args:
        take_over: Takes the rest of the agreed order from the loop, and returns the call that launches it. The standby
            thread calls the first under `lock`, and the second without.
    """

    def __init__(self, session: Session, take_over: Callable[[], Callable[[], None]]) -> None:
        self.lock = threading.RLock()
        self._session = session
        self._take_over = take_over
        self._precedents: dict[Hashable, _Precedent] = {}  # by what the pass proposed. The latest used is last
        self._meetings = 0  # that have taken place
        self._waits_given_up = 0
        self._has_a_thread = False
        self._totals: Calls = ()  # the user's calls, as of the last point
        self._of_subgroups: Calls = ()  # as of the last pass's first point

        # Of the running pass
        self._path: list[_Point] = []
        self._meetings_before = 0
        self._key: Hashable = None
        self._order: list[Entry] = []
        self._repeated: _Precedent | None = None  # while it is set, other ranks' streams may wait for this rank

    def arrive(self, needed: Entry | None, has_more_to_launch: bool, device: torch.device) -> None:
        """Compare this point with the precedent's. If the pass has departed from it, block until launching is safe."""
        session = self._session
        totals = session.users_calls()
        if self._path:
            point = _Point(needed, _difference(totals, self._totals))
        else:
            # Of the calls before a pass, gloo's are over, and its meeting compares those that all ranks make. But one
            # on a subgroup may still hold up this rank's stream.
            of_subgroups = session.users_calls(of_subgroups=True)
            point = _Point(needed, _difference(of_subgroups, self._of_subgroups))
            self._of_subgroups = of_subgroups
        repeated = self._repeated
        if repeated is not None:
            place = len(self._path)
            if repeated.path[place : place + 1] != [point]:
                session.runs_ahead = False
                self._precedents.clear()
            if not session.runs_ahead and has_more_to_launch:
                drained = torch.accelerator.current_stream(device.index).record_event()
                self.lock.release()
                try:
                    session.poll(lambda: self._repeated is None or drained.query(), "a pass unlike the last ones")
                finally:
                    self.lock.acquire()
        self._totals = totals
        self._path.append(point)

    def propose(self, proposal: Hashable) -> list[int] | None:
        """Return the name of the precedent that a pass with this proposal would repeat, if there is one."""
        self._forget_after_trouble()
        if self._meetings > self._meetings_before:
            return None
        self._key = proposal, *self._path
        precedent = self._precedents.get(self._key)
        return None if precedent is None else precedent.name

    def after_meeting(self, precedent: list[int] | None, order: list[Entry]) -> None:
        """Adopt a meeting's outcome: the precedent that every rank has named, if they have, and the agreed order."""
        self._meetings += 1
        self._order = order
        self._repeated = None
        if precedent is not None and self._precedents[self._key].order == order:
            self._repeated = self._precedents[self._key] = self._precedents.pop(self._key)
            if not self._has_a_thread:
                self._has_a_thread = True
                self._session.worker("standby").submit(self._stand_by)
        elif self._session.runs_ahead:  # a second meeting, which the precedent did not have
            self._precedents.clear()
        self._session.runs_ahead = self._repeated is not None

    def end_pass(self) -> None:
        """Remember the pass as a precedent, if it had one meeting, and waited for each of its collectives."""
        is_a_precedent = self._meetings == self._meetings_before + 1 and self._key is not None
        if self._repeated is None and is_a_precedent:
            # The calls before the first point are in the key. They need not be alike on every rank.
            places = [(point.needed, sum(point.calls)) for point in self._path]
            digest = zlib.crc32(repr(places[1:]).encode()) if any(count for _, count in places[1:]) else 0
            self._precedents.pop(self._key, None)
            self._precedents[self._key] = _Precedent([self._meetings, digest], self._order, self._path)
            if len(self._precedents) > _REMEMBERED:
                del self._precedents[next(iter(self._precedents))]
        self._forget_after_trouble()
        self._session.runs_ahead = False
        self._repeated = self._key = None
        self._path = []
        self._meetings_before = self._meetings

    def _forget_after_trouble(self) -> None:
        """Drop every precedent if this rank has given up a wait, since some rank's stream may still be held up."""
        if self._waits_given_up != self._session.waits_given_up:
            self._waits_given_up = self._session.waits_given_up
            self._precedents.clear()
            self._key = None

    # On the standby thread

    def _stand_by(self) -> None:
        """Launch the rest of a steady pass's order if the loop stays at one point, until the session ends."""
        session = self._session
        place = None
        seconds = 0.0
        while not session.closed.wait(_TICK):
            earlier = place
            place = self._meetings, len(self._path)
            repeated = self._repeated
            seconds = seconds + _TICK if place == earlier and repeated is not None else 0.0
            if repeated is None or not session.usable or not seconds:
                continue
            if seconds >= session.time_limit / 2 or (seconds >= _SURELY_HELD_UP and self._has_new_calls(repeated)):
                with self.lock:
                    if place != (self._meetings, len(self._path)) or self._repeated is not repeated:
                        continue
                    session.runs_ahead = False
                    self._precedents.clear()
                    self._repeated = self._key = None
                    launch = self._take_over()
                launch()
                del launch  # which holds the models

    def _has_new_calls(self, repeated: _Precedent) -> bool:
        """Say whether the user has made calls since the last point that other ranks cannot have expected."""
        made = _difference(self._session.users_calls(), self._totals)
        following = repeated.path[len(self._path) :]
        expected = following[0].calls if following and self._session.runs_ahead else ()
        return any(count > most for count, most in itertools.zip_longest(made, expected, fillvalue=0))


def _difference(totals: Calls, earlier: Calls) -> Calls:
    if totals == earlier:
        return ()
    return tuple(now - before for now, before in itertools.zip_longest(totals, earlier, fillvalue=0))
