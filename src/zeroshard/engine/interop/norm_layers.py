"""Keeps a norm layer's activations in 16 bits on an accelerator.

Autocast there would cast its input to fp32, keep that copy for backward, and give an fp32 output that each later layer
casts again. The kernels take their statistics in fp32 either way.
"""

from __future__ import annotations

import contextlib
import types
from typing import Any

import torch
from torch import nn

from zeroshard.engine import attachments

_LAYERS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)


def install(model: nn.Module, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        is_stock = any(isinstance(module, cls) and type(module).forward is cls.forward for cls in _LAYERS)
        if is_stock and "forward" not in vars(module):
            # A bound method, so that torch.compile makes one graph for all the blocks.
            attachments.attach(undo, module, "forward", types.MethodType(forward, module))


def forward(module: Any, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
    """By this name, a pickle of the layer gets its class's own."""
    (x,) = (*args, *kwargs.values())
    weights = (module.weight, getattr(module, "bias", None))
    if x.dtype.itemsize > 2 or any(weight is not None and weight.dtype != x.dtype for weight in weights):
        return type(module).forward(module, x)
    with torch.autocast(x.device.type, enabled=False):
        return type(module).forward(module, x)
