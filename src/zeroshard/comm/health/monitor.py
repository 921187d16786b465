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

from zeroshard.comm.channels import worker
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.health.stalls import StallFinder
from zeroshard.process import hardware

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
    serial = None
    failed_for = 0.0

    def look() -> None:
        nonlocal serial, failed_for
        check_reads(2 * _TICK)
        earlier, serial = serial, session.watchdog.look_after_users_call(serial)
        is_trapped = serial is not None and serial == earlier and session.watchdog.failure
        failed_for = failed_for + 2 * _TICK if is_trapped else 0.0
        if failed_for >= _TRAPPED:
            _exit(str(session.watchdog.failure))

    session.worker("calls").submit(lambda: _repeat(session, "calls", look, 2 * _TICK))


def _repeat(session: TreeSession, thread: str, look: Callable[[], None], seconds: float) -> None:
    """Look until the session ends. An error ends the job but not the thread, which must then free the loop's."""
    while not session.closed.wait(seconds):
        try:
            hardware.follow_device()
            look()
        except Exception as error:
            session.watchdog.on_thread_failure(thread, error)


def _exit(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"ZeroshardError: {message}", file=sys.stderr, flush=True)
    os._exit(1)


class Monitor:
    """A kernel that waits for a dead rank or a dead link never ends. A thread finds the fault, and aborts it.

    It launches nothing. While collectives keep being launched and keep ending, it does not even look at the device.
    """

    def __init__(self, session: TreeSession) -> None:
        self._session = session
        self._watchdog = session.watchdog
        self._stalls = StallFinder(session)
        self._aborts: dict[Callable[[], None], futures.Future[None]] = {}
        self._launched = 0
        self._launched_at = time.monotonic()
        self._quiet_for = self._failed_for = self._aborting_for = 0.0  # seconds
        session.worker("monitor").submit(self._run)

    def watch(self, stream: torch.Stream) -> None:
        """The user computes on this stream."""
        self._watchdog.users.stream = stream

    def _run(self) -> None:
        _repeat(self._session, "monitor", self._look, _TICK)
        futures.wait(self._aborts.values(), _LONGEST_ABORT)

    def _look(self) -> None:
        launches = self._session.launches
        self._quiet_for += _TICK
        if launches.total != self._launched:
            self._launched = launches.total
            self._launched_at = time.monotonic()
            self._quiet_for = 0.0

        if self._watchdog.failure or self._watchdog.gone:
            self._failed_for += _TICK
            if self._quiet_for and self._ours_are_unfinished():
                self._abort(self._abort_ours)
            # By then the watchdog has freed a thread that waits within torch.distributed, with a better error.
            if self._stream_is_stuck() and self._failed_for > 2 * _STUCK:
                self._abort(self._watchdog.users.abort)
        elif self._quiet_for >= _QUIET or launches.are_piling_up:
            self._look_for_a_fault(self._launched_at)
        self._check_aborts()

    def _check_aborts(self) -> None:
        """If an abort does not end, or fails and leaves the device stuck, only the process's end frees the device."""
        aborts = self._aborts.values()
        errors = [abort.exception() for abort in aborts if abort.done() and abort.exception() is not None]
        is_stuck = not all(abort.done() for abort in aborts) or (errors and self._stream_is_stuck())
        self._aborting_for = self._aborting_for + _TICK if is_stuck else 0.0
        if self._aborting_for > _LONGEST_ABORT:
            _exit(f"The collectives could not be aborted: {errors[0] if errors else 'the device does not respond'}")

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
