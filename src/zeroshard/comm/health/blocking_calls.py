"""On the CPU, the user's own calls of torch.distributed: how many a rank has made, and which one blocks it."""

# Note [Evidence]
# Each call is the n-th of its kind: of the collectives on a group, of the messages from one rank to another, or of the
# new groups over some ranks. It cannot end before the other side has made its own n-th. So a blocked rank reports what
# it needs, and a rank that waits for it in an agreement, and has made fewer calls, knows that neither will ever go on.
#
# Seeing those calls takes wrappers around torch's methods. A job on an accelerator does without: see
# user_collectives.py.

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist

from zeroshard import _compat, _patches
from zeroshard.comm.channels import worker
from zeroshard.comm.channels.mailbox import Json, hang_up
from zeroshard.comm.health import stack
from zeroshard.errors import ZeroshardError
from zeroshard.process import signals

Counts = dict[str, int]
_ASKED = 8  # members of a group, by a rank that is none itself
_TAGS = 64  # counted apart. More would let a job that never reuses one grow without limit


class Need(NamedTuple):
    """A call can end once a rank, as the world numbers it, has made `number` calls under these keys together."""

    rank: int
    keys: list[str]
    number: int

    def is_met(self, counts: Counts) -> bool:
        return sum(counts.get(key, 0) for key in self.keys) >= self.number


class Blocked(NamedTuple):
    """What a rank reports of the call that blocks its loop."""

    text: str
    serial: int  # tells one wait from the next
    needs: list[Need]  # if the rank that asked can speak for itself, only from that one
    any_will_do: bool

    @classmethod
    def from_json(cls, text: str, serial: int, needs: Json, any_will_do: bool) -> Blocked:
        return cls(text, serial, [Need(*need) for need in needs], any_will_do)


@dataclass(eq=False)
class _Call:
    name: str
    group: dist.ProcessGroup | None  # None if that is not known, as for a functional collective
    needs: Callable[[int], list[Need]]  # from a rank that asks. The first key is the one that this rank counted
    any_will_do: bool = False
    on_done: Callable[[Any], None] | None = None  # gets the work
    received: Future[Any] | None = None  # once a thread waits for a receive from any rank


@dataclass(eq=False)
class _Wait:
    call: _Call
    serial: int = field(default_factory=itertools.count().__next__)
    ended: Future[Any] | None = None  # if the call runs on another thread


_counts: collections.Counter[str] = collections.Counter()  # of all but collectives, which torch counts
_not_collectives: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()  # but so counted
_calls: weakref.WeakKeyDictionary[Any, _Call] = weakref.WeakKeyDictionary()  # by their works and futures
# Receives from any rank that have yet to show whose message they took. If one were dropped, as after Ctrl-C, it would
# seem to match every send for ever.
_unattributed: set[dist.Work] = set()
_waits: dict[int, _Wait] = {}  # by thread
_callers: dict[str, int] = {}  # the thread that made the last call, by key
_receiving = threading.Lock()
_observers: weakref.WeakSet[BlockingCalls] = weakref.WeakSet()


class BlockingCalls:
    """One session's view. It counts from when it is made, at which point the session's ranks have made the same calls.

    Any thread may call any method. `explain` gives the job's failure, if there is one, and may block to find out.
    """

    def __init__(self, explain: Callable[[], str | None]) -> None:
        self.explain = explain
        self.baseline = totals()
        _observers.add(self)

    def counts(self) -> Counts:
        return {key: count - self.baseline.get(key, 0) for key, count in totals().items()}

    def report(self, threads: Sequence[int]) -> Counts:
        """The counts, for another rank to judge by. Of calls that other threads make, any number may yet come."""
        for work, call in list(_calls.items()):
            if call.any_will_do and call.received is None:  # only a wait shows whose message it has taken
                _start_to_receive(work, call, functools.partial(_patches.plain_wait, work, _compat.FOREVER))
        counts = self.counts()
        return counts | {key: sys.maxsize for key in counts if _callers.get(key, threads[0]) not in threads}

    def is_made_elsewhere(self, need: Need, threads: Sequence[int]) -> bool:
        """Whether such calls come from another thread than these, which can go on while they wait."""
        return any(_callers.get(key, threads[0]) not in threads for key in need.keys)

    def blocked(self, threads: Sequence[int], asker: int) -> Blocked | None:
        """The call that blocks one of these threads, if one does."""
        for thread in threads:
            if (wait := _waits.get(thread)) is not None:
                needs = [
                    need._replace(number=need.number - self.baseline.get(need.keys[0], 0))
                    for need in wait.call.needs(asker)
                ]
                text = f"{wait.call.name} at {stack.line_of_thread(thread)}"
                return Blocked(text, wait.serial, needs, wait.call.any_will_do)
        return None

    def serial(self, threads: Sequence[int]) -> int | None:
        """That of the call that blocks one of these threads, if one does."""
        return next((wait.serial for thread in threads if (wait := _waits.get(thread)) is not None), None)

    def free_soon(self, threads: Sequence[int], failure: str) -> None:
        """The job has failed. If one of these threads stays in the call that blocks it now, make that raise."""
        for thread in threads:
            if (wait := _waits.get(thread)) is not None:
                threading.Timer(0.5, _free, [thread, wait, failure]).start()


@functools.cache
def observe() -> None:
    """From now on, count the user's calls and note their waits."""
    for observer in _observers:  # earlier sends and receives were not told apart from collectives
        observer.baseline = totals()
    _patches.wrap_process_groups(_calling)
    _patches.wrap_waits(_waiting, _pass_on)
    _patches.wrap_new_group(_new_group)


def totals() -> Counts:
    """Return how many calls of each kind this process has made."""
    return {**_counts.copy(), **{group.group_name: _collectives(group) for group in _compat.groups()}}


def _collectives(group: dist.ProcessGroup) -> int:
    return _compat.collectives_issued(group) - _not_collectives.get(group, 0)


def _free(thread: int, wait: _Wait, failure: str) -> None:
    if _waits.get(thread) is not wait:
        return
    if wait.ended is not None:
        with contextlib.suppress(InvalidStateError):
            wait.ended.set_exception(ZeroshardError(failure))
        return
    for group in [wait.call.group] if wait.call.group is not None else list(_compat.groups()):
        if (backend := _compat.gloo_backend(group)) is not None:
            hang_up(backend)
        if "nccl" in dist.get_backend(group):
            group.abort()


# On the user's threads


@contextlib.contextmanager
def _calling(group: dist.ProcessGroup, name: str, args: Sequence[Any]) -> Iterator[Callable[[Any], Any]]:
    """Around a method of a process group, which may itself block. Gives a function to pass the result through."""
    ranks = _compat.ranks_of(group)
    if ranks is None:
        yield lambda work: work
        return
    # No handler may come between counting a receive from any rank and posting it.
    held = _whole() if name == "recv_anysource" else contextlib.nullcontext()
    with held, _counting(group, ranks, name, args) as remember:
        yield remember


@contextlib.contextmanager
def _counting(
    group: dist.ProcessGroup, ranks: dict[int, int], name: str, args: Sequence[Any]
) -> Iterator[Callable[[Any], Any]]:
    before = _compat.collectives_issued(group)
    is_message = name in ("send", "recv", "recv_anysource")
    call = _message(group, ranks, name, args) if is_message else _collective(group, ranks, name)

    def remember(work: Any) -> Any:
        if work is not None:
            _calls[work] = call
            if call.any_will_do:
                _unattributed.add(work)
        return work

    try:
        with _blocking(_Wait(call)):
            yield remember
    except RuntimeError as error:
        if name.endswith("barrier"):  # the others only start their work
            _raise_if_explained(error)
        raise
    finally:
        if is_message or name == "monitored_barrier":  # which is made of messages
            counted = _compat.collectives_issued(group) - before
            _not_collectives[group] = _not_collectives.get(group, 0) + counted - (not is_message)


def _collective(group: dist.ProcessGroup, ranks: dict[int, int], name: str) -> _Call:
    key = group.group_name
    number = _collectives(group) + 1
    _callers[key] = threading.get_ident()
    return _Call(f"torch.distributed.{name}()", group, functools.partial(_from_members, ranks, key, number))


def _from_members(ranks: Collection[int], key: str, number: int, asker: int) -> list[Need]:
    others = (rank for rank in ranks if rank != dist.get_rank())
    return [Need(rank, [key], number) for rank in ([asker] if asker in ranks else itertools.islice(others, _ASKED))]


def _message(group: dist.ProcessGroup, ranks: dict[int, int], name: str, args: Sequence[Any]) -> _Call:
    own = dist.get_rank()
    members = list(ranks)
    if len(args) != (2 if name == "recv_anysource" else 3):  # given by keyword, which torch never does
        return _Call(f"torch.distributed.{name}()", group, lambda asker: [])

    def key(sender: int | str, receiver: int) -> str:
        return f"{group.group_name} {sender}>{receiver} {args[-1] % _TAGS}"

    def count(key: str) -> int:
        _callers[key] = threading.get_ident()
        _counts[key] += 1
        return _counts[key]

    if name == "recv_anysource":
        count(key("any", own))

        def attribute(work: dist.Work) -> None:
            _counts[key("any", own)] -= 1
            _counts[key(members[_compat.source_rank(work)], own)] += 1

        def from_each(asker: int) -> list[Need]:
            return [Need(peer, [key(peer, own)], _counts[key(peer, own)] + 1) for peer in members if peer != own]

        return _Call("torch.distributed.recv() from any rank", group, from_each, any_will_do=True, on_done=attribute)
    peer = members[args[1]]
    keys = [key(own, peer), key("any", peer)] if name == "send" else [key(peer, own)]
    need = Need(peer, keys, count(keys[0]))
    return _Call(f"torch.distributed.{name}()", group, lambda asker: [need])


def _on_every_group(asker: int) -> list[Need]:
    shared = [group for group, ranks in _compat.groups().items() if asker in ranks]
    return [Need(asker, [group.group_name], _collectives(group)) for group in shared]


_FUNCTIONAL = _Call("a functional collective", None, _on_every_group)


def _waiting(awaited: object, wait: Callable[[], Any]) -> Any:
    """Wait for a work or a future, or with None for a functional collective."""
    call = _FUNCTIONAL if awaited is None else _calls.get(awaited)
    if call is None:
        return wait()

    try:
        with _blocking(_Wait(call)) as waiting:
            if not call.any_will_do:
                return wait()
            waiting.ended = _start_to_receive(awaited, call, wait)
            return waiting.ended.result()
    except ZeroshardError:
        raise
    except RuntimeError as error:
        _raise_if_explained(error)
        raise


def _start_to_receive(work: Any, call: _Call, wait: Callable[[], Any]) -> Future[Any]:
    """Wait for a receive from any rank on another thread, since no closed connection would wake it. Then count it."""

    def wait_and_count() -> Any:
        try:
            result = wait()
        finally:
            _unattributed.discard(work)
        assert call.on_done is not None
        call.on_done(work)
        return result

    with _whole(), _receiving:
        if call.received is None:
            call.received = worker.run_apart("receive", wait_and_count)
        return call.received


def _whole() -> signals.Held:
    return signals.Held("a receive", lambda *_: None)


def _raise_if_explained(error: RuntimeError) -> None:
    for observer in list(_observers):
        if (failure := observer.explain()) is not None:
            raise ZeroshardError(failure) from error


def _pass_on(source: object, future: Any) -> None:
    """The future ends after a work does, or after another future."""
    if (call := _calls.get(source)) is not None:
        _calls[future] = call


def _new_group(make: Callable[[], Any], ranks: Sequence[int], backend: str) -> Any:
    """gloo blocks until all members have come, and nothing can wake it. So it waits on another thread."""
    key = f"new group {zlib.crc32(repr(list(ranks)).encode())}"
    _counts[key] += 1
    number = _counts[key]
    call = _Call("torch.distributed.new_group()", None, functools.partial(_from_members, ranks, key, number))
    with _blocking(_Wait(call)) as wait:
        if "gloo" not in backend:
            return make()
        wait.ended = worker.run_apart("new-group", make)
        return wait.ended.result()


@contextlib.contextmanager
def _blocking(wait: _Wait) -> Iterator[_Wait]:
    thread = threading.get_ident()
    try:
        _waits[thread] = wait
        yield wait
    finally:
        _waits.pop(thread, None)
