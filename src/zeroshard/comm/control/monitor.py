"""Watches the other ranks while the loop's thread cannot: in a collective of the user's, or in `loss.item()`."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from concurrent import futures

import torch
import torch.distributed as dist

from zeroshard import hardware
from zeroshard.comm.control import worker
from zeroshard.comm.control.stalls import StallFinder
from zeroshard.comm.control.tree import TreeSession

_OPERATION = "a collective on its device"
_TICK = 0.5  # seconds. Times here are counts of ticks, so that a suspended job does not age
_QUIET = 2.0  # seconds without a new collective, after which the last ones are looked at
_STUCK = 1.0  # seconds for which the compute stream stands still after a failure
_TRAPPED = 8.0  # seconds after a failure, in a call that nothing can interrupt, such as NCCL's first on a new group
_LONGEST_ABORT = 30.0  # seconds


def watch_blocked_calls(session: TreeSession, check_reads: Callable[[float], None]) -> None:
    """Start a thread that finds a dead or stopped rank, for which all others may wait in the user's own collective.

    It never touches the device, so it also calls `check_reads` with the seconds that have passed.
    """

    def run() -> None:
        serial = None
        failed_for = 0.0
        while not session.closed.wait(2 * _TICK):
            hardware.follow_device()
            check_reads(2 * _TICK)
            earlier, serial = serial, session.watchdog.look_after_users_call(serial)
            is_trapped = serial is not None and serial == earlier and session.watchdog.failure
            failed_for = failed_for + 2 * _TICK if is_trapped else 0.0
            if failed_for >= _TRAPPED:
                print(f"ZeroshardError: {session.watchdog.failure}", file=sys.stderr, flush=True)
                os._exit(1)

    session.worker("calls").submit(run)


class Monitor:
    """A kernel that waits for a dead rank or a dead link never ends. A thread finds the fault, and aborts it.

    It launches nothing. While collectives keep being launched and keep ending, it does not even look at the device.
    """

    def __init__(self, session: TreeSession) -> None:
        self._session = session
        self._watchdog = session.watchdog
        self._stalls = StallFinder(session)
        self._aborts: dict[Callable[[], None], futures.Future[None]] = {}
        session.worker("monitor").submit(self._run)

    def watch(self, stream: torch.Stream) -> None:
        """The user computes on this stream."""
        self._watchdog.users.stream = stream

    def _run(self) -> None:
        launches = self._session.launches
        launched = 0
        launched_at = time.monotonic()
        quiet_for = failed_for = aborting_for = 0.0
        while not self._session.closed.wait(_TICK):
            quiet_for += _TICK
            if launches.total != launched:
                launched = launches.total
                launched_at = time.monotonic()
                quiet_for = 0.0

            if self._watchdog.failure or self._watchdog.gone:
                failed_for += _TICK
                if quiet_for and self._ours_are_unfinished():
                    self._abort(self._abort_ours)
                # By then the watchdog has freed a thread that waits within torch.distributed, with a better error.
                if self._stream_is_stuck() and failed_for > 2 * _STUCK:
                    self._abort(self._watchdog.users.abort)
            elif quiet_for >= _QUIET or launches.are_piling_up:
                self._look_for_a_fault(launched_at)

            aborting_for = 0.0 if all(abort.done() for abort in self._aborts.values()) else aborting_for + _TICK
            if aborting_for > _LONGEST_ABORT:  # the device does not respond, and only the process's end frees it
                os._exit(1)
        futures.wait(self._aborts.values(), _LONGEST_ABORT)

    def _look_for_a_fault(self, since: float) -> None:
        try:
            launch = self._session.launches.oldest_unfinished()
            if launch is None:
                return
            self._stalls.check(launch, _TICK)
        except RuntimeError:
            pass  # a collective has failed, most likely because a rank has died
        self._watchdog.look_around(_OPERATION, since)

    def _ours_are_unfinished(self) -> bool:
        with contextlib.suppress(RuntimeError):  # one that has failed may hold up those behind it
            return self._session.launches.oldest_unfinished() is not None
        return True

    def _stream_is_stuck(self) -> bool:
        with contextlib.suppress(RuntimeError):  # a device that has raised holds nobody up
            return self._watchdog.users.stalled_for() >= _STUCK
        return False

    def _abort(self, abort: Callable[[], None]) -> None:
        """Start an abort, once. The loop's thread may get the backend's error before ours, so say the cause here."""
        if abort not in self._aborts:
            print(f"ZeroshardError: {self._watchdog.error(_OPERATION)}", file=sys.stderr, flush=True)
            self._aborts[abort] = worker.run_apart("abort", abort)

    def _abort_ours(self) -> None:
        self._session.spoiled = True
        for backend in self._session.backends:
            if not isinstance(backend, dist.ProcessGroupGloo):
                backend.abort()
