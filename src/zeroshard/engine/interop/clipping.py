"""What torch's functions for clipping must do first: average the gradients that are still each rank's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from zeroshard import _compat, _patches
from zeroshard.engine.engine import engine_for
from zeroshard.engine.interop import unaveraged
from zeroshard.engine.param import UNAVERAGED, ParamState, state_of
from zeroshard.errors import ZeroshardError


def watch() -> None:
    """From now on, see each call of `clip_grad_norm_` and its kin."""
    _patches.wrap_clipping(("clip_grad_norm_", "clip_grad_value_"), _average_first)
    _patches.wrap_clipping(("_clip_grads_with_norm_",), _refuse_unaveraged)


def _average_first(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Average before clipping. After a last pass under no_sync(), each rank would clip by a factor of its own."""
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if local := _with_local_gradients(parameters):
        unaveraged.average(local)
    return clip(parameters or iter(()), *args, **kwargs)


def _refuse_unaveraged(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Clip by a norm that the caller gives, unless that can only be one rank's own."""
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    for p in _with_local_gradients(parameters):
        raise ZeroshardError(
            f"{p.name}.grad is from under no_sync() or was assigned, and is not averaged yet, so the norm that was "
            "given is one rank's own. Use clip_grad_norm_, or run the last backward pass outside no_sync()."
        )
    return clip(parameters, *args, **kwargs)


def _with_local_gradients(parameters: list[torch.Tensor]) -> list[ParamState]:
    """Find those whose gradients are still to be averaged. Within no_sync(), as with DDP, a rank clips its own."""
    with _compat.no_torch_function():
        synced = [p for p in map(state_of, parameters) if p is not None and engine_for(p).reducer.is_syncing]
        return [p for p in synced if p.grad_state() in UNAVERAGED]
