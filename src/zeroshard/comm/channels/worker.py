"""A thread that does blocking work in order, so that the training thread never blocks where it cannot be woken."""

# Note [Failures on threads]
# A job's future tells this rank of a failure, but only if somebody waits for it. Other ranks may wait for what the job
# was to send, and this rank would go on answering their probes. So each thread also has an `on_failure`, which ends the
# job on every rank. A thread of `run_apart` needs none: its caller looks at the future.

from __future__ import annotations

import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from zeroshard import _compat
from zeroshard.process import hardware

Result = TypeVar("Result")
OnFailure = Callable[[str, BaseException], None]  # gets the thread's name, and must not block


class Worker:
    """Unlike an executor's, its thread is a daemon and still works while the process exits."""

    def __init__(self, name: str, on_failure: OnFailure | None) -> None:
        self._on_failure = on_failure  # only a group of one rank has none
        self._name = name
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"zeroshard-{name}", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        """Queue a job, from any thread. It runs without gradients, and past any `__torch_function__`."""
        future: Future[Result] = Future()
        self._jobs.put((job, future))
        return future

    def close(self, seconds: float = 0.0) -> None:
        """End the thread after its queued jobs, and wait up to `seconds` for that."""
        self._jobs.put(None)
        if seconds:
            self._thread.join(seconds)

    def _run(self) -> None:
        with torch.no_grad(), _compat.no_torch_function():
            while (item := self._jobs.get()) is not None:
                job, future = item
                try:
                    hardware.follow_device()
                    outcome = job()
                except BaseException as error:
                    future.set_exception(error)
                    if self._on_failure is not None:
                        self._on_failure(self._name, error)
                else:
                    del item, job  # its buffers are free by the time anyone hears that it is done
                    future.set_result(outcome)
                item = job = future = outcome = None  # type: ignore[assignment]


def thread_for(name: str, loop: Callable[[], None], on_failure: OnFailure) -> threading.Thread:
    """Make a thread for a loop that listens. The caller starts it."""

    def run() -> None:
        try:
            hardware.follow_device()
            loop()
        except BaseException as error:
            on_failure(name, error)

    return threading.Thread(target=run, name=f"zeroshard-{name}", daemon=True)


def run_apart(name: str, job: Callable[[], Result]) -> Future[Result]:
    """Start a call that nothing could interrupt, on a thread of its own. Whoever gives up on it may end the future."""
    future: Future[Result] = Future()

    def run() -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            try:
                hardware.follow_device()
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name=f"zeroshard-{name}", daemon=True).start()
    return future


def is_done_within(future: Future[Any], seconds: float) -> bool:
    return bool(concurrent.futures.wait([future], seconds).done)
