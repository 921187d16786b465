"""The first contact between a group's ranks, through the job's store. No watchdog runs yet, so this is its own."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.channels import worker
from zeroshard.comm.network import addresses
from zeroshard.comm.network.addresses import Hint, Interface
from zeroshard.comm.network.store import call_within
from zeroshard.errors import ZeroshardError, ZeroshardWarning

Result = TypeVar("Result")
_CHECK_EVERY = 0.5  # seconds
_WARN_EVERY = 60.0
_SECONDS_TO_FIND_A_DEATH = 3.0
_SECONDS_WHEN_INTERRUPTED = 1.0  # to tell the others
_LIVENESS_TAG = 2**31 - 2
_SPARE_DESCRIPTORS = 8
_USERS_DESCRIPTORS = 512  # that a rank keeps free, if its hard limit allows
_RANKS_A_TIMEOUT = 256  # so many ranks connect to each other within `timeout`
_LEAST_TO_CONNECT = 10.0  # seconds, besides
_HOSTS_NAMED = 8


class Rendezvous:
    """Each rank watches the next that has come, and those before it that have not. It posts what it finds for all.

    A rank that waits keeps counting up in the store, which shows that it lives where there is no connection to close.
    """

    def __init__(
        self, store: dist.Store, rank: int, world_ranks: Sequence[int], timeout: float, gloo: dist.ProcessGroup | None
    ) -> None:
        """`gloo` is the ranks' process group, if that has connected them over gloo already."""
        self._store = store
        self._rank = rank
        self._size = len(world_ranks)
        self._timeout = timeout
        self._gloo = gloo
        self._holds_the_store = world_ranks[rank] == 0
        self._names = [f"rank {each}" for each in world_ranks]
        self._name = self._names[rank]
        self._waited = 0.0  # seconds in which this rank has been running, so not those of a suspension
        self._last_beat = (0, 0), 0.0  # the watched rank and its count, and when that last changed
        self._receives: list[dist.Work | None] = []
        self._hints: list[Hint] = []

    def run(self, connect: Callable[[Interface | None], Result]) -> Result:
        """Once all ranks have come, call `connect`, which nothing could interrupt. It blocks until all have done so.

        `connect` gets the interface to listen on, or None if the ranks have a gloo group whose socket it can share.
        """
        try:
            self._check_descriptors()
            self._call(self._store.add, f"beats/{self._rank}", 1)
            if self._gloo is None:
                hint = addresses.own_hint(_compat.store_host(self._store))
                self._call(self._store.set, f"hints/{self._rank}", json.dumps(hint))
            self._await_all("arrived")
            interface = self._choose_interface() if self._gloo is None else None
            connected = worker.run_apart("connect", lambda: connect(interface))
            self._await_connections(connected)
            self._await_all("connected")
            return connected.result()
        except dist.DistError as error:
            raise ZeroshardError(
                "rank 0, or the launcher that holds the job's store, has died before all ranks were through "
                "zeroshard.prepare(). Look in its output for the cause."
            ) from error
        except (KeyboardInterrupt, SystemExit):
            message = f"{self._name} was interrupted in zeroshard.prepare()."
            with contextlib.suppress(dist.DistError, ZeroshardError):
                call_within(_SECONDS_WHEN_INTERRUPTED, self._store.compare_set, "failure", "", message)
            raise

    @property
    def is_on_one_host(self) -> bool:
        """Whether all ranks are, for a `connect` that has been given an interface."""
        return len({hint.host for hint in self._hints}) == 1

    def _call(self, method: Callable[..., Result], *args: Any) -> Result:
        """Every call to the store goes through here, since the rank that this one watches may be the store's."""
        return call_within(self._timeout, method, *args)

    def _check_descriptors(self) -> None:
        needed = 2 * self._size + _SPARE_DESCRIPTORS
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if free_descriptors() < needed + _USERS_DESCRIPTORS:  # the usual soft limit is enough for only 300 ranks or so
            wanted = soft + needed + _USERS_DESCRIPTORS
            soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        if free_descriptors() < needed:
            raise self._fail(
                f"{self._name} needs {needed} more file descriptors to reach the other ranks, and its limit of "
                f"{soft} leaves fewer. Raise it with `ulimit -n`."
            )

    def _choose_interface(self) -> Interface:
        keys = [f"hints/{rank}" for rank in range(self._size)]
        self._hints = [Hint(*json.loads(hint)) for hint in self._call(self._store.multi_get, keys)]
        try:
            interface = addresses.choose(self._hints, self._rank)
        except ZeroshardError as error:
            raise self._fail(f"{error} (on {self._name})") from None
        self._call(self._store.set, f"interfaces/{self._rank}", str(interface))
        return interface

    def _await_connections(self, connected: Future[Result]) -> None:
        """Block for `connect`. Where a firewall drops its packets it never ends, so it has a time limit."""
        limit = _LEAST_TO_CONNECT + self._timeout * max(1, self._size / _RANKS_A_TIMEOUT)
        deadline = self._waited + limit
        self._until(lambda seconds: worker.is_done_within(connected, seconds) or self._waited > deadline)
        cause = connected.exception() if connected.done() else f"no answer within {limit:g} seconds"
        if cause is None:
            return
        # A rank that has died or stopped is the likelier cause, and the better one to name.
        deadline = self._waited + _SECONDS_TO_FIND_A_DEATH
        self._until(lambda seconds: time.sleep(seconds) or self._waited > deadline)  # type: ignore[func-returns-value]
        message = f"{self._name} could not connect to the other ranks ({cause}).{self._advice_on_addresses()}"
        raise self._fail(message) from (cause if isinstance(cause, BaseException) else None)

    def _advice_on_addresses(self) -> str:
        if not self._hints:
            return ""
        first_of_host = {hint.host: rank for rank, hint in reversed(list(enumerate(self._hints)))}
        ranks = sorted({*sorted(first_of_host.values())[:_HOSTS_NAMED], self._rank})
        places = [
            f"{self._names[rank]} listens on {self._call(self._store.get, f'interfaces/{rank}').decode()}"
            for rank in ranks
            if self._call(self._store.check, [f"interfaces/{rank}"])
        ]
        return (
            f" Besides NCCL, zeroshard connects the ranks over TCP: {', '.join(places)}. On each host, set "
            f"{addresses.VARIABLE} to an interface by which the others can reach it, on any port."
        )

    def _await_all(self, key: str) -> None:
        def all_have(seconds: float) -> bool:
            time.sleep(seconds)
            return self._call(self._store.add, key, 0) == self._size

        if self._call(self._store.add, key, 1) < self._size:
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
        rank, size = self._rank, self._size
        self._call(self._store.add, f"beats/{rank}", 1)
        if self._call(self._store.check, ["failure"]):
            raise self._fail(self._call(self._store.get, "failure").decode())
        absent = []
        for peer in [*range(rank + 1, size), *range(rank)]:
            beats = self._call(self._store.add, f"beats/{peer}", 0)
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
        if self._gloo is None:
            return
        try:
            with _compat.unprofiled():
                self._receives.append(self._gloo.recv([torch.empty(1, device="cpu")], peer, _LIVENESS_TAG))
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
        first = self._call(self._store.compare_set, "failure", "", message).decode()
        if self._holds_the_store and self._size > 2:
            time.sleep(3 * _CHECK_EVERY)  # the store may end with this process, and the others have yet to read it
        return ZeroshardError(first)


def free_descriptors() -> float:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        return limit - len(os.listdir("/dev/fd")) if limit != resource.RLIM_INFINITY else float("inf")
    except OSError:  # it takes one to look
        return 0 if os.path.isdir("/dev/fd") else float("inf")
