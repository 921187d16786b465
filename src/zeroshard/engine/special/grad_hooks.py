"""Makes the user's hooks on a parameter see what they would in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from zeroshard import _compat, scaler
from zeroshard.engine.param import ParamState, state_of


class _TrueGradient:
    """A gradient's hook. It sees the gradient unscaled, and in the parameter's dtype."""

    def __init__(self, hook: Callable[[torch.Tensor], torch.Tensor | None], dtype: torch.dtype) -> None:
        self._hook = hook
        self._dtype = dtype

    def __call__(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None:
            return None
        scale = scaler.backward_scale()
        true = grad.to(self._dtype) if scale == 1 else grad.to(self._dtype) / scale
        changed = self._hook(true)
        result = true if changed is None else changed
        return (result if scale == 1 else result * scale).to(grad.dtype)


class _AfterAveraging:
    """A post-accumulate hook. Autograd calls it too early, so it waits for our call at the end of the pass."""

    def __init__(self, hook: Callable[[torch.Tensor], None]) -> None:
        self._hook = hook
        self.is_syncing = True  # as of the latest gradient

    def __call__(self, param: torch.Tensor) -> None:
        is_prepared = state_of(param) is not None
        if not is_prepared or not _compat.in_autograd_node() or (not self.is_syncing and param.grad is not None):
            self._hook(param)


def adapt_gradient_hooks(param: torch.Tensor) -> None:
    """Have the hooks on a leaf's gradient see it unscaled, and in the leaf's dtype."""
    hooks = _compat.gradient_hooks(param) or {}
    for key, hook in list(hooks.items()):
        if not isinstance(hook, _TrueGradient):
            hooks[key] = _TrueGradient(hook, param.dtype)


def adapt_accumulation_hooks(p: ParamState, is_syncing: bool) -> None:
    """Have a parameter's post-accumulate hooks wait for the average of the arriving gradient, if it gets one."""
    hooks = _compat.accumulation_hooks(p.param) or {}
    for key, hook in list(hooks.items()):
        if not isinstance(hook, _AfterAveraging):
            hooks[key] = hook = _AfterAveraging(hook)
        hook.is_syncing = is_syncing


def run_accumulation_hooks(param_states: Sequence[ParamState]) -> None:
    """Call the post-accumulate hooks of these parameters, whose gradients have just been averaged."""
    with _compat.no_torch_function():
        calls = [(hook, p.param) for p in param_states for hook in (_compat.accumulation_hooks(p.param) or {}).values()]
    with torch.no_grad():
        for hook, param in calls:
            hook(param)
