"""Takes the seed of stochastic rounding from an optimizer's counts of steps. See Note [Seeds of rounding]."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import torch
from torch.optim import Adam, Optimizer

from zeroshard.engine.engine import Engine
from zeroshard.engine.param import ParamState
from zeroshard.kernels.formats import seed_from
from zeroshard.optim.overflow import OverflowFlag
from zeroshard.optim.state import param_states_of


def restart(
    optimizer: Optimizer,
    engines: Iterable[Engine],
    stepped: Sequence[ParamState] | None = None,
    flag: OverflowFlag | None = None,
) -> None:
    """After a load, or a step of these parameters, even one that was skipped. No other rank is involved."""
    for engine in engines:
        if not (engine.config.compact_state or engine.config.compress_traffic):
            continue
        counts = _counts(optimizer, engine)
        risen = len(counts.keys() & set(stepped or ()))
        # If no count can have risen, the same noise would come again at every step.
        if counts and (stepped is None or risen):
            seed = functools.partial(_seed, next(iter(counts)).name, sum(counts.values()), risen, flag)
            engine.context.tiers.restart_roundings(seed)


def _counts(optimizer: Optimizer, engine: Engine) -> dict[ParamState, int]:
    """Those of experts are left out, since they may differ between ranks that must round alike."""
    states = optimizer.state
    before_any_step = 0 if isinstance(optimizer, Adam) else None
    counts = {}
    for _, p in param_states_of(optimizer):
        if p.engine is not engine or p.bucket.context.experts is not None:
            continue
        state = states.get(p.outer)
        count = state.get("step", before_any_step) if isinstance(state, dict) else before_any_step
        if isinstance(count, int | float) or (type(count) is torch.Tensor and count.numel() == 1):
            counts[p] = int(count)
    return counts


def _seed(name: str, total: int, risen: int, flag: OverflowFlag | None) -> int:
    """It blocks for an accelerator's word on whether the step was skipped, for which the counts have risen anyway."""
    if flag is not None and flag.read():
        total -= risen
    return seed_from(name, total) if total else 0
