"""Turns any torch optimizer, in place, into one that steps prepared parameters, and back. No other rank is involved."""

from __future__ import annotations

import functools

from torch.optim import Optimizer

from zeroshard import _compat, _patches
from zeroshard.engine.engine import Engine
from zeroshard.engine.param import state_of
from zeroshard.optim import state
from zeroshard.optim.step import PreparedOptimizer


def adopt(optimizer: Optimizer) -> None:
    """Make the optimizer a prepared one, if any of its parameters is."""
    engines = list(dict.fromkeys(p.engine for _, p in state.param_states_of(optimizer)))
    if not engines:
        return
    if not isinstance(optimizer, PreparedOptimizer):
        _compat.drop_schedulers_wrapper(optimizer)  # which would bypass our step
        optimizer.__class__ = _prepared_class(type(optimizer))  # type: ignore[arg-type]
    assert isinstance(optimizer, PreparedOptimizer)
    optimizer._engines = engines
    for engine in engines:
        engine.optimizers.add(optimizer)


def adopt_later_optimizers() -> None:
    """From now on, adopt each optimizer that is given a prepared parameter."""
    _patches.call_after_add_param_group(_adopt_for_newest_group)


def disown(optimizer: Optimizer, engine: Engine) -> None:
    """The engine is being released, and the optimizer's state for its parameters is whole again."""
    assert isinstance(optimizer, PreparedOptimizer)
    optimizer._engines.remove(engine)
    if not optimizer._engines:
        optimizer.step_was_skipped = False  # lets go of the device's flag
        optimizer.__class__ = optimizer._unprepared  # type: ignore[assignment]
        _compat.restore_step_hooks(optimizer)


def _adopt_for_newest_group(optimizer: Optimizer) -> None:
    if any(state_of(param) for param in optimizer.param_groups[-1]["params"]):
        adopt(optimizer)


@functools.cache
def _prepared_class(cls: type) -> type:
    return type(cls.__name__, (PreparedOptimizer, cls), {"_unprepared": cls, "__module__": cls.__module__})
