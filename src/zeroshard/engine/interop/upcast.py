"""Lets 16-bit views of weights serve code that was written for fp32 weights. See Note [Upcasting]."""

# Note [Upcasting]
# Under plain autocast a weight is fp32, so code may turn autocast off around it, hand it to an operation that autocast
# does not cover, or compute its next value from it. Each such call gets the master's values in place of the 16-bit
# view. That is decided call by call, from the call's own operands, and nothing is remembered from pass to pass.

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine.interop.functions import may_give_a_view
from zeroshard.engine.interop.views import Intercepted, OverWeight, Rounded, widened
from zeroshard.engine.param import ParamState, state_of

# What a moving average, a constraint or a perturbation computes a weight's next value with.
_UPDATES = {
    *("add", "sub", "rsub", "mul", "div", "true_divide", "lerp", "addcmul", "addcdiv", "clone", "where"),
    *("clamp", "clip", "normalize", "renorm"),
    *(f"__{side}{name}__" for side in ("", "r") for name in ("add", "sub", "mul", "div", "truediv")),
}


class Upcaster:
    """One model's calls on 16-bit views. Its methods run within `_compat.no_torch_function`."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device.type
        self._dtype = dtype
        self._marked: list[weakref.ref[torch.Tensor]] = []
        self.is_training = False  # whether the outermost module of this pass is in training mode

    def end_pass(self) -> None:
        """Forward is over, and what it leaves in the user's hands must be plain."""
        while self._marked:
            tensor = self._marked.pop()()
            if isinstance(tensor, Rounded):
                del tensor.__dict__["_sources"], tensor.__dict__["_upcaster"]
                tensor.__class__ = torch.Tensor  # type: ignore[assignment]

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
        if self.updates_by_hand(name, tensors, rounded[0]):
            return self._with_wide(func, args, kwargs, rounded, widened)

        wants_fp32 = not torch.is_autocast_enabled(self._device) and self._meets_fp32(tensors, rounded, written)
        if wants_fp32 and not may_give_a_view(name):
            return self._with_wide(func, args, kwargs, rounded, _widened_if_matrix)
        if all(tensor.layout == torch.strided for tensor in tensors):  # a sparse product would fail only in backward
            try:
                result = func(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, ValueError):
                pass  # if the dtypes were not the cause, it raises again below
            else:
                if type(result) is not torch.Tensor or any(_compat.is_alias_of(result, each) for each in tensors[:1]):
                    return self._marked_if_view(result, tensors[0])
                if wants_fp32:
                    return self._with_wide(func, args, kwargs, rounded, _widened_if_matrix)
                if len(rounded) == len(tensors) or (name in _UPDATES and result.shape == rounded[0].shape):
                    self._mark(result, name, rounded)
                return result

        narrow = [each for each in tensors if each.dtype == self._dtype and all(each is not w for w in written)]
        with torch.autocast(self._device, enabled=False):
            return self._with_wide(func, args, kwargs, narrow, _widened_if_matrix)

    def updates_by_hand(self, name: str, tensors: list[torch.Tensor], weight: torch.Tensor) -> bool:
        """Whether a training pass is doing arithmetic on a weight under `no_grad`, with nothing larger than that.

        Evaluation and custom functions, such as a quantiser's, do the same to compute with the result. For them,
        reading the master would only be slow.
        """
        if name not in _UPDATES or not self.is_training or not _compat.in_no_grad_block():
            return False
        return all(each.ndim <= weight.ndim and each.numel() <= weight.numel() for each in tensors)

    def _meets_fp32(self, tensors: list[torch.Tensor], rounded: list[Intercepted], written: list[torch.Tensor]) -> bool:
        """With autocast off: whether forward makes this call with no 16-bit tensor of its own."""
        if written or not all(isinstance(each, Rounded) or each._binding.is_bound for each in rounded):  # type: ignore
            return False
        return sum(each.dtype == self._dtype for each in tensors) == sum(each.dtype == self._dtype for each in rounded)

    def _with_wide(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        narrow: list[Any],
        widen: Callable[[torch.Tensor], torch.Tensor],
    ) -> Any:
        def wide(tensor: torch.Tensor) -> torch.Tensor:
            return widen(tensor) if any(tensor is each for each in narrow) else tensor

        args, kwargs = _compat.tree_map_only(torch.Tensor, wide, (args, kwargs))
        result = func(*args, **kwargs)
        carried = [each for each in narrow if isinstance(each, Rounded)]
        if carried and type(result) is torch.Tensor and result.shape == carried[0].shape:
            self._mark(result, "", list(carried))
        return result

    def _marked_if_view(self, result: Any, first: torch.Tensor) -> Any:
        if isinstance(first, Rounded) and type(result) is torch.Tensor:
            self._mark(result, "", [first])
        return result

    def _mark(self, result: Any, name: str, rounded: list[Intercepted]) -> None:
        sources: set[ParamState | None] = set()
        if not name.endswith("_like") and not name.startswith("new_"):  # which take only the shape
            for each in rounded:
                sources |= {state_of(each._param())} if isinstance(each, OverWeight) else each._sources  # type: ignore
        if result.is_floating_point():
            result.__dict__.update(_sources=frozenset(filter(None, sources)), _upcaster=self)
            result.__class__ = Rounded
            self._marked.append(weakref.ref(result))


def _widened_if_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """A vector is in 16 bits only on an accelerator, in a layer that most models have in every block.

    Reading its master would stall the device at each, so it is only converted.
    """
    p = state_of(tensor._param()) if isinstance(tensor, OverWeight) else None
    return widened(tensor) if p is not None and len(p.shape) > 1 else torch.Tensor.float(tensor)
