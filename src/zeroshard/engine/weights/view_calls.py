"""How a call on a weight's view, or on a slice of one, runs. See Note [Views].

Most calls simply run. The rest are edits, uses of a view that is no longer bound, and the calls of a 16-bit pass that
need fp32.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from zeroshard import _compat
from zeroshard.engine import saved_weights
from zeroshard.engine.engine import engine_for
from zeroshard.engine.param import ParamState, state_of
from zeroshard.engine.weights.classes import (
    Intercepted,
    OverWeight,
    Rounded,
    UnshardedView,
    make_slice_of,
    parameter_for,
)
from zeroshard.engine.weights.functions import Use, in_place, operands, statistics_written, use_of
from zeroshard.engine.weights.upcast import Upcaster
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.sharded import ShardedParameter, ShardedTensor

Function = Callable[..., Any]
# The functions of ordinary layers, each with the position of its input. transformers' norms are `self.weight * hidden`.
_OF_LAYERS: dict[Function, int] = {
    **dict.fromkeys((F.linear, F.embedding, F.conv1d, F.conv2d, F.conv3d, torch.matmul, torch.Tensor.matmul), 0),
    **dict.fromkeys((F.layer_norm, F.rms_norm, F.group_norm, F.batch_norm), 0),
    **dict.fromkeys((torch.addmm, torch.Tensor.mul), 1),
}
_PLAIN_OPERANDS = {torch.Tensor, type(None), bool, int, float, str, tuple, list}


def call(func: Function, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a call that has reached `__torch_function__`. One rank alone may, unless the call edits a weight."""
    if func in _OF_LAYERS and _needs_no_rule(func, args, kwargs):
        try:
            with _compat.no_torch_function():
                return func(*args, **kwargs)
        except RuntimeError as error:
            if type(error) is not RuntimeError:  # a plain one may be about dtypes, which a rule mends
                raise
    elif use_of(func)[1] is Use.METADATA:
        with _compat.no_torch_function():
            return func(*args, **kwargs)
    return _call_by_rules(func, types, args, kwargs)


def _needs_no_rule(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Say whether a layer's call has an ordinary input and bound weights. Nearly all do, so this must be quick."""
    position = _OF_LAYERS[func]
    x = args[position] if position < len(args) else None
    if type(x) is not torch.Tensor or x.is_sparse:
        return False
    if func is F.batch_norm and type(args[1]) is UnshardedView:
        return False
    if func is F.embedding and x.is_cpu:  # its gradient may be made sparse
        return False
    is_resharded = False
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is UnshardedView:
            binding = value._binding
            if not binding.is_bound:
                return False
            is_resharded = binding.is_resharded
            if binding.is_rounded:
                if x.itemsize > 2 and not torch.is_autocast_enabled(binding.device_type):
                    return False
                if func is torch.Tensor.mul and x.ndim <= _compat.ndim_of(value):  # perhaps arithmetic on the weight
                    return False
        elif kind not in _PLAIN_OPERANDS:
            return False
    return not (is_resharded and saved_weights.users_hooks_are_active())


@_compat.never_compiled
def _call_by_rules(func: Function, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, use = use_of(func)
    if len(types) > 1 and not all(kind is torch.Tensor or issubclass(kind, Intercepted) for kind in types):
        return _beside_other_classes(func, types, args, kwargs)
    if use is Use.GRADIENT:
        args, kwargs = with_parameters_as_inputs(func, args, kwargs)
        has_others = any(isinstance(tensor, Intercepted) for tensor in operands(args, kwargs))
        with _compat.no_torch_function() if has_others else contextlib.nullcontext():
            return func(*args, **kwargs)

    tensors = operands(args, kwargs)
    views = [tensor for tensor in tensors if isinstance(tensor, OverWeight)]
    written = []
    if use is Use.EDIT or kwargs.get("out") is not None:
        written = operands((kwargs.get("out"), args[0] if use is Use.EDIT and args else None), {})
    if written or use is Use.ARRAY:
        with _compat.no_torch_function():
            if any(map(_must_edit_the_parameter, written)) or (use is Use.ARRAY and views):
                return _call_on_parameters(func, name, args, kwargs, views, written)
    if use is Use.ADDRESS:
        return _give_address(func, args, kwargs, views)
    for view in views:
        if not view._binding.is_bound and _is_outdated(view):
            args, kwargs = _compat.tree_map_only(OverWeight, _up_to_date, (args, kwargs))
            return _as_overridden(func, name, args)(*args, **kwargs)

    with _compat.no_torch_function():
        if use is Use.OFFSET:
            return _count_from_the_weight(func, name, args, kwargs)
        if use is Use.STATISTICS:
            for tensor in statistics_written(func, args, kwargs):
                _expect_write(tensor, is_certain=True)
        if func is F.embedding:
            kwargs = _with_sparse_gradient(args, kwargs)
        if views and views[0]._binding.is_resharded and saved_weights.users_hooks_are_active():
            with _saving_by_place(views[0]):
                return _with_slices(_compute(func, name, args, kwargs, tensors, views, written), views)
        return _with_slices(_compute(func, name, args, kwargs, tensors, views, written), views)


Intercepted.rules = staticmethod(call)  # type: ignore[assignment] # the classes need these rules, which need the classes


def _compute(
    func: Function,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tensors: list[torch.Tensor],
    views: list[OverWeight],
    written: list[torch.Tensor],
) -> Any:
    rounded: list[Intercepted] = [view for view in views if view._binding.is_rounded and view._start is not None]
    p = _state_of(rounded[0]) if rounded else None  # type: ignore[arg-type]
    upcaster = None
    if p is not None and engine_for(p).autocast_dtype is not None:
        upcaster = Upcaster(engine_for(p))
    for tensor in tensors:
        if isinstance(tensor, Rounded):
            rounded.append(tensor)
            upcaster = tensor._upcaster
    if upcaster is None:
        return func(*args, **kwargs)
    return upcaster.run(func, name, args, kwargs, tensors, rounded, written)


def _with_slices(result: Any, views: list[OverWeight]) -> Any:
    for tensor in result if isinstance(result, tuple | list) else (result,):
        if type(tensor) is torch.Tensor:
            for view in views:
                if _compat.is_alias_of(tensor, view):
                    make_slice_of(view, tensor)
                    break
    return result


def _state_of(view: OverWeight) -> ParamState | None:
    return state_of(view._param())


def _beside_other_classes(func: Function, types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A prepared parameter takes the call first, and hands it back with its view. Any other class gets plain ones."""
    if any(issubclass(kind, ShardedParameter) for kind in types):
        return NotImplemented

    def plain(tensor: Intercepted) -> torch.Tensor:
        if isinstance(tensor, OverWeight) and _is_outdated(tensor):
            return _on_its_parameter(tensor)
        with _compat.no_torch_function():
            return tensor.as_subclass(torch.Tensor)

    args, kwargs = _compat.tree_map_only(Intercepted, plain, (args, kwargs))
    return func(*args, **kwargs)


def beside_parameters(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the arguments of a call that a prepared parameter has taken, without the views that cannot serve it."""
    is_edit = in_place(name) or kwargs.get("out") is not None
    target = kwargs.get("out", args[0] if args else None)

    def for_use(tensor: Intercepted) -> torch.Tensor:
        if isinstance(tensor, OverWeight):
            if (is_edit and tensor._start is not None) or _is_outdated(tensor):
                tensor.written_back()
                return _on_its_parameter(tensor)
        elif isinstance(tensor, Rounded) and is_edit and isinstance(target, ShardedTensor):
            return tensor.exact_for(target)
        return tensor

    return _compat.tree_map_only(Intercepted, for_use, (args, kwargs))


def with_parameters_as_inputs(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the arguments of `autograd.grad` or `backward`. A weight may have had several views in one pass."""
    if func is torch.autograd.grad:
        args = (args[0], *_compat.tree_map_only(UnshardedView, parameter_for, args[1:]))
    if "inputs" in kwargs:
        kwargs = kwargs | {"inputs": _compat.tree_map_only(UnshardedView, parameter_for, kwargs["inputs"])}
    return args, kwargs


# A view that is no longer bound


def _is_outdated(view: OverWeight) -> bool:
    """Say whether a read must go to the parameter. Forward takes a whole weight anew, so that it is not held twice."""
    if view._binding.is_bound or view._param() is None:
        return False
    p = _state_of(view)
    if p is None or p.bucket.edits != view._binding.edits:
        return True
    return isinstance(view, UnshardedView) and engine_for(p).forward.computing(p)


def _as_overridden(func: Function, name: str, args: tuple[Any, ...]) -> Function:
    """A sharded tensor has methods of its own for what reaches its memory, such as `tolist` and `numpy`."""
    if args and isinstance(args[0], ShardedTensor) and func is getattr(torch.Tensor, name, None):
        return getattr(type(args[0]), name)
    return func


def _up_to_date(view: OverWeight) -> torch.Tensor:
    """For a call with an outdated view. Its master would not match another weight's 16 bits, so that goes along."""
    goes_along = view._binding.is_rounded and view._start is not None and not torch.is_grad_enabled()
    return _on_its_parameter(view) if goes_along or _is_outdated(view) else view


def _on_its_parameter(view: OverWeight) -> torch.Tensor:
    if view._start is None:
        raise _cannot_follow(view)
    return view.within(view._param())


def _cannot_follow(view: OverWeight) -> ZeroshardError:
    return ZeroshardError(
        f"A view of {getattr(_state_of(view), 'name', 'a weight')} in another dtype was kept after its module had run, "
        "and cannot follow a sharded weight. Take the view anew for each use."
    )


# Edits


def _must_edit_the_parameter(tensor: torch.Tensor) -> bool:
    """Only an edit of a bound view is written back, and in 16 bits that would lose its small changes."""
    if isinstance(tensor, ShardedTensor):  # such as a weight's `.data`, whose operands must have all their digits too
        return True
    if not isinstance(tensor, OverWeight) or tensor._param() is None:
        return False
    if tensor._start is None:
        if not tensor._binding.is_bound:
            raise _cannot_follow(tensor)
        return False
    needs_a_graph = tensor.requires_grad and torch.is_grad_enabled()  # which the parameter refuses, as a leaf
    return needs_a_graph or tensor._binding.is_rounded or not tensor._binding.is_bound


def _call_on_parameters(
    func: Function,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    views: list[OverWeight],
    written: list[torch.Tensor],
) -> Any:
    """Run the call on the sharded tensors that the views stand for. If it edits one, every rank must, and it blocks."""
    stand_ins: list[tuple[torch.Tensor, torch.Tensor]] = []
    target = written[0]._param() if written and isinstance(written[0], OverWeight) else next(iter(written), None)

    def sharded(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Rounded):
            return tensor.exact_for(target) if isinstance(target, ShardedTensor) else tensor.float()
        if not isinstance(tensor, OverWeight) or tensor._start is None:
            return tensor
        stand_ins.append((tensor.within(tensor._param()), tensor))
        return stand_ins[-1][0]

    with contextlib.ExitStack() as edits:
        for p in dict.fromkeys(filter(None, map(_state_of, views))):
            edits.enter_context(engine_for(p).forward.views[p.bucket].editing_parameter(p))
        args, kwargs = _compat.tree_map_only(Intercepted, sharded, (args, kwargs))
        result = _as_overridden(func, name, args)(*args, **kwargs)
    if isinstance(result, ShardedTensor):
        return next((view for stand_in, view in stand_ins if stand_in is result), result)
    return result


def _give_address(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], views: list[OverWeight]) -> Any:
    """A kernel will read the view's own memory, so that must be up to date. It may also write there."""
    with _compat.no_torch_function():
        for view in views:
            p = None if view._binding.is_bound else _state_of(view)
            if p is not None and p.bucket.resident:
                p.bucket.unshard()
            elif p is not None and p.bucket.edits != view._binding.edits:
                raise ZeroshardError(
                    f"A view of {p.name} was kept from before the last update, and its memory has the old values. "
                    "Take the weight anew in each forward pass before you ask for its address."
                )
            _expect_write(view, is_certain=False)
        return func(*args, **kwargs)


def _expect_write(tensor: object, is_certain: bool) -> None:
    """For a write that bumps no version, such as that of a norm's kernel to its statistics."""
    p = _state_of(tensor) if isinstance(tensor, OverWeight) and tensor._binding.is_bound else None
    if p is not None:
        views = engine_for(p).forward.views[p.bucket]
        views.unversioned.expect(p, views.tensors[p], is_certain)


# Calls that would show that the weight lies in a bucket, or that can be made leaner


def _count_from_the_weight(func: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `storage_offset` or `as_strided`, whose offsets count from the weight's first element."""
    view = args[0] if args else kwargs["input"]
    start = getattr(view, "_start", None) or 0
    if name == "storage_offset":
        return func(view) - start
    if len(args) > 3 and args[3] is not None:
        args = (*args[:3], args[3] + start)
    elif kwargs.get("storage_offset") is not None:
        kwargs = kwargs | {"storage_offset": kwargs["storage_offset"] + start}
    return _with_slices(func(*args, **kwargs), [view] if isinstance(view, OverWeight) else [])


def _with_sparse_gradient(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """For a large table on the CPU, where `sparse` then changes only the gradient's layout. See sparse_embedding.py."""
    p = _state_of(args[1]) if isinstance(args[1], UnshardedView) else None
    if p is None or not p.grad_may_be_sparse or kwargs["scale_grad_by_freq"] or _compat.in_transform():
        return kwargs
    return kwargs | {"sparse": True}


def _saving_by_place(view: OverWeight) -> contextlib.AbstractContextManager[Any]:
    p = _state_of(view)
    hooks = None if p is None else saved_weights.hooks_for(engine_for(p).scheduler)
    return hooks or contextlib.nullcontext()
