"""The user's own collectives and messages, where they touch a sharded tensor. See Note [Sources and receivers]."""

# Note [Sources and receivers]
# What a call only sends is a read, which one rank may make alone: a broadcast's source cannot know whether its
# receivers are sharded too, so it never waits for them in an agreement. What a call receives is an edit, which every
# rank must make. Scripts also broadcast each weight over the model's own ranks, to make the copies equal. There is only
# one copy, so each receiver gets the very bits that it has. All of them see that, and none makes an edit.

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import _compat, _patches
from zeroshard.comm.control.session import Session
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.sharded import ShardedTensor, whole

NAMESPACES = ("c10d", "_c10d_functional")
_READ_LISTS = ("scatter", "reduce_scatter")
_WRITE_LISTS = ("gather", "all_gather")
_RECEIVES = ("recv", "recv_anysource")
# For each operator that writes on only some of its ranks: the positions of its group and of its root, and whether the
# root is the one that receives.
_ROOTED = {
    "c10d::broadcast_": (1, 2, False),
    "c10d::reduce_": (1, 3, True),
    "_c10d_functional::broadcast_": (2, 1, False),
}


def watch() -> None:
    """From now on, find the sharded tensors that the dispatcher would miss, and on which the backend would crash."""
    _patches.wrap_process_groups(_with_plain_lists, (*_READ_LISTS, *_WRITE_LISTS))
    _patches.wrap_process_groups(_with_plain_inbox, _RECEIVES)


# Operators, which reach us through the dispatcher


def is_rooted(op: _compat.Op) -> bool:
    """Say whether some ranks of the call only send."""
    return _compat.schema_of(op).name in _ROOTED


def received(op: _compat.Op, args: Sequence[Any], declared: list[Any]) -> list[Any]:
    """Return the arguments that the call writes on this rank. `declared` are those that its schema names."""
    name = _compat.schema_of(op).name
    if name == "_c10d_functional::irecv":
        _refuse_receiving(args[:1], "a functional irecv")
    elif name == "_c10d_functional::batch_p2p_ops":
        _refuse_receiving([each for kind, each in zip(args[0], args[3], strict=True) if kind == "irecv"], "a batch")
    elif name in _ROOTED:
        group_at, root_at, root_receives = _ROOTED[name]
        if (_group(args[group_at]).rank() == args[root_at]) != root_receives:
            return []
    if op.namespace == "c10d" and name.endswith("_"):  # their schemas name none
        return [args[0]]
    return declared


def wait_until_received(op: _compat.Op, results: Iterable[Any]) -> None:
    """Block until the call's outputs can be used. On an accelerator only the current stream waits."""
    for result in results:
        if isinstance(result, torch.ScriptObject):
            _compat.wait_for_collective(result)
        elif op.namespace != "c10d":
            _compat.wait_for_functional(result)


def keep_until_launched(session: Session, tensors: Iterable[torch.Tensor]) -> None:
    """Keep what a call sends. A backend does that itself, except within a batch, which it launches only at the end."""
    if _compat.is_batching_collectives():
        held = list(tensors)
        session.pending[id(held)] = functools.partial(_let_go, session, held)


def _let_go(session: Session, held: list[torch.Tensor]) -> None:
    if not _compat.is_batching_collectives():
        session.pending.pop(id(held), None)


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    ours, theirs = (each.contiguous().view(-1).view(torch.uint8) for each in (one, other))
    return not ours.ne(theirs).any().item()


def _group(argument: Any) -> Any:
    if isinstance(argument, torch.ScriptObject):
        return dist.ProcessGroup.unbox(argument)  # type: ignore[attr-defined]
    return _compat.find_group(argument) if isinstance(argument, str) else argument


def _refuse_receiving(tensors: Iterable[Any], call: str) -> None:
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor):
            raise ZeroshardError(
                f"{tensor._sharded_storage.name} is sharded, so {call} cannot receive into it. Receive into a plain "
                "tensor, and copy that on every rank."
            )


# Methods of a process group


@contextlib.contextmanager
def _with_plain_lists(group: object, name: str, args: Sequence[Any]) -> Iterator[Callable[[Any], Any]]:
    """The dispatcher does not look into lists of lists. The outer lists are torch's own, and the inner the user's."""
    for lists in args:
        for index, tensors in enumerate(lists if type(lists) is list else ()):
            if type(tensors) is not list:
                continue
            if name in _WRITE_LISTS:
                _refuse_receiving(tensors, f"{name}()")
            elif any(isinstance(each, ShardedTensor) for each in tensors):
                lists[index] = [whole(each) if isinstance(each, ShardedTensor) else each for each in tensors]
    yield lambda work: work


@contextlib.contextmanager
def _with_plain_inbox(group: object, name: str, args: Sequence[Any]) -> Iterator[Callable[[Any], Any]]:
    """A receive must not block, since its rank may have yet to send what the other side waits for."""
    tensors = args[0] if args else []
    if not (tensors and isinstance(tensors[0], ShardedTensor)):
        yield lambda work: work
        return
    if _compat.is_batching_collectives():  # whose caller never gets this receive's own work
        _refuse_receiving(tensors, "batch_isend_irecv()")
    target = tensors[0].data
    tensors[0] = inbox = torch.empty_like(target)
    yield lambda work: _Receiving(work, inbox, target)


class _Receiving(dist.Work):
    """A receive into a sharded tensor. The edit is made when the caller learns that the values have come."""

    def __init__(self, work: dist.Work, inbox: torch.Tensor, target: Any) -> None:
        super().__init__()
        self._work = work
        self._inbox: torch.Tensor | None = inbox
        self._target = target

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if self._inbox is not None:
            self._work.wait(*args, **kwargs)
            inbox, self._inbox = self._inbox, None
            if not same_bits(inbox, whole(self._target)):
                self._target.copy_(inbox)
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed() and self.wait()

    def _source_rank(self) -> int:
        return _compat.source_rank(self._work)
