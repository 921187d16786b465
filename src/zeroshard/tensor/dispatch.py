"""Chooses how an operation on a sharded tensor runs. Every operation is right by default; the common ones are fast."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from zeroshard import _compat, _patches
from zeroshard.errors import ZeroshardError
from zeroshard.tensor import norms, pointwise, scaling
from zeroshard.tensor.call import Call
from zeroshard.tensor.fallback import run_gathered
from zeroshard.tensor.sharded import ShardedParameter, ShardedTensor, covers

aten = torch.ops.aten
Rule = Callable[[Call], Any]
_MULTIPLY = (aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar, aten.mul_.Tensor, aten.mul_.Scalar)
_DIVIDE = (aten._foreach_div_.Tensor, aten._foreach_div_.Scalar, aten.div_.Tensor, aten.div_.Scalar)
_SHAPE_ONLY = {
    f"aten::{name}"
    for name in (
        *(f"new_{fill}" for fill in ("zeros", "ones", "full", "empty", "empty_strided")),
        *(f"{fill}_like" for fill in ("zeros", "ones", "full", "empty", "rand", "randn", "randint")),
    )
}


def dispatch(op: _compat.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op is aten.detach.default or op is aten.alias.default:
        return _alias(args[0], args[0])
    call = Call(op, args, kwargs)
    if call.storages_written:
        copies = call.storages_written[0].context.shared.copies
        if copies.entries and copies.settle():
            call = Call(op, args, kwargs)  # an operand from a state dict is a sharded tensor now
    for storage in call.storages_written:
        if storage.unsynced is not None and op not in (aten.zero_.default, aten._foreach_zero_.default):
            raise ZeroshardError(
                f"{storage.name} holds a part from under no_sync() that is not averaged yet, so {call.name} cannot "
                "edit it. Run the last backward pass outside no_sync()."
            )
        storage.unsynced = None
    if call.storages_written:
        for lone_edits in filter(None, {storage.context.lone_edits: None for storage in call.storages_written}):
            lone_edits.before_edit(call)
        return _rule(op)(call)
    with call.sharded[0]._sharded_storage.context.session.reading():
        return _rule(op)(call)


@functools.cache
def _rule(op: _compat.Op) -> Rule:
    special: dict[Any, Rule] = {
        aten.linalg_vector_norm.default: _norm,
        aten._foreach_norm.Scalar: _foreach_norm,
        **dict.fromkeys((*_MULTIPLY, *_DIVIDE), _scale),
        _compat.UNSCALE_OP: _unscale,
        aten.is_same_size.default: lambda call: call.args[0].shape == call.args[1].shape,
        aten.record_stream.default: lambda call: None,
    }
    if op in special:
        return special[op]
    if torch.Tag.inplace_view in op.tags:
        return _reshape_in_place
    if op.is_view and op not in _compat.CONJUGATING_VIEWS:  # a wrapper cannot carry their flags
        return _view
    if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return lambda call: op.decompose(*call.args, **call.kwargs)  # arrives whole under inference_mode
    if pointwise.takes_lists(op):
        return _foreach
    return _pointwise if pointwise.is_pointwise(op) else _general


def _alias(tensor: ShardedTensor, like: torch.Tensor) -> ShardedTensor:
    with torch.inference_mode(tensor.is_inference()):  # a view must be of its base's kind
        offset = int(like.storage_offset())
        alias = ShardedTensor.over(
            tensor._sharded_storage, like.shape, like.stride(), offset, like.dtype, tensor.device
        )
    if tensor._whole_copy is not None:
        alias._whole_copy = tensor._whole_copy
    return alias


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, ShardedTensor):
        return tensor
    flat = torch.empty(tensor._sharded_storage.numel, dtype=tensor._sharded_storage.shard.buffer.dtype, device="meta")
    return flat.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _view(call: Call) -> Any:
    if call.op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return call.op.decompose(*call.args, **call.kwargs)
    args, kwargs = call.map(_on_meta)
    return _compat.tree_map_only(torch.Tensor, functools.partial(_alias, call.args[0]), call.op(*args, **kwargs))


def _reshape_in_place(call: Call) -> Any:
    if isinstance(call.args[0], ShardedParameter) or call.name.startswith(("resize", "set_")):
        raise ZeroshardError(
            f"{call.name} would change the shape or the memory of {call.sharded[0]._sharded_storage.name}, "
            "which is sharded. "
            "Do it before prepare(), or use `.copy_()` to change the values."
        )
    call.args[0]._entire = False
    _compat.edit_geometry(call.op, call.args, call.kwargs)
    return call.args[0]


def _general(call: Call) -> Any:
    if _compat.schema_of(call.op).name not in _SHAPE_ONLY:
        return run_gathered(call)
    like = call.args[0]
    blank = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    return call.op(blank, *call.args[1:], **call.kwargs)


def _pointwise(call: Call) -> Any:
    local = pointwise.Local.of(call)
    return _general(call) if local is None else pointwise.run_one(local)


def _foreach(call: Call) -> Any:
    columns = call.columns()
    locals_ = [pointwise.Local.of(column) for column in columns]
    if all(locals_) and not any(argument.name == "scalars" for argument in _compat.schema_of(call.op).arguments):
        result = pointwise.run_many(call, locals_)  # type: ignore[arg-type]
    else:
        results = [
            run_gathered(column) if local is None else pointwise.run_many(column, [local])
            for column, local in zip(columns, locals_, strict=True)
        ]
        result = None if call.written else [outputs[0] for outputs in results]
    torch.autograd.graph.increment_version([tensor for tensor in call.written if isinstance(tensor, ShardedTensor)])
    return result


def _scale(call: Call) -> Any:
    """Multiply or divide by one number, as clipping does. For gradients that is only noted: see scaling.py."""
    target, number = call.args
    is_list = isinstance(target, list | tuple)
    tensors = target if is_list else [target]
    if not scaling.scale(tensors, number, call.name, divide=call.op in _DIVIDE):
        return _foreach(call) if is_list else _pointwise(call)
    if not is_list:
        return target
    torch.autograd.graph.increment_version(tensors)
    return None


def _unscale(call: Call) -> None:
    """Run GradScaler's unscaling and check. A non-finite value in any rank's shard counts for all."""
    _, found, inverse = call.args
    shards = [tensor._sharded_storage.shard for tensor in call.sharded]
    known = [shard.norm for shard in shards]
    context = call.sharded[0]._sharded_storage.context
    join = context.shared.join
    if join is not None and join.has_followers and context.region is None:
        join.before_unscaling([tensor._sharded_storage for tensor in call.sharded], float(inverse))
    _foreach(call)
    if all(map(covers, call.sharded)):
        scaling.keep_norms(shards, known, float(inverse) if inverse.is_cpu else inverse)
    overflowed = context.session.agree("GradScaler's unscale_()", bool(found), max)
    found.fill_(float(context.agree_across_the_model("GradScaler's unscale_()", overflowed, max)))


def _with_defaults(call: Call, *defaults: Any) -> list[Any]:
    """Return the positional arguments, of which all but the first have defaults."""
    return [*call.args, *defaults[len(call.args) - 1 :]]


def _norm(call: Call) -> Any:
    tensor, order, dim, keepdim = _with_defaults(call, 2, None, False)
    if keepdim or not covers(tensor) or (dim and len({axis % max(1, tensor.ndim) for axis in dim}) < tensor.ndim):
        return run_gathered(call)
    measure = norms.norms
    if _patches.running.clipping:
        model_parallel = tensor._sharded_storage.context.model_parallel
        if model_parallel is not None and model_parallel.stage_groups:
            raise ZeroshardError("To clip across stages, use `optimizer.clip_grad_norm`, or drop `foreach=False`.")
        measure = norms.of_whole_parameters
    return _as_tensors(measure([tensor], float(order)), tensor, call.kwargs.get("dtype"))[0]


def _foreach_norm(call: Call) -> Any:
    """Take the norm of each tensor of a list. `clip_grad_norm_` does so with the gradients, whose norms are known."""
    tensors, order, dtype = _with_defaults(call, 2, call.kwargs.get("dtype"))
    if _patches.running.clipping:
        values = norms.for_clipping(tensors, float(order), call.sharded[0]._sharded_storage.context)
    else:
        values = norms.norms(tensors, float(order))
    if len({(tensor.dtype, tensor.is_cpu) for tensor in tensors}) == 1:
        return _as_tensors(values, tensors[0], dtype)
    return [_as_tensors([value], tensor, dtype)[0] for value, tensor in zip(values, tensors, strict=True)]


def _as_tensors(
    values: list[torch.Tensor | float], like: torch.Tensor, dtype: torch.dtype | None
) -> list[torch.Tensor]:
    return [norm.data for norm in norms.stack(values, like.device).to((dtype or like.dtype).to_real()).unbind()]
