"""What torch's functions for clipping must do first: average the gradients that are still each rank's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from zeroshard import _compat, _patches
from zeroshard.engine.interop import unaveraged
from zeroshard.engine.param import ParamState, state_of
from zeroshard.errors import ZeroshardError


def watch() -> None:
    """From now on, see each call of `clip_grad_norm_` and its kin."""
    _patches.wrap_clipping(("clip_grad_norm_", "clip_grad_value_"), _average_first)
    _patches.wrap_clipping(("_clip_grads_with_norm_",), _refuse_unaveraged)


def _average_first(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """After a last backward pass under no_sync(), each rank would otherwise clip by a factor of its own."""
    parameters = _listed(parameters)
    unaveraged.average(_synced(parameters))
    return clip(parameters or iter(()), *args, **kwargs)


def _refuse_unaveraged(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = _listed(parameters)
    for p in unaveraged.among(_synced(parameters)):
        raise ZeroshardError(
            f"{p.name}.grad is from under no_sync() or was assigned, and is not averaged yet, so the norm that was "
            "given is one rank's own. Use clip_grad_norm_, or run the last backward pass outside no_sync()."
        )
    return clip(parameters, *args, **kwargs)


def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def _synced(parameters: list[torch.Tensor]) -> list[ParamState]:
    """Within no_sync() itself a gradient is this rank's own to clip, as with DDP."""
    with _compat.no_torch_function():
        return [p for p in map(state_of, parameters) if p is not None and p.engine.syncing]
