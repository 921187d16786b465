"""What any operation can fall back on: gather, run, and write back what changed."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.comm.stack import users_frame
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.tensor.backing import Backing, editing
from zeroshard.tensor.sharded import ShardedTensor, extent, view_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_LISTS = (list, tuple)
_EVERY_STEP = 3  # steps in a row
_gathers: dict[tuple[str, int], tuple[int, int]] = {}  # by line: the last step on which it gathered, and the streak


class Call:
    """An operation and its arguments."""

    def __init__(self, op: _compat.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.leaves = _flatten([*args, *kwargs.values()])
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.sharded = [tensor for tensor in self.tensors if isinstance(tensor, ShardedTensor)]
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(op)]
        self.written = [leaf for leaf in _flatten(written) if isinstance(leaf, torch.Tensor)]

    @property
    def name(self) -> str:
        return self.op._schema.name.partition("::")[2] + "()"

    @property
    def backings_written(self) -> list[Backing]:
        return [tensor._backing for tensor in self.written if isinstance(tensor, ShardedTensor)]

    def map(self, change: Callable[[torch.Tensor], Any]) -> Arguments:
        return tuple(_mapped(change, self.args)), {name: _mapped(change, value) for name, value in self.kwargs.items()}

    def returned(self) -> Any:
        """What an in-place or `out=` operation returns: the tensors that it wrote."""
        count = len(self.op._schema.returns)
        return None if count == 0 else self.written[0] if count == 1 else tuple(self.written)

    def columns(self) -> list[Call]:
        """A `_foreach_` call as one call for each tensor of its first list."""
        names = [argument.name for argument in self.op._schema.arguments]

        def column(name: str, value: Any, index: int) -> Any:
            if name == "scalars" or (isinstance(value, list | tuple) and value):
                return value[index : index + 1]
            return value

        return [
            Call(self.op, tuple(column(*pair, index) for pair in zip(names, self.args, strict=False)), self.kwargs)
            for index in range(len(self.args[0]))
        ]

    @staticmethod
    def joined(columns: Sequence[Arguments]) -> Arguments:
        rows = zip(*(args for args, _ in columns), strict=True)
        args = tuple([item for items in row for item in items] if isinstance(row[0], list) else row[0] for row in rows)
        return args, columns[0][1]


def _mapped(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Not a closure: one that calls itself is a cycle, and would keep gathered tensors until Python collects it."""
    if isinstance(value, _LISTS):
        return [_mapped(change, item) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def _flatten(values: Sequence[Any]) -> list[Any]:
    leaves = []
    for value in values:
        if isinstance(value, _LISTS):
            leaves += _flatten(value)
        else:
            leaves.append(value)
    return leaves


@functools.cache
def _written_arguments(op: _compat.Op) -> list[tuple[int, str]]:
    arguments = op._schema.arguments
    if op.namespace == "c10d":  # their schemas do not say
        return [(0, arguments[0].name)] if op._schema.name.endswith("_") else []
    return [(at, arg.name) for at, arg in enumerate(arguments) if arg.alias_info and arg.alias_info.is_write]


def read(tensor: ShardedTensor) -> torch.Tensor:
    """The tensor's values, which the caller must not change."""
    start, stop = extent(tensor)
    return view_of(tensor, _gather(tensor._backing, start, stop, tensor.device, copy=False), start)


def run_gathered(call: Call) -> Any:
    written = dict.fromkeys(call.backings_written)
    spans: dict[Backing, tuple[int, int]] = {}
    for tensor in call.sharded:
        start, stop = extent(tensor)
        low, high = spans.get(tensor._backing, (start, stop))
        spans[tensor._backing] = min(low, start), max(high, stop)
    devices = {tensor._backing: tensor.device for tensor in call.sharded}
    flats = {each: _gather(each, *span, devices[each], copy=each in written) for each, span in spans.items()}
    originals: dict[int, torch.Tensor] = {}

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        view = view_of(tensor, flats[tensor._backing], spans[tensor._backing][0])
        originals[id(view)] = tensor
        return view

    args, kwargs = call.map(plain)
    result = call.op(*args, **kwargs)
    if call.op.namespace == "c10d":
        for work in _flatten([result]):
            if isinstance(work, torch.ScriptObject):
                _compat.wait_for_collective(work)
    if not written:
        return result
    _refuse_resizing(call, _flatten([*args, *kwargs.values()]), originals)
    with editing(list(written), call.name, [flats[backing] for backing in written]):
        for backing in written:
            backing.scatter(spans[backing][0], flats[backing])
    return _compat.tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _refuse_resizing(call: Call, leaves: list[Any], originals: dict[int, torch.Tensor]) -> None:
    for leaf in leaves:
        original: Any = originals.get(id(leaf))
        if original is not None and original.shape != leaf.shape:
            raise ZeroshardError(f"{call.name} would resize {original._backing.name}, which is sharded. Drop `out=`.")


def _gather(backing: Backing, start: int, stop: int, device: torch.device, copy: bool) -> torch.Tensor:
    if stop - start == backing.numel > 1 and backing.home.region is None and not _compat.in_backward():
        _note_gather(backing)
    return backing.gather(start, stop, copy, device)


def _note_gather(backing: Backing) -> None:
    """Warn, once, of a line that gathers a whole tensor on every step."""
    if backing.home.mesh.shards == 1 or backing.at_hand() is not None:
        return
    frame = users_frame(sys._getframe())
    if frame is None:
        return
    line, step = (frame.f_code.co_filename, frame.f_lineno), backing.home.session.steps
    last, streak = _gathers.get(line, (step - 1, 0))
    if last == step or streak >= _EVERY_STEP:
        return
    streak = streak + 1 if last == step - 1 else 1
    _gathers[line] = step, streak
    if streak == _EVERY_STEP:
        warnings.warn_explicit(
            f"{line[0]}:{line[1]} gathers the whole of {backing.name} on every step. The result is right, but it is "
            "faster to use the weight inside the model's forward, where it is gathered anyway; or to use norms and "
            "in-place operations between sharded tensors, such as `p.add_(p.grad, alpha=x)`, which gather nothing. "
            "For a moving average, prepare() the copy too.",
            ZeroshardWarning,
            *line,
        )
