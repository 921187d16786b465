"""torch's functions for clipping: they average what is still each rank's own, and take the norms that are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from zeroshard import _compat, _patches
from zeroshard.engine.engine import engine_for
from zeroshard.engine.interop import unaveraged
from zeroshard.engine.param import UNAVERAGED, GradState, ParamState, state_of
from zeroshard.errors import ZeroshardError
from zeroshard.tensor import norms, scaling


def watch() -> None:
    """From now on, see each call of `clip_grad_norm_` and its kin."""
    _patches.wrap_clipping(("clip_grad_norm_",), _clip_by_norm)
    _patches.wrap_clipping(("clip_grad_value_",), _average_first)
    _patches.wrap_clipping(("_clip_grads_with_norm_",), _refuse_unaveraged)


def _clip_by_norm(
    clip: Callable[..., Any],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    """Run `clip_grad_norm_`. torch's own code goes tensor by tensor, which the usual call has no need of."""
    parameters = _listed(parameters)
    if norm_type == 2 and not error_if_nonfinite:
        with _compat.no_torch_function():
            found = list(map(state_of, parameters))
            # Ask any other tensor by its attribute, since a DTensor's gradient is behind a property.
            if all(p is not None or param.grad is None for param, p in zip(parameters, found, strict=True)):
                with_grads = [p for p in found if p is not None and _compat.grad_of(p.param) is not None]
                if (total := by_known_norms(with_grads, max_norm)) is not None:
                    return total
    return _average_first(clip, parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def by_known_norms(param_states: Sequence[ParamState], max_norm: float) -> torch.Tensor | None:
    """Clip these parameters' gradients by their 2-norm, and return it. Call it within `_compat.no_torch_function`.

    Return None, having done nothing, unless they are fp32 gradients of one whole model, with the norms that backward
    has left. That is so on every rank or on none.
    """
    buckets = {p.bucket for p in param_states}
    if len({bucket.context for bucket in buckets}) != 1 or any(bucket.dtype != torch.float32 for bucket in buckets):
        return None
    engine = engine_for(param_states[0])
    engine.context.session.finish_pending()
    if engine.is_split or not all(p.grad_state() is GradState.SHARDED for p in param_states):
        return None
    shards = [p.grad_shard for p in param_states]
    if any(shard.norm is None for shard in shards):
        return None

    total = torch.linalg.vector_norm(norms.known_norms(shards, engine.context.device).float())
    factor = factor_for(total, max_norm)
    scaling.scale_whole([shard.holder() for shard in shards], factor, "_foreach_mul_()", divide=False)
    torch.autograd.graph.increment_version([_compat.grad_of(p.param) for p in param_states])
    return total


def factor_for(norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    """Return what torch's clipping multiplies gradients of this norm by."""
    return torch.clamp(float(max_norm) / (norm + 1e-6), max=1.0)


def _average_first(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Average before clipping. After a last pass under no_sync(), each rank would clip by a factor of its own."""
    parameters = _listed(parameters)
    if local := _with_local_gradients(parameters):
        unaveraged.average(local)
    return clip(parameters or iter(()), *args, **kwargs)


def _refuse_unaveraged(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    """Clip by a norm that the caller gives, unless that can only be one rank's own."""
    parameters = _listed(parameters)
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


def _listed(parameters: Any) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
