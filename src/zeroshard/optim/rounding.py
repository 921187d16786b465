"""Takes the seed of stochastic rounding from an optimizer's counts of steps. See Note [Seeds of rounding]."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch.optim import Adam, Optimizer

from zeroshard.engine.engine import Engine, engine_for
from zeroshard.engine.extensions import Extension
from zeroshard.engine.param import ParamState
from zeroshard.kernels.formats import seed_from
from zeroshard.optim.state import param_states_of

WasSkipped = Callable[[], bool] | None


class RoundingSeeds(Extension):
    """For a model with compact state or compressed traffic. No other rank is involved."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def after_backward(self) -> None:
        self._engine.context.tiers.end_pass()

    def after_step(self, optimizer: Optimizer, with_grads: Sequence[ParamState], was_skipped: WasSkipped) -> None:
        restart(self._engine, optimizer, with_grads, was_skipped)


def restart(
    engine: Engine, optimizer: Optimizer, stepped: Sequence[ParamState] | None = None, was_skipped: WasSkipped = None
) -> None:
    """Seed the model's rounding anew, after a load or a step of these parameters, even one that was skipped."""
    counts = _counts(optimizer, engine)
    risen = len(counts.keys() & set(stepped or ()))
    # If no count can have risen, the same noise would come again at every step.
    if counts and (stepped is None or risen):
        seed = functools.partial(_seed, next(iter(counts)).name, sum(counts.values()), risen, was_skipped)
        engine.context.tiers.restart_roundings(seed)


def _counts(optimizer: Optimizer, engine: Engine) -> dict[ParamState, int]:
    """Return each parameter's count of steps. Experts are left out, since theirs may differ between ranks."""
    states = optimizer.state
    before_any_step = 0 if isinstance(optimizer, Adam) else None
    counts = {}
    for _, p in param_states_of(optimizer):
        if engine_for(p) is not engine or p.bucket.context.experts is not None:
            continue
        state = states.get(p.outer)
        count = state.get("step", before_any_step) if isinstance(state, dict) else before_any_step
        if isinstance(count, int | float) or (type(count) is torch.Tensor and count.numel() == 1):
            counts[p] = int(count)
    return counts


def _seed(name: str, total: int, risen: int, was_skipped: WasSkipped) -> int:
    """It blocks for an accelerator's word on whether the step was skipped, for which the counts have risen anyway."""
    if was_skipped is not None and was_skipped():
        total -= risen
    return seed_from(name, total) if total else 0
