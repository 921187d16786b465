"""Which of an optimizer's parameters are prepared or ignored, and the clipping of their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.engine.engine import Engine, engine_for
from zeroshard.engine.interop import clipping, unaveraged
from zeroshard.engine.param import ParamState, state_of
from zeroshard.errors import ZeroshardError
from zeroshard.optim.state import ParamGroup
from zeroshard.tensor import norms


class AdoptedOptimizer(Optimizer):
    """The attributes that adoption.py gives an optimizer of prepared parameters."""

    _unprepared: type[Optimizer]  # its own class
    _engines: list[Engine]  # keeps them alive
    _wrapped_step: Callable[..., Any] | None  # the user's own, from before `prepare`


def prepared_params(optimizer: Optimizer) -> dict[ParamState, ParamGroup]:
    """Return the optimizer's parameters, each with its group. They must all be prepared on one process group."""
    groups = {}
    with _compat.no_torch_function():
        for number, group in enumerate(optimizer.param_groups):
            for param in group["params"]:
                p = state_of(param)
                if p is not None:
                    groups[p] = group
                elif param.requires_grad and not _is_ignored(optimizer, param):
                    raise ZeroshardError(
                        f"Group {number} of the optimizer has a parameter of shape {tuple(param.shape)} that is in no "
                        "prepared model, or is within zeroshard.gathered(). Put it in a module and prepare() that too, "
                        "name it in `ignore`, or give it an optimizer of its own."
                    )
    if len({engine.context.session for engine in set(map(engine_for, groups))}) != 1:
        raise ZeroshardError(
            "The optimizer's parameters must be prepared on one process group. Use one for each group."
        )
    return groups


def _is_ignored(optimizer: Any, param: torch.Tensor) -> bool:
    return any(param in engine.ignored for engine in optimizer._engines)


def ignored_params(optimizer: Any) -> list[torch.Tensor]:
    """List the optimizer's parameters that train as each rank's own."""
    if not any(engine.ignored for engine in optimizer._engines):
        return []
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if _is_ignored(optimizer, param) and param.requires_grad]


def refuse_to_clip(ignored: Sequence[torch.Tensor]) -> None:
    if ignored:
        raise ZeroshardError(
            "The optimizer has ignored parameters, whose gradients differ by rank, so each rank would clip the shared "
            "ones by its own factor. Clip the two sets apart with clip_grad_norm_, or give them an optimizer each."
        )


def clip(param_states: Sequence[ParamState], max_norm: float, order: float) -> torch.Tensor:
    """Clip these parameters' gradients, and return their norm. Every rank calls this."""
    with _compat.no_torch_function(), torch.no_grad():
        unaveraged.average(param_states)
        with_grads = [p for p in param_states if _compat.grad_of(p.param) is not None]
        if order == 2 and (total := clipping.by_known_norms(with_grads, max_norm)) is not None:
            return total
        grads = [_compat.grad_of(p.param) for p in with_grads]
        total = norms.total_norm(grads, order, param_states[0].bucket.context).float()
        if grads:
            torch._foreach_mul_(grads, clipping.factor_for(total, max_norm))
    return total
