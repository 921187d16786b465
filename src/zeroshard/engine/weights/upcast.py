"""Lets 16-bit views of weights serve code that was written for fp32 weights. See Note [Upcasting]."""

# Note [Upcasting]
# Under plain autocast a weight is fp32, so code may turn autocast off around it, or hand it to an operation that
# autocast does not cover. Each such call gets the master's values in place of the 16-bit view. That is decided call by
# call, from the call's own operands, and nothing is remembered from pass to pass.
#
# Forward may also compute a weight's next value from the weight, as a moving average does. In 16 bits that would round
# away every small update. Reading masters is slow, and most values that are computed from a weight are never written
# to one. So such a value only keeps its recipe, and is computed again from the masters if it is.

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine.engine import Engine
from zeroshard.engine.param import state_of
from zeroshard.engine.weights.classes import Intercepted, OverWeight, Rounded, widened
from zeroshard.engine.weights.functions import may_give_a_view
from zeroshard.engine.weights.recipes import Recipe

# What combines a weight, element by element, with tensors that are not weights.
_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "true_divide", "lerp", "addcmul", "addcdiv", "where", "clamp", "clip"),
    *("minimum", "maximum", "masked_fill", "clone"),
    *(f"__{side}{name}__" for side in ("", "r") for name in ("add", "sub", "mul", "div", "truediv")),
}


class Upcaster:
    """Makes calls on one model's 16-bit views. Its methods run within `_compat.no_torch_function`."""

    def __init__(self, engine: Engine) -> None:
        assert engine.autocast_dtype is not None
        self._device = engine.context.device.type
        self._dtype = engine.autocast_dtype
        self._is_training = engine.forward.is_in_training_mode
        self._after_pass = engine.forward.after_pass

    def run(
        self,
        func: Callable[..., Any],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        rounded: list[Intercepted],
        written: list[torch.Tensor],
    ) -> Any:
        """Make a call that edits no weight. `rounded` are those of its `tensors` that plain autocast has in fp32."""
        if name == "clone" and self.is_by_hand(name, tensors, rounded[0]) and isinstance(rounded[0], OverWeight):
            return widened(rounded[0])  # a backup, which must outlast an edit of the weight

        if name == "linear_cross_entropy" and torch.is_autocast_enabled(self._device):
            # Autocast has no rule for its chunked path. There an fp32 input, or a cast of the view, would read masters.
            hidden, weight, *rest = args
            if kwargs.get("linear_bias") is not None:
                kwargs = kwargs | {"linear_bias": kwargs["linear_bias"].to(self._dtype)}
            return func(hidden.to(self._dtype), weight.as_subclass(torch.Tensor), *rest, **kwargs)

        has_recipe = len(rounded) == len(tensors) or _is_arithmetic_on(name.removesuffix("_"), tensors, rounded[0])
        recipe = Recipe(func, name, args, kwargs) if has_recipe and written else None  # before its operand changes
        result = self._call(func, name, args, kwargs, tensors, rounded, written)
        if has_recipe and _is_a_new_value(result, rounded, written):
            recipe = recipe or Recipe(func, name, args, kwargs)
            result.__dict__.update(_recipe=recipe.of(result), _upcaster=self)
            result.__class__ = Rounded
            self._after_pass.append(functools.partial(_make_plain, weakref.ref(result)))
        return result

    def is_by_hand(self, name: str, tensors: list[torch.Tensor], weight: torch.Tensor) -> bool:
        """Say whether a training pass is doing arithmetic on a weight under `no_grad`, and so may be updating it."""
        return self._is_training and _compat.in_no_grad_block() and _is_arithmetic_on(name, tensors, weight)

    def _call(
        self,
        func: Callable[..., Any],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        rounded: list[Intercepted],
        written: list[torch.Tensor],
    ) -> Any:
        wants_fp32 = not torch.is_autocast_enabled(self._device) and not written and self._meets_fp32(tensors, rounded)
        if wants_fp32 and not may_give_a_view(name):
            return _call_with_wide(func, args, kwargs, rounded)
        if all(tensor.layout == torch.strided for tensor in tensors):  # a sparse product would fail only in backward
            try:
                result = func(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, ValueError):
                pass  # if the dtypes were not the cause, it raises again below
            else:
                if wants_fp32 and type(result) is torch.Tensor and not _compat.is_alias_of(result, tensors[0]):
                    return _call_with_wide(func, args, kwargs, rounded)  # it has made a copy after all
                return result

        narrow = [each for each in tensors if each.dtype == self._dtype and all(each is not w for w in written)]
        with torch.autocast(self._device, enabled=False):
            return _call_with_wide(func, args, kwargs, narrow)

    def _meets_fp32(self, tensors: list[torch.Tensor], rounded: list[Intercepted]) -> bool:
        """With autocast off: whether forward makes this call with no 16-bit tensor of its own."""
        if any(isinstance(each, OverWeight) and not each._binding.is_bound for each in rounded):
            return False  # as in a custom function's backward
        return sum(each.dtype == self._dtype for each in tensors) == sum(each.dtype == self._dtype for each in rounded)


def _make_plain(reference: weakref.ref[torch.Tensor]) -> None:
    """Take its recipe off a value, since what forward leaves in the user's hands must be plain."""
    tensor = reference()
    if isinstance(tensor, Rounded):
        del tensor.__dict__["_recipe"], tensor.__dict__["_upcaster"]
        tensor.__class__ = torch.Tensor  # type: ignore[assignment]


def _is_a_new_value(result: Any, rounded: list[Intercepted], written: list[torch.Tensor]) -> bool:
    """Say whether a call has computed floats, and has not given a view of a weight, or an operand as it was."""
    if type(result) is not torch.Tensor:
        return isinstance(result, Rounded) and bool(written)
    is_a_slice = any(isinstance(each, OverWeight) and _compat.is_alias_of(result, each) for each in rounded)
    return result.is_floating_point() and not is_a_slice


def _is_arithmetic_on(name: str, tensors: list[torch.Tensor], weight: torch.Tensor) -> bool:
    """An operand that is larger than the weight is an activation, and so is the result."""
    return name in _ARITHMETIC and all(each.ndim <= weight.ndim and each.numel() <= weight.numel() for each in tensors)


def _call_with_wide(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], narrow: list[Any]) -> Any:
    def wide(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.element_size() != 2 or all(tensor is not each for each in narrow):
            return tensor  # an fp8 or fp64 value has that dtype because forward asked for it
        # A vector is in 16 bits only on an accelerator, in a layer that most models have in every block. Reading its
        # master would stall the device at each, so it is only converted.
        p = state_of(tensor._param()) if isinstance(tensor, OverWeight) else None
        return widened(tensor) if p is not None and len(p.shape) > 1 else torch.Tensor.float(tensor)

    args, kwargs = _compat.tree_map_only(torch.Tensor, wide, (args, kwargs))
    return func(*args, **kwargs)
