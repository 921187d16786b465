"""`StopSignal`: a signal to any rank becomes a request that all ranks see after the same step."""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any, Self

import torch.distributed as dist

from zeroshard.errors import ZeroshardError
from zeroshard.process.signals import Harmless

_USUAL = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
listening: weakref.WeakSet[StopSignal] = weakref.WeakSet()  # the installed handlers keep them alive


class StopSignal:
    """Catches SIGTERM, SIGINT and SIGUSR1, or the signals that are given. Every rank makes one, on its main thread.

    The news travels with the agreement that `optimizer.step()` makes anyway. A second Ctrl-C raises KeyboardInterrupt.
    As a context, it puts the earlier handlers back at its end.

    Args:
        signals: The numbers of those to catch, such as `signal.SIGTERM`.
    """

    def __init__(self, *signals: int) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ZeroshardError("Python lets only the main thread catch signals. Make the StopSignal there.")
        for number in signals:
            if not isinstance(number, int) or number not in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
                raise ZeroshardError(f"StopSignal takes signals that can be caught, such as SIGTERM, not {number!r}.")
        self._handler = _Handler(self)
        self._agreed = False
        self._earlier = {number: signal.signal(number, self._handler) for number in dict.fromkeys(signals or _USUAL)}
        listening.add(self)

    @property
    def requested(self) -> bool:
        """Whether any rank had caught a signal before the last `optimizer.step()`. It is the same on all of them."""
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        return self._agreed or (is_alone and bool(self._handler.caught))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        listening.discard(self)
        for number, earlier in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


class _Handler(Harmless):
    def __init__(self, stop: StopSignal) -> None:
        self.caught: list[int] = []
        self._stop = stop
        self._process = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        if os.getpid() != self._process:  # a forked worker goes on feeding its rank, unless it is being terminated
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif number not in self.caught:
            self.caught.append(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt


def caught() -> list[int]:
    """List the signals that this rank has caught, and that the others have yet to hear of."""
    return [number for stop in listening if not stop._agreed for number in stop._handler.caught]


def agree(numbers: Sequence[int]) -> None:
    """Take note that some rank has caught these signals."""
    for stop in listening if numbers else ():
        stop._agreed |= any(number in stop._earlier for number in numbers)
