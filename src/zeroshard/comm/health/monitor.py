"""Watches the other ranks while the loop's thread cannot: in a collective of the user's, or in `loss.item()`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures

import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.channels import worker
from zeroshard.comm.health.launches import Launches
from zeroshard.comm.health.stalls import StallFinder
from zeroshard.comm.health.watchdog import Watchdog
from zeroshard.process import hardware

_OPERATION = "a collective on its device"
_TICK = 0.5  # seconds. Times here are counts of ticks, so that a suspended job does not age
_QUIET = 2.0  # seconds without a new collective, after which the last ones are looked at
_STUCK = 1.0  # seconds for which the compute stream stands still after a failure
_TRAPPED = 8.0  # seconds after a failure, in a call that nothing can interrupt
_LONGEST_ABORT = 30.0  # seconds


class _Monitor:
    """A check that a thread of its own repeats, until the session ends."""

    name: str  # of the thread
    interval: float  # seconds

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog

    def run(self, closed: threading.Event) -> None:
        """Repeat the check. An error ends the job but not the thread, which must then free the loop's."""
        while not closed.wait(self.interval):
            try:
                hardware.follow_device()
                self._check()
            except Exception as error:
                self._watchdog.on_thread_failure(self.name, error)

    def _check(self) -> None:
        raise NotImplementedError


class CallMonitor(_Monitor):
    """Finds a dead or stopped rank, for which the loop's thread may be waiting in a call of the user's.

    It never touches the device, which can block a thread for good. So it is also the one that runs `check_reads`.
    """

    name = "calls"
    interval = 2 * _TICK

    def __init__(self, watchdog: Watchdog, check_reads: Callable[[float], None]) -> None:
        super().__init__(watchdog)
        self._check_reads = check_reads
        self._call: int | None = None  # the serial of the one that the loop was in at the last check
        self._progress = (0, 0)  # the agreements and collectives so far
        self._trapped_for = self._away_for = 0.0  # seconds
        self._has_said_why = False

    def _check(self) -> None:
        watchdog = self._watchdog
        self._check_reads(self.interval)

        earlier = self._call
        self._call = watchdog.look_after_users_call(earlier)
        if self._call is not None and self._call == earlier and watchdog.failure:
            self._trapped_for += self.interval
        else:
            self._trapped_for = 0.0
        if self._trapped_for >= _TRAPPED:
            _exit(str(watchdog.failure))

        if watchdog.issued.stream is not None:
            self._check_an_absent_loop()

    def _check_an_absent_loop(self) -> None:
        """Look for a lost rank whenever the loop stays away, since on an accelerator the user's calls are not seen.

        The loop may be waiting for that rank in a call over gloo, which raises once its connections close. Or it may be
        in NCCL's first call on a new group, which nothing ends. It may also be doing useful work, such as saving. So
        the rank exits only after the process group's time limit.
        """
        watchdog = self._watchdog
        progress = watchdog.agreements, watchdog.launched
        is_waiting_for_us = watchdog.agreement is not None or watchdog.priority
        self._away_for += self.interval
        if progress != self._progress or is_waiting_for_us or watchdog.loop_knows:
            self._progress = progress
            self._away_for = 0.0
        if self._away_for < _QUIET:
            return

        watchdog.look_around("its script", time.monotonic())
        if not watchdog.has_lost_a_rank and not watchdog.gone - watchdog.left.keys():
            return
        message = str(watchdog.error("its script"))
        if not self._has_said_why:
            self._has_said_why = True
            print(f"ZeroshardError: {message}", file=sys.stderr, flush=True)
            watchdog.issued.hang_up_gloo()
        if self._away_for >= watchdog.time_limit:
            _exit(message)


class DeviceMonitor(_Monitor):
    """Finds and aborts a collective that waits for a dead rank or a dead link, since its kernel would never end.

    It launches nothing. While collectives keep being launched and keep ending, it does not even look at the device.
    """

    name = "monitor"
    interval = _TICK

    def __init__(self, watchdog: Watchdog, launches: Launches, backends: Sequence[_compat.Backend]) -> None:
        super().__init__(watchdog)
        self._launches = launches
        self._backends = backends
        self._stalls = StallFinder(watchdog, launches)
        self._aborts: dict[Callable[[], None], futures.Future[None]] = {}
        self._launched = 0
        self._launched_at = time.monotonic()
        self._quiet_for = self._failed_for = self._aborting_for = 0.0  # seconds

    def run(self, closed: threading.Event) -> None:
        super().run(closed)
        futures.wait(self._aborts.values(), _LONGEST_ABORT)

    def _check(self) -> None:
        self._quiet_for += _TICK
        if self._launches.total != self._launched:
            self._launched = self._launches.total
            self._launched_at = time.monotonic()
            self._quiet_for = 0.0

        if self._watchdog.failure or self._watchdog.gone:
            self._failed_for += _TICK
            if self._quiet_for and self._ours_are_unfinished():
                self._abort(self._abort_ours)
            # By then a thread that waits in an exchange of ours has been freed, with a better error.
            if self._stream_is_stuck() and self._failed_for > 2 * _STUCK:
                self._abort(self._watchdog.issued.abort)
        elif self._quiet_for >= _QUIET or self._launches.are_piling_up:
            self._look_for_a_fault()
        self._check_aborts()

    def _check_aborts(self) -> None:
        """Exit if an abort does not end, or fails and leaves the device stuck. Nothing else would free the device."""
        aborts = self._aborts.values()
        errors = [abort.exception() for abort in aborts if abort.done() and abort.exception() is not None]
        is_stuck = not all(abort.done() for abort in aborts) or (errors and self._stream_is_stuck())
        self._aborting_for = self._aborting_for + _TICK if is_stuck else 0.0
        if self._aborting_for > _LONGEST_ABORT:
            _exit(f"The collectives could not be aborted: {errors[0] if errors else 'the device does not respond'}")

    def _look_for_a_fault(self) -> None:
        try:
            launch = self._launches.oldest_unfinished()
            if launch is None:
                return
            self._stalls.check(launch, _TICK)
        except RuntimeError:
            pass  # a collective has failed, most likely because a rank has died
        self._watchdog.look_around(_OPERATION, self._launched_at)

    def _ours_are_unfinished(self) -> bool:
        with contextlib.suppress(RuntimeError):  # one that has failed may hold up those behind it
            return self._launches.oldest_unfinished() is not None
        return True

    def _stream_is_stuck(self) -> bool:
        with contextlib.suppress(RuntimeError):  # a device that has raised holds nobody up
            return self._watchdog.issued.stalled_for() >= _STUCK
        return False

    def _abort(self, abort: Callable[[], None]) -> None:
        """Start an abort, once. The loop's thread may get the backend's error before ours, so say the cause here."""
        if abort not in self._aborts:
            print(f"ZeroshardError: {self._watchdog.error(_OPERATION)}", file=sys.stderr, flush=True)
            self._aborts[abort] = worker.run_apart("abort", abort)

    def _abort_ours(self) -> None:
        self._launches.were_aborted = True
        for backend in self._backends:
            if not isinstance(backend, dist.ProcessGroupGloo):
                backend.abort()


def _exit(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"ZeroshardError: {message}", file=sys.stderr, flush=True)
    os._exit(1)
