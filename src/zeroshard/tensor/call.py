"""One call of an operator that involves a sharded tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.tensor import collectives
from zeroshard.tensor.sharded import ShardedTensor
from zeroshard.tensor.storage import ShardedStorage

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_LISTS = (list, tuple)


class Call:
    """An operation and its arguments."""

    def __init__(self, op: _compat.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.leaves = flatten([*args, *kwargs.values()])
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.sharded = [tensor for tensor in self.tensors if isinstance(tensor, ShardedTensor)]
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(op)]
        if op.namespace in collectives.NAMESPACES:
            written = collectives.received(op, args, written)
        self.written = [leaf for leaf in flatten(written) if isinstance(leaf, torch.Tensor)]

    @property
    def name(self) -> str:
        return _compat.schema_of(self.op).name.partition("::")[2] + "()"

    @functools.cached_property
    def storages_written(self) -> list[ShardedStorage]:
        return [tensor._sharded_storage for tensor in self.written if isinstance(tensor, ShardedTensor)]

    def map(self, change: Callable[[torch.Tensor], Any]) -> Arguments:
        return tuple(_mapped(change, self.args)), {name: _mapped(change, value) for name, value in self.kwargs.items()}

    def returned(self) -> Any:
        """What an in-place or `out=` operation returns: the tensors that it wrote."""
        count = len(_compat.schema_of(self.op).returns)
        return None if count == 0 else self.written[0] if count == 1 else tuple(self.written)

    def columns(self) -> list[Call]:
        """A `_foreach_` call as one call for each tensor of its first list."""
        names = [argument.name for argument in _compat.schema_of(self.op).arguments]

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


def flatten(values: Sequence[Any]) -> list[Any]:
    leaves = []
    for value in values:
        if isinstance(value, _LISTS):
            leaves += flatten(value)
        else:
            leaves.append(value)
    return leaves


@functools.cache
def _written_arguments(op: _compat.Op) -> list[tuple[int, str]]:
    arguments = _compat.schema_of(op).arguments
    return [(at, arg.name) for at, arg in enumerate(arguments) if arg.alias_info and arg.alias_info.is_write]
