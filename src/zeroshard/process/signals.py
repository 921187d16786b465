"""Keeps the user's signal handlers out of the ranks' protocol. See Note [Signals]."""

# Note [Signals]
# Python runs a handler between any two lines of the main thread. One that raises, as Ctrl-C's does, could leave a
# message half sent, and one that saves would start an exchange in the middle of another. So for the length of each
# exchange, the handlers are replaced by ones that only take note, and the user's run when it is over.
#
# An exchange may wait for a slow rank, and a signal must not wait with it. After a few seconds its handler runs all the
# same. If it returns, nothing is harmed. If it raises, the job ends on every rank, and if it uses the model it is
# refused.

from __future__ import annotations

import _signal  # `signal` itself turns each result into an enum, which takes ten times as long
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from zeroshard.errors import ZeroshardError

Handler = Callable[[int, FrameType | None], Any]
USE_STOP_SIGNAL = "Use zeroshard.StopSignal, with which all ranks stop after the same step."
# The seconds for which each is held at most.
_LONGEST_HOLD = {
    **dict.fromkeys(map(int, (signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)), 5.0),
    int(signal.SIGINT): 1.0,
}


class Harmless:
    """The base of a handler that may run at any moment."""


class _Unwinding(BaseException):
    """Stands for a handler's error until the exchange is left. Within it, a RuntimeError means a closed connection."""


class _MainThread:
    depth = 0  # of `Held` contexts
    in_handler = False  # whether a handler is running within one
    interruption: BaseException | None = None  # what such a handler has raised

    def __init__(self) -> None:
        self.replaced: list[tuple[int, _Holding]] = []
        self.pending: dict[int, tuple[Handler, threading.Timer]] = {}
        self.overdue: set[int] = set()


_main = _MainThread()


@dataclass(eq=False)
class _Holding:
    """Stands in for a handler."""

    handler: Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _main.depth:
            self.handler(number, frame)
        elif number in _main.overdue or (number == signal.SIGINT and number in _main.pending):
            _main.overdue.discard(number)
            _main.pending.pop(number, None)
            self._run_within(number, frame)
        elif number not in _main.pending:
            timer = threading.Timer(_LONGEST_HOLD[number], _send_again, [number])
            timer.daemon = True
            _main.pending[number] = self.handler, timer
            timer.start()

    def _run_within(self, number: int, frame: FrameType | None) -> None:
        earlier = _main.in_handler
        _main.in_handler = True
        try:
            self.handler(number, frame)
        except BaseException as error:
            _main.interruption = error
            if isinstance(error, Exception):
                raise _Unwinding from error
            raise
        finally:
            _main.in_handler = earlier


def _send_again(number: int) -> None:
    if _main.pending.pop(number, None) is not None:
        _main.overdue.add(number)
        signal.pthread_kill(_main_thread(), number)


def _main_thread() -> int:
    return threading.main_thread().ident or 0


class Held:
    """A context within which handlers wait. `on_interruption` hears if one has raised within it all the same.

    Contexts nest. On any thread but the main one, where no handler runs, it does nothing.
    """

    __slots__ = ("_is_main", "_on_interruption", "_operation")

    def __init__(self, operation: str, on_interruption: Callable[[str, BaseException], object]) -> None:
        self._operation = operation
        self._on_interruption = on_interruption

    def __enter__(self) -> None:
        self._is_main = threading.get_ident() == threading.main_thread().ident
        if self._is_main:
            refuse_reentry(self._operation)
            if not _main.depth:
                _replace_handlers()
            _main.depth += 1

    def __exit__(self, *_: object) -> None:
        if not self._is_main:
            return
        try:
            if _main.interruption is not None:
                self._on_interruption(self._operation, _main.interruption)
        finally:
            _main.depth -= 1
            if not _main.depth:
                error, _main.interruption = _main.interruption, None
                _restore_handlers()
                if isinstance(error, Exception):
                    raise error from error.__cause__


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For the user's own code, which is called between two exchanges but within a `Held`."""
    if threading.get_ident() != _main_thread() or not _main.depth:
        yield
        return
    depth = _main.depth
    try:
        _main.depth = 0
        _restore_handlers()
        yield
    finally:
        _main.depth = depth
        _replace_handlers()


def refuse_reentry(operation: str) -> None:
    if _main.in_handler and threading.get_ident() == _main_thread():
        raise ZeroshardError(
            f"A signal handler began {operation} while this rank was in an exchange with the others. {USE_STOP_SIGNAL}"
        )


def _replace_handlers() -> None:
    _main.overdue.clear()
    for number in _LONGEST_HOLD:
        handler = _signal.getsignal(number)
        if callable(handler) and not isinstance(handler, Harmless):
            holding = handler if isinstance(handler, _Holding) else _Holding(handler)
            _main.replaced.append((number, holding))
            _signal.signal(number, holding)


def _restore_handlers() -> None:
    """Put the user's handlers back, and run those whose signals have come."""
    while _main.replaced:
        number, holding = _main.replaced.pop()
        if _signal.getsignal(number) is holding:
            _signal.signal(number, holding.handler)
    for number in list(_main.pending):
        handler, timer = _main.pending.pop(number, (None, None))
        if handler is not None and timer is not None:
            timer.cancel()
            handler(number, None)
