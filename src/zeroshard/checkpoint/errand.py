"""Work that the first rank does for all, whether or not the others come to wait for it.

It cannot be a meeting, since the first rank may be alone. So it leaves word in the store, for whoever comes.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future

from zeroshard.checkpoint.files import checksum
from zeroshard.checkpoint.team import explained
from zeroshard.comm.session import Session
from zeroshard.errors import ZeroshardError

_PATIENCE = 3.0  # seconds for which other ranks may be held up elsewhere, before the first rank has begun
_NO_MODEL = -1
_calls: weakref.WeakKeyDictionary[Session, Counter[str]] = weakref.WeakKeyDictionary()


def errand(session: Session, doing: str, arguments: str, work: Callable[[], None]) -> None:
    """Run `work` on the first rank. On another, wait for the first rank's call with the same `arguments`."""
    watch = session.watch
    if watch is None:
        with explained(doing):
            work()
        return
    calls = _calls.setdefault(session, Counter())
    name = f"errand/{session.meetings}/{checksum(ascii(arguments).encode())}"
    calls[name] += 1
    began, ended = (f"{name}/{calls[name]}/{event}" for event in ("began", "ended"))
    if session.rank != 0:
        _await(session, doing, began, ended)
        return
    session.store.set(began, "")
    outcome = f"{session.name(0)} was interrupted in {doing}."
    try:
        with explained(doing):
            work()
        outcome = ""
    except ZeroshardError as error:
        outcome = f"{error} (on {session.name(0)}, in {doing})"
        raise
    finally:
        session.store.set(ended, outcome.encode(errors="replace"))  # type: ignore[arg-type]
        watch.tell_all("errand")


def _await(session: Session, doing: str, began: str, ended: str) -> None:
    assert session.watch is not None
    store, held_up = session.store, 0.0
    while True:
        word: Future[None] = Future()
        session.watch.mailbox.on("errand", functools.partial(_hear, word))
        if store.check([ended]):
            break
        start = time.monotonic()
        if store.check([began]):
            session.wait(word, doing, [0])
        elif not session.wait_while_useful(word, doing, _NO_MODEL):
            held_up += min(time.monotonic() - start, 1.0)  # the rest of a long wait was for a rank that was only slow
            if held_up > _PATIENCE and not store.check([began]):
                raise ZeroshardError(
                    f"{session.name(session.rank)} is in {doing}, but {session.name(0)} has not called it with the "
                    f"same arguments. Call it alike on every rank, or on {session.name(0)} alone."
                )
    if outcome := store.get(ended):
        raise ZeroshardError(outcome.decode())


def _hear(word: Future[None], sender: int) -> None:
    if not word.done():
        word.set_result(None)
