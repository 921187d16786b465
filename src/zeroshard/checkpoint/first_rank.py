"""Work that the first rank does for all, whether or not the others come to wait for it.

It cannot be an agreement, since the first rank may be alone. So it leaves the outcome in the store, for whoever comes.
"""

from __future__ import annotations

import time
import weakref
from collections import Counter
from collections.abc import Callable

from zeroshard.checkpoint.files import checksum
from zeroshard.checkpoint.group import explained
from zeroshard.comm.control.session import Session
from zeroshard.comm.network.store import call_within
from zeroshard.errors import ZeroshardError

_SECONDS_ELSEWHERE = 3.0  # seconds for which other ranks may be blocked elsewhere, before the first rank has begun
_NO_MODEL = -1
# How often this rank has made each call, so that the ranks' calls pair up.
_calls: weakref.WeakKeyDictionary[Session, Counter[str]] = weakref.WeakKeyDictionary()


def run_on_first_rank(session: Session, operation: str, arguments: str, work: Callable[[], None]) -> None:
    """Run `work` on the first rank. On another, block for the first rank's call with the same `arguments`."""
    if not session.has_peers:
        with explained(operation):
            work()
        return
    calls = _calls.setdefault(session, Counter())
    name = f"first_rank/{session.agreements}/{checksum(ascii(arguments).encode())}"
    calls[name] += 1
    began, ended = (f"{name}/{calls[name]}/{event}" for event in ("began", "ended"))
    if session.rank != 0:
        _await(session, operation, began, ended)
        return
    call_within(session.timeout, session.store.set, began, "")
    outcome = f"{session.name(0)} was interrupted in {operation}."
    try:
        with explained(operation):
            work()
        outcome = ""
    except ZeroshardError as error:
        outcome = f"{error} (on {session.name(0)}, in {operation})"
        raise
    finally:
        call_within(session.timeout, session.store.set, ended, outcome.encode(errors="replace"))
        session.wake_others()


def _await(session: Session, operation: str, began: str, ended: str) -> None:
    def has(key: str) -> bool:
        return call_within(session.timeout, session.store.check, [key])

    blocked_for = 0.0
    while True:
        done = session.woken()
        if has(ended):
            break
        start = time.monotonic()
        if has(began):
            session.wait(done, operation, [0])
        elif not session.wait_unless_peer_blocked(done, operation, _NO_MODEL, for_good=True):
            # The rest of a long wait was for a rank that was only slow.
            blocked_for += min(time.monotonic() - start, 1.0)
            if blocked_for > _SECONDS_ELSEWHERE and not has(began):
                raise ZeroshardError(
                    f"{session.name(session.rank)} is in {operation}, but {session.name(0)} has not called it with the "
                    f"same arguments. Call it alike on every rank, or on {session.name(0)} alone."
                )
    if outcome := call_within(session.timeout, session.store.get, ended):
        raise ZeroshardError(outcome.decode())
