"""A progress bar that appears only if the work turns out to be long."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

DELAY = 3.0  # seconds


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor is a thread that never ends


_Bar.set_lock(threading.RLock())  # its default lock is a semaphore, which a killed rank would leak


@contextlib.contextmanager
def progress(title: str, nbytes: int, shown: bool = True) -> Iterator[Callable[[int], Any]]:
    """Gives a function to call with each number of bytes done."""
    if not shown or sys.stderr is None:
        yield lambda done: None
        return
    interval = 0.2 if sys.stderr.isatty() else DELAY  # a log keeps every update
    with _Bar(desc=title, total=nbytes, unit="B", unit_scale=True, delay=DELAY, mininterval=interval) as bar:
        yield lambda done: bar.update(min(done, nbytes - bar.n))
        bar.update(nbytes - bar.n)
