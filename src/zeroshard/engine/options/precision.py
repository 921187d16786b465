"""Mixed precision in forward: autocast, outputs in fp32, and norm layers whose activations stay in 16 bits."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from zeroshard.engine import attachments
from zeroshard.engine.engine import Engine
from zeroshard.engine.extensions import Extension
from zeroshard.process.hardware import is_accelerator

_NORM_LAYERS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)


class MixedPrecision(Extension):
    """Runs the outermost unit under autocast, which the model may turn off within. Inputs themselves are never cast."""

    def __init__(self, engine: Engine, dtype: torch.dtype) -> None:
        self._device = engine.context.device
        self._dtype = dtype
        for module in engine.model.modules() if is_accelerator(self._device) else ():
            is_stock = any(isinstance(module, cls) and type(module).forward is cls.forward for cls in _NORM_LAYERS)
            if is_stock and "forward" not in vars(module):
                # A bound method, so that torch.compile makes one graph for all the blocks.
                attachments.attach(engine.undo, module, "forward", MethodType(_NormLayer.forward, module))

    def around_forward(self) -> torch.autocast | None:
        if autocast_is_on(self._device, self._dtype):
            return None
        return torch.autocast(self._device.type, self._dtype)

    def after_forward(self, output: Any) -> Any:
        """Widen the output, unless the caller is under autocast too, and so expects 16 bits."""
        if autocast_is_on(self._device, self._dtype):
            return output
        return _upcast(output, self._dtype)


def autocast_is_on(device: torch.device, dtype: torch.dtype) -> bool:
    return torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == dtype


class _NormLayer:
    """The forward of torch's norm layers on an accelerator.

    Autocast there would cast the input to fp32, keep that copy for backward, and give an fp32 output that each later
    layer casts again. The kernels take their statistics in fp32 either way.
    """

    @staticmethod
    def forward(module: Any, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        """Run the layer outside autocast. Since this has the name `forward`, a pickle of the layer gets its class's."""
        (x,) = (*args, *kwargs.values())
        weights = (module.weight, getattr(module, "bias", None))
        if x.dtype.itemsize > 2 or any(weight is not None and weight.dtype != x.dtype for weight in weights):
            return type(module).forward(module, x)
        with torch.autocast(x.device.type, enabled=False):
            return type(module).forward(module, x)


def _rebuilt(sequence: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    """Make the same kind of sequence with other items. A subclass's constructor may take anything, so it is avoided."""
    if isinstance(sequence, list):
        duplicate = copy.copy(sequence)
        duplicate[:] = items
        return duplicate
    if hasattr(sequence, "n_sequence_fields"):  # such as the result of `max`
        return type(sequence)(items)
    rebuilt = tuple.__new__(type(sequence), items)
    if hasattr(sequence, "__dict__"):
        vars(rebuilt).update(vars(sequence))
    return rebuilt


def _upcast(output: Any, dtype: torch.dtype) -> Any:
    """Return `output` with its 16-bit tensors in fp32, in whatever containers, so that they meet fp32 targets."""
    if isinstance(output, torch.Tensor):
        return output.float() if output.dtype == dtype else output
    if isinstance(output, list | tuple):
        items = [_upcast(item, dtype) for item in output]
        if all(new is old for new, old in zip(items, output, strict=True)):
            return output
        return _rebuilt(output, items)
    put: Callable[[Any, Any, Any], None] = object.__setattr__
    if isinstance(output, dict | UserDict):
        fields = dict(output)
        put = operator.setitem
    elif isinstance(output, SimpleNamespace):
        fields = vars(output)
    elif dataclasses.is_dataclass(output) and not isinstance(output, type):
        fields = {field.name: getattr(output, field.name, None) for field in dataclasses.fields(output)}
    else:
        return output
    changed = {name: new for name, old in fields.items() if (new := _upcast(old, dtype)) is not old}
    output = copy.copy(output) if changed else output
    for name, value in changed.items():
        put(output, name, value)
    return output
