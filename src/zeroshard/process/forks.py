"""What happens when a rank forks, as it does for a DataLoader's workers. See Note [Forks]."""

# Note [Forks]
# A child has its parent's descriptors, shared mappings and locks, and none of its other threads. At once it closes the
# descriptors by which others tell that the parent lives, makes the shared mappings private, and takes new locks. It
# never sends a message. A page of a private mapping still follows the parent until the child writes to it, so the child
# copies a bucket's pages when it first uses them, and is refused if the parent has changed the bucket by then.

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Owner = TypeVar("Owner")
_before: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_in_child: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_private: set[int] = set()


def call_before(owner: Owner, callback: Callable[[Owner], None]) -> None:
    """Call `callback(owner)` before each fork, for as long as the owner lives."""
    _listen()
    _before[owner] = callback


def call_in_child(owner: Owner, callback: Callable[[Owner], None]) -> None:
    """Call `callback(owner)` in each child that is forked while the owner lives."""
    _listen()
    _in_child[owner] = callback


def forget(owner: object) -> None:
    """Call back no more for this owner."""
    _before.pop(owner, None)
    _in_child.pop(owner, None)


def keep_private(descriptor: int) -> int:
    """No child will hold this open. Close it with `close`."""
    _listen()
    _private.add(descriptor)
    return descriptor


def close(descriptor: int) -> None:
    _private.discard(descriptor)
    os.close(descriptor)


@functools.cache
def _listen() -> None:
    os.register_at_fork(before=functools.partial(_call, _before), after_in_child=_start_child)


def _call(callbacks: weakref.WeakKeyDictionary[Any, Callable[[Any], None]]) -> None:
    for owner, callback in list(callbacks.items()):
        callback(owner)


def _start_child() -> None:
    if _private:
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in _private:
            os.dup2(nothing, descriptor, inheritable=False)  # the number stays taken, since its owner may yet close it
        os.close(nothing)
    _call(_in_child)
