"""Makes the user's hooks on a parameter see what they would in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine.backward import current_scale
from zeroshard.engine.slot import Slot, slot_of


class _TrueGradient:
    """A gradient's hook. It sees the gradient unscaled, and in the parameter's dtype."""

    def __init__(self, hook: Callable[[torch.Tensor], Any], dtype: torch.dtype) -> None:
        self._hook, self._dtype = hook, dtype

    def __call__(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None:
            return None
        scale = current_scale()
        true = grad.to(self._dtype) if scale == 1 else grad.to(self._dtype) / scale
        changed = self._hook(true)
        result = true if changed is None else changed
        return (result if scale == 1 else result * scale).to(grad.dtype)


class _AfterAveraging:
    """A post-accumulate hook. Autograd calls it too early, so it waits for our call at the end of the pass."""

    def __init__(self, hook: Callable[[torch.Tensor], None]) -> None:
        self._hook = hook

    def __call__(self, param: torch.Tensor) -> None:
        slot = slot_of(param)
        if slot is None or not _compat.in_autograd_node() or (not slot.engine.syncing and param.grad is not None):
            self._hook(param)


def adapt_gradient_hooks(param: Any) -> None:
    hooks, dtype = param._backward_hooks, param.dtype
    hooks.update({key: _TrueGradient(hook, dtype) for key, hook in hooks.items() if type(hook) is not _TrueGradient})


def adapt_accumulation_hooks(slot: Slot) -> None:
    hooks = slot.param._post_accumulate_grad_hooks
    hooks.update({key: _AfterAveraging(hook) for key, hook in hooks.items() if type(hook) is not _AfterAveraging})
