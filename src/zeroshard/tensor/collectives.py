"""The user's collectives on lists of sharded tensors, which would reach the backend with no memory, and crash it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zeroshard import _patches
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.sharded import ShardedTensor, whole

_READ_LISTS = ("scatter", "reduce_scatter")
_WRITE_LISTS = ("gather", "all_gather")


def watch() -> None:
    _patches.wrap_process_groups(_with_plain_lists, (*_READ_LISTS, *_WRITE_LISTS))


@contextlib.contextmanager
def _with_plain_lists(group: object, name: str, args: Sequence[Any]) -> Iterator[Callable[[Any], Any]]:
    """The outer lists are torch's own, and the inner ones the user's."""
    for lists in args:
        for index, tensors in enumerate(lists if type(lists) is list else ()):
            sharded = [each for each in tensors if isinstance(each, ShardedTensor)] if type(tensors) is list else []
            if sharded and name in _WRITE_LISTS:
                raise ZeroshardError(
                    f"{name}() cannot write to {sharded[0]._sharded_storage.name}, which is sharded. Gather into plain "
                    "tensors, and copy those."
                )
            if sharded:
                lists[index] = [whole(each) if isinstance(each, ShardedTensor) else each for each in tensors]
    yield lambda work: work
