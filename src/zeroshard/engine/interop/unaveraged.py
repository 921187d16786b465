"""Gradients that are still each rank's own: from `no_sync()`, or assigned.

The step would average them. But clipping comes first, and needs the average, so it averages too. For a model-parallel
model, so do unscaling and `get_total_norm`, which must span the whole model: a pipeline's schedule runs all of its
backward passes in one call, so under `no_sync()` none of them averages, and the zero-bubble schedules assign `grad`.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from zeroshard import _compat, _patches
from zeroshard.engine.engine import engine_for
from zeroshard.engine.param import UNAVERAGED, GradState, ParamState
from zeroshard.engine.weights.functions import has_a_dtensor, measures_to_clip, name_of, operands

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


class UnaveragedGradient(torch.Tensor):
    """A plain tensor in all else."""

    _owner: weakref.ref[ParamState]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_a_dtensor(types):
            return NotImplemented
        with _compat.no_torch_function():
            name = name_of(func)
            if name == _UNSCALE or measures_to_clip(name):
                owners = {id(each): each._owner() for each in operands(args, {}) if isinstance(each, cls)}
                # One that its parameter has let go of is the user's own.
                current = {key: p for key, p in owners.items() if p is not None and _is_current(p, key)}
                average(current.values())
                args = _compat.tree_map_only(cls, lambda g: current[id(g)].param.grad if id(g) in current else g, args)
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()


def as_gradient(p: ParamState, values: torch.Tensor) -> torch.Tensor:
    """Return what `param.grad` should be, for a plain tensor with this rank's own gradient."""
    if engine_for(p).is_split and values.layout == torch.strided:
        values = values.to(p.bucket.dtype)
        _patches.allow_foreach(UnaveragedGradient)
        values._owner = weakref.ref(p)  # type: ignore[attr-defined]
        values.__class__ = UnaveragedGradient
    return values


def _is_current(p: ParamState, grad_id: int) -> bool:
    """Say whether it is the parameter's gradient, or was until an earlier call averaged that."""
    return id(p.param.grad) == grad_id or p.grad_state() is GradState.SHARDED


def average(param_states: Iterable[ParamState]) -> None:
    """Average the gradients of these parameters' models, if any of these is not averaged yet. Every rank calls this."""
    with _compat.no_torch_function():
        engines = dict.fromkeys(engine_for(p) for p in param_states if p.grad_state() in UNAVERAGED)
    for group in dict.fromkeys(engine.group for engine in engines):
        group.backward.average_local([engine.reducer for engine in engines if engine.group is group])
