"""A use of a prepared parameter itself, where forward would find a view: by `parameters()`, or in a tied head.

Within forward, the operation or the custom function gets the parameter's view instead. Anywhere else, the rules in
tensor/ apply.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine import saved_weights
from zeroshard.engine.bucket import BucketState
from zeroshard.engine.engine import engine_for
from zeroshard.engine.interop import fused, unaveraged
from zeroshard.engine.param import ParamState, state_of
from zeroshard.engine.weights import view_calls
from zeroshard.engine.weights.classes import Intercepted, UnshardedView, as_new_data, equal_to_itself
from zeroshard.engine.weights.functions import converts_module, has_a_dtensor, in_place, name_of, operands, uses_values
from zeroshard.tensor.sharded import ShardedParameter


class PreparedParameter(ShardedParameter):
    """What `prepare` turns a parameter into."""

    _param_state: weakref.ref[ParamState]

    __hash__ = ShardedParameter.__hash__

    def _as_gradient(self, value: torch.Tensor) -> torch.Tensor:
        p = state_of(self)
        return value if p is None else unaveraged.as_gradient(p, value)

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        with _compat.no_torch_function():
            ShardedParameter.data.fset(self, as_new_data(self, values))  # type: ignore[attr-defined]

    def __eq__(self, other: object) -> Any:
        is_own_view = isinstance(other, UnshardedView) and other._param() is self
        return equal_to_itself(other) if is_own_view else super().__eq__(other)  # type: ignore[arg-type]

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        if len(types) > 1 and has_a_dtensor(types):
            return NotImplemented
        with _compat.no_torch_function():
            name = name_of(func)
            if uses_values(func, name):
                return _use_values(func, name, args, kwargs or {})
            return _use_metadata(func, name, args, kwargs or {})


def _use_metadata(func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in ("requires_grad_", "__set__"):
        p = state_of(args[0])
        if p is not None and p.bucket.state is BucketState.BOUND:
            engine_for(p).forward.invalidate(p.param)
    if name == "dtype":
        p = state_of(args[0])
        if p is not None and engine_for(p).forward.computing(p):
            return p.bucket.compute_dtype
    if func is torch.autograd.grad or name == "backward":
        args, kwargs = view_calls.with_parameters_as_inputs(func, args, kwargs)
    result = func(*args, **kwargs)
    return _in_parameters_dtypes(result, args[1]) if func is torch.autograd.grad else result


def _use_values(func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = operands(args, kwargs)
    used = [p for p in dict.fromkeys(map(state_of, tensors)) if p is not None]
    if any(isinstance(tensor, Intercepted) for tensor in tensors):
        args, kwargs = view_calls.beside_parameters(name, args, kwargs)
    if kwargs.get("out") is not None or in_place(name) or converts_module(name):
        with contextlib.ExitStack() as edits:
            for p in used:
                if p.bucket.state is BucketState.BOUND:
                    edits.enter_context(engine_for(p).forward.views[p.bucket].editing_parameter(p))
            return func(*args, **kwargs)

    computing = [p for p in used if engine_for(p).forward.computing(p)]
    if computing:
        with _views_for(computing, (args, kwargs)) as (args, kwargs):
            return view_calls.call(func, (), args, kwargs)
    if name == "linear_cross_entropy":
        args, kwargs = fused.with_whole_copies(used, (args, kwargs))
    with _autocast_for_16_bit_operands(used, tensors):
        return func(*args, **kwargs)


def apply_custom_function(apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `Function.apply` with a prepared parameter among its arguments. No `__torch_function__` sees that call."""
    used = [p for p in dict.fromkeys(map(state_of, args)) if p is not None and p.dtensor is None]
    # One that is given a function to run is a checkpoint. It keeps the parameters, and a view would keep its bucket.
    if not used or any(map(callable, args)) or not _compat.has_torch_function_on():
        return apply(*args, **kwargs)
    computing = [p for p in used if engine_for(p).forward.computing(p)]
    if computing:
        with _views_for(computing, args) as args:
            return apply(*args, **kwargs)
    if _compat.in_backward() or any(p.bucket.context.region is not None for p in used):
        return apply(*args, **kwargs)
    return fused.run_custom_function(used, functools.partial(apply, *args, **kwargs))


def _autocast_for_16_bit_operands(used: Sequence[ParamState], tensors: Sequence[torch.Tensor]) -> Any:
    """Outside forward, a master would not multiply with the 16-bit tensors that its weight was meant for."""
    for p in used:
        dtype = engine_for(p).autocast_dtype
        if p.param.dtype != dtype and any(tensor.dtype == dtype for tensor in tensors):
            return torch.autocast(p.param.device.type, dtype, cache_enabled=False)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _views_for(param_states: Sequence[ParamState], arguments: Any) -> Iterator[Any]:
    """Run one operation as if it were a unit of its own. It gives the arguments, with views for one model's weights."""
    forward = engine_for(param_states[0]).forward
    param_states = [p for p in param_states if engine_for(p).forward is forward]
    needed = list(dict.fromkeys(forward.views[p.bucket] for p in param_states))
    for views in needed:
        views.bucket.pins += 1
    try:
        for views in needed:
            forward.bind(views, even_if_replaced=True)
        view_of = {p.param: forward.views[p.bucket].tensors[p] for p in param_states}
        saving = (
            saved_weights.hooks_for(forward.scheduler) if forward.scheduler.reshards and not forward.running else None
        )
        with saving or contextlib.nullcontext():
            yield _compat.tree_map_only(PreparedParameter, lambda param: view_of.get(param, param), arguments)
    finally:
        for views in needed:
            views.bucket.pins -= 1
        if not forward.running:
            forward.unbind_if_idle()


def _in_parameters_dtypes(
    grads: Sequence[torch.Tensor | None], inputs: Sequence[Any]
) -> tuple[torch.Tensor | None, ...]:
    """Gradients travel in 16 bits, but `autograd.grad` owes each in its parameter's dtype."""
    pairs = zip(grads, inputs, strict=True)
    return tuple(grad.to(leaf.dtype) if grad is not None and state_of(leaf) else grad for grad, leaf in pairs)
