"""Operations that treat each element alone, and so can run on each rank's shard."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.memory.buffer import Tier
from zeroshard.tensor.call import Call
from zeroshard.tensor.fallback import read
from zeroshard.tensor.sharded import ShardedTensor, covers, flatten_like
from zeroshard.tensor.storage import ShardedStorage, editing

_ALSO_POINTWISE = {"copy_", "fill_", "zero_", "clone", "_to_copy", "masked_fill_", "masked_fill", "nan_to_num_"} | {
    f"{fill}_like" for fill in ("zeros", "ones", "full", "empty")
}
_FUSED = ("_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_non_finite_check_and_unscale_")
_NOT_POINTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")


@functools.cache
def takes_lists(op: _compat.Op) -> bool:
    return op.namespace == "aten" and is_listwise(_compat.schema_of(op).name.partition("::")[2])


def is_listwise(name: str) -> bool:
    """Whether the operation of this name takes lists of tensors, and treats each element alone."""
    return name.startswith(("_foreach_", *_FUSED)) and name not in _NOT_POINTWISE


@functools.cache
def is_pointwise(op: _compat.Op) -> bool:
    name = _compat.schema_of(op).name.partition("::")[2]
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    # Only some in-place variants carry the tag of their functional twin.
    twin = getattr(getattr(torch.ops.aten, name.rstrip("_"), None), _compat.overload_name(op), op)
    tagged = torch.Tag.pointwise in (*op.tags, *twin.tags) and torch.Tag.nondeterministic_seeded not in twin.tags
    gives_tensor = any(
        isinstance(result.type, torch.TensorType) for result in _compat.schema_of(op).returns
    )  # `equal` does not
    return name in _ALSO_POINTWISE or takes_lists(op) or (tagged and gives_tensor)


class Local:
    """One call, whose tensors all line up with the shard of `anchor`."""

    def __init__(self, call: Call, anchor: ShardedTensor) -> None:
        self.call = call
        self.anchor = anchor
        self.operands: list[Any] = []  # what the ranks must agree on
        self._loaded: dict[int, torch.Tensor] = {}
        self._parts = {id(tensor): self._part(tensor) for tensor in call.tensors if not self._lines_up(tensor)}
        self.operands += [leaf for leaf in call.leaves if isinstance(leaf, int | float)]

    @classmethod
    def of(cls, call: Call) -> Local | None:
        """The call's local form, if it has one. See Note [SPMD regions]."""
        written = [tensor for tensor in call.written if isinstance(tensor, ShardedTensor) or tensor.ndim]
        anchor = written[0] if written else max(call.sharded, key=torch.Tensor.numel, default=None)
        if not isinstance(anchor, ShardedTensor) or not covers(anchor):
            return None
        if not anchor.ndim and len(written) < len(call.written):
            return None  # a scalar parameter's state stays whole, so every rank must compute it
        if not written and (anchor._sharded_storage.context.region is None or call.written):
            return None
        if call.kwargs.get("device", anchor.device) not in (anchor.device, None) or not _keeps_format(call):
            return None
        if not all(_same_layout(tensor, anchor) for tensor in written):
            return None
        if not all(_broadcasts_to(tensor, anchor) for tensor in call.tensors):
            return None
        return cls(call, anchor)

    def _lines_up(self, tensor: torch.Tensor) -> bool:
        return _same_layout(tensor, self.anchor)

    def _part(self, tensor: torch.Tensor) -> torch.Tensor:
        values = read(tensor) if isinstance(tensor, ShardedTensor) else tensor
        if not any(tensor is written for written in self.call.written):
            self.operands.append(values)
        if values.ndim == 0:
            return values
        return flatten_like(values, self.anchor)[slice(*self.anchor._sharded_storage.shard.span)]

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def local(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in self._parts:
                return self._parts[id(tensor)]
            storage = tensor._sharded_storage  # type: ignore[attr-defined]
            if id(storage) not in self._loaded:
                self._loaded[id(storage)] = storage.shard.read().to(tensor.device)
            return self._loaded[id(storage)]

        return self.call.map(local)

    def store(self) -> None:
        for tensor in self.call.written:
            if isinstance(tensor, ShardedTensor):
                tensor._sharded_storage.shard.write(self._loaded[id(tensor._sharded_storage)])
        self._loaded.clear()

    def wrap(self, values: torch.Tensor) -> ShardedTensor:
        anchor = self.anchor._sharded_storage
        storage = ShardedStorage.result(anchor.context, anchor.shard.split, values, anchor.name)
        return ShardedTensor.over(storage, self.anchor.shape, self.anchor.stride())


def run_one(local: Local) -> Any:
    call = local.call
    if not call.written:
        local.anchor._sharded_storage.context.note_operands(local.operands)
    with editing(call.storages_written, call.name, local.operands):
        args, kwargs = local.arguments()
        result = call.op(*args, **kwargs)
        local.store()
    return call.returned() if call.written else _compat.tree_map_only(torch.Tensor, local.wrap, result)


def run_many(call: Call, locals_: list[Local]) -> Any:
    """A `_foreach_` call, given the local form of each of its columns."""
    results: list[torch.Tensor] = []
    operands = [operand for local in locals_ for operand in local.operands]
    if not call.written:
        locals_[0].anchor._sharded_storage.context.note_operands(operands)
    with editing(call.storages_written, call.name, operands):
        for batch in _batches(locals_):
            args, kwargs = call.joined([local.arguments() for local in batch])
            outputs = call.op(*args, **kwargs)
            for local in batch:
                local.store()
            if outputs:
                results += [local.wrap(output) for local, output in zip(batch, outputs, strict=True)]
    return None if call.written else results


def _batches(locals_: list[Local]) -> Iterator[list[Local]]:
    """All at once if all is in the device's memory as it is; else one by one, so that never all is loaded."""
    buffers = [tensor._sharded_storage.shard.buffer for local in locals_ for tensor in local.call.sharded]
    if all(buffer.tier is Tier.DEVICE and buffer.tensor is not None for buffer in buffers):
        yield locals_
    else:
        for local in locals_:
            yield [local]


def _same_layout(tensor: torch.Tensor, anchor: ShardedTensor) -> bool:
    if tensor is anchor:
        return True
    if not isinstance(tensor, ShardedTensor) or tensor.shape != anchor.shape or not covers(tensor):
        return False
    ours = anchor._sharded_storage
    theirs = tensor._sharded_storage
    same_order = tensor.stride() == anchor.stride() or (tensor.is_contiguous() and anchor.is_contiguous())
    same_ranks = (ours.context.session, ours.context.mesh) == (theirs.context.session, theirs.context.mesh)
    return same_order and same_ranks and ours.shard.split == theirs.shard.split


def _broadcasts_to(tensor: torch.Tensor, anchor: torch.Tensor) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(anchor.shape), strict=False)
    return tensor.layout == torch.strided and tensor.ndim <= anchor.ndim and all(a in (1, b) for a, b in pairs)


def _keeps_format(call: Call) -> bool:
    return call.kwargs.get("memory_format") in (None, torch.preserve_format)
