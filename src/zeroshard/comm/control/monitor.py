"""Watches the other ranks while the loop's thread cannot: in a collective of the user's, or in `loss.item()`."""

from __future__ import annotations

import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist

from zeroshard.comm.control.tree import TreeSession

_OPERATION = "a collective on its device"
_TICK = 0.5  # seconds
_QUIET = 2.0  # seconds without a new collective, after which the last one is looked at
_STUCK = 1.0  # seconds for which the compute stream stands still after a failure
_TRAPPED = 8.0  # seconds after a failure, in a call that nothing can interrupt, such as NCCL's first on a new group


def watch_users_calls(session: TreeSession) -> None:
    """Start a thread that finds a dead or stopped rank, for which all others may wait in the user's own collective."""

    def run() -> None:
        serial = None
        failed_for = 0.0
        while not session.closed.wait(2 * _TICK):
            earlier, serial = serial, session.watchdog.look_after_users_call(serial)
            is_trapped = serial is not None and serial == earlier and session.watchdog.failure
            failed_for = failed_for + 2 * _TICK if is_trapped else 0.0
            if failed_for >= _TRAPPED:
                print(f"ZeroshardError: {session.watchdog.failure}", file=sys.stderr, flush=True)
                os._exit(1)

    session.worker("calls").submit(run)


class Monitor:
    """A kernel that waits for a dead rank never ends. A thread finds the fault, and aborts the communicators.

    It launches nothing. While collectives keep being launched, it does not even look at the device.
    """

    def __init__(self, session: TreeSession) -> None:
        self.latest: torch.Event | None = None  # follows the last collective that we launched
        self._session = session
        self._watchdog = session.watchdog
        session.worker("monitor").submit(self._run)

    def watch(self, stream: torch.Stream) -> None:
        """The user computes on this stream."""
        self._watchdog.users.stream = stream

    def _run(self) -> None:
        watchdog = self._watchdog
        seen = None
        over = None
        since = time.monotonic()
        healthy_at = since
        while not self._session.closed.wait(_TICK):
            latest = self.latest
            has_failed = watchdog.failure or watchdog.gone
            if latest is not seen:
                seen = latest
                since = time.monotonic()
            elif latest is not over and (has_failed or time.monotonic() > since + _QUIET):
                if _has_passed(latest):
                    over = latest
                elif has_failed:
                    self._abort_ours()
                    over = latest
                else:
                    watchdog.look_around(_OPERATION, since)
            if not has_failed:
                healthy_at = time.monotonic()
            # By then the watchdog has freed a thread that waits within torch.distributed, with a better error.
            elif self._is_stuck() and time.monotonic() > healthy_at + 2 * _STUCK:
                self._announce()
                watchdog.users.abort()
                return

    def _is_stuck(self) -> bool:
        with contextlib.suppress(RuntimeError):  # a device that has raised holds nobody up
            return self._watchdog.users.stalled_for() >= _STUCK
        return False

    def _abort_ours(self) -> None:
        self._announce()
        self._session.spoiled = True
        for backend in self._session.backends:
            if not isinstance(backend, dist.ProcessGroupGloo):
                backend.abort()

    def _announce(self) -> None:
        """The loop's thread may get the backend's error before ours, so say the cause here."""
        print(f"ZeroshardError: {self._watchdog.error(_OPERATION)}", file=sys.stderr, flush=True)


def _has_passed(event: torch.Event | None) -> bool:
    try:
        return event is None or event.query()
    except RuntimeError:  # the collective has failed
        return False
