"""The first contact between a group's ranks, through the job's store. No watchdog runs yet, so this is its own."""

from __future__ import annotations

import contextlib
import os
import resource
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.control import worker
from zeroshard.errors import ZeroshardError, ZeroshardWarning

Result = TypeVar("Result")
_CHECK_EVERY = 0.5  # seconds
_WARN_EVERY = 60.0
_SECONDS_TO_FIND_A_DEATH = 3.0
_LIVENESS_TAG = 2**31 - 2
_SPARE_DESCRIPTORS = 8


class Joining:
    """Each rank watches the next that has come, and those before it that have not. It posts what it finds for all.

    A rank that waits keeps counting up in the store, which shows that it lives where there is no connection to close.
    """

    def __init__(self, group: dist.ProcessGroup, store: dist.Store, timeout: float) -> None:
        self._group = group
        self._store = store
        self._timeout = timeout
        self._names = [f"rank {rank}" for rank in dist.get_process_group_ranks(group)]
        self._name = self._names[group.rank()]
        self._waited = 0.0  # seconds in which this rank has been running, so not those of a suspension
        self._last_beat = (0, 0), 0.0  # the watched rank and its count, and when that last changed
        self._receives: list[dist.Work | None] = []

    def run(self, connect: Callable[[], Result]) -> Result:
        """Once all ranks have come, call `connect`, which nothing could interrupt. It blocks until all have done so."""
        try:
            self._check_descriptors()
            self._store.add(f"beats/{self._group.rank()}", 1)
            self._await_all("arrived")
            connected = worker.run_apart("connect", connect)
            self._until(lambda seconds: worker.is_done_within(connected, seconds))
            if (error := connected.exception()) is not None:
                deadline = time.monotonic() + _SECONDS_TO_FIND_A_DEATH
                self._until(lambda seconds: time.sleep(seconds) or time.monotonic() > deadline)  # type: ignore
                raise self._fail(f"{self._name} could not connect to the other ranks: {error}") from error
            self._await_all("connected")
            return connected.result()
        except dist.DistError as error:
            raise ZeroshardError(
                "rank 0, or the launcher that holds the job's store, has died before all ranks were through "
                "zeroshard.prepare(). Look in its output for the cause."
            ) from error
        except (KeyboardInterrupt, SystemExit):
            with contextlib.suppress(dist.DistError):
                self._store.compare_set("failure", "", f"{self._name} was interrupted in zeroshard.prepare().")
            raise

    def _check_descriptors(self) -> None:
        needed = 2 * self._group.size() + _SPARE_DESCRIPTORS
        if free_descriptors() < needed:
            raise self._fail(
                f"{self._name} needs {needed} more file descriptors to reach the other ranks, and its limit of "
                f"{resource.getrlimit(resource.RLIMIT_NOFILE)[0]} leaves fewer. Raise it with `ulimit -n`."
            )

    def _await_all(self, key: str) -> None:
        def all_have(seconds: float) -> bool:
            time.sleep(seconds)
            return self._store.add(key, 0) == self._group.size()

        if self._store.add(key, 1) < self._group.size():
            self._until(all_have)

    def _until(self, is_done_after: Callable[[float], bool]) -> None:
        start = checked_at = time.monotonic()
        while not is_done_after(min(0.2, 0.001 + (time.monotonic() - start) / 10)):
            now = time.monotonic()
            if now - checked_at > _CHECK_EVERY:
                self._check(min(now - checked_at, 2 * _CHECK_EVERY))
                checked_at = now

    def _check(self, seconds: float) -> None:
        is_time_to_warn = (self._waited + seconds) // _WARN_EVERY > self._waited // _WARN_EVERY
        self._waited += seconds
        rank, size = self._group.rank(), self._group.size()
        self._store.add(f"beats/{rank}", 1)
        if self._store.check(["failure"]):
            raise self._fail(self._store.get("failure").decode())
        absent = []
        for peer in [*range(rank + 1, size), *range(rank)]:
            beats = self._store.add(f"beats/{peer}", 0)
            self._check_connection(peer, has_come=beats > 0)
            if beats:
                self._check_beats(peer, beats)
                break
            absent.append(self._names[peer])
        if absent and self._waited > self._store.timeout.total_seconds():  # type: ignore[attr-defined]
            raise self._fail(
                f"{absent[0]} did not call zeroshard.prepare() within the process group's time limit. "
                "Call it on every rank."
            )
        if absent and is_time_to_warn:
            message = f"{self._name} has waited {self._waited:.0f} seconds for {', '.join(absent)} to call"
            warnings.warn(f"{message} zeroshard.prepare(), as every rank must.", ZeroshardWarning, stacklevel=2)

    def _check_connection(self, peer: int, has_come: bool) -> None:
        """A receive is refused at once on a closed connection, and otherwise just stays posted."""
        if _compat.gloo_backend(self._group) is None:
            return
        try:
            with _compat.unprofiled():
                self._receives.append(self._group.recv([torch.empty(1, device="cpu")], peer, _LIVENESS_TAG))
        except RuntimeError as error:
            when = "within" if has_come else "or exited without calling"
            raise self._fail(
                f"{self._names[peer]} has died {when} zeroshard.prepare(), which every rank must call. "
                "Look in its output for the cause."
            ) from error

    def _check_beats(self, peer: int, beats: int) -> None:
        if self._last_beat[0] != (peer, beats):
            self._last_beat = (peer, beats), self._waited
        elif self._waited - self._last_beat[1] > self._timeout:
            raise self._fail(
                f"{self._names[peer]} has died or is unreachable: it called zeroshard.prepare(), and has been silent "
                f"for {self._timeout:g} seconds. Look in its output for the cause, or raise the `timeout` option."
            )

    def _fail(self, message: str) -> ZeroshardError:
        """The first failure is the one that counts."""
        first = self._store.compare_set("failure", "", message).decode()
        if dist.get_rank() == 0 and self._group.size() > 2:
            time.sleep(3 * _CHECK_EVERY)  # the store may end with this process, and the others have yet to read it
        return ZeroshardError(first)


def free_descriptors() -> float:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        return limit - len(os.listdir("/dev/fd")) if limit != resource.RLIM_INFINITY else float("inf")
    except OSError:  # it takes one to look
        return 0 if os.path.isdir("/dev/fd") else float("inf")
