"""Turns any torch optimizer, in place, into one that steps prepared parameters, and back. No other rank is involved."""

from __future__ import annotations

import functools
import gc
import types
from typing import Any

from torch.optim import Optimizer

from zeroshard import _compat, _patches
from zeroshard.engine.engine import Engine, engine_for
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError
from zeroshard.optim import refusals, state
from zeroshard.optim.prepared import PreparedOptimizer

# Their wrappers decide whether to step at all, so the optimizer within must be the one that clips.
_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "zeroshard")


def adopt(optimizer: Optimizer) -> None:
    """Make the optimizer a prepared one, if any of its parameters is."""
    engines = list(dict.fromkeys(engine_for(p) for _, p in state.param_states_of(optimizer)))
    if not engines:
        return
    if not isinstance(optimizer, PreparedOptimizer):
        _compat.drop_schedulers_wrapper(optimizer)  # which would bypass our step
        optimizer.__class__ = _prepared_class(type(optimizer), _compat.runs_step_hooks(optimizer))  # type: ignore[arg-type]
        _take_over_wrapper(optimizer)
    assert isinstance(optimizer, PreparedOptimizer)
    optimizer._engines = engines
    for engine in engines:
        engine.optimizers.add(optimizer)
        if engine.config.max_grad_norm is not None or engine.autocast_dtype is not None or engine.scaler is not None:
            engine.group.backward.before_next_pass.add(_adopt_wrappers)


def _adopt_wrappers() -> None:
    """Nothing tells of a wrapper that skips torch's constructor, so look for them before the first gradient.

    A wrapper's step must find the gradients clipped, and must be skipped whole after an overflow.
    """
    for found in gc.get_objects():
        cls = type(found)
        if not issubclass(cls, Optimizer) or hasattr(cls, "_unprepared") or _compat.is_initialised(found):
            continue
        if any(base.__module__.partition(".")[0] in _FRAMEWORKS for base in cls.__mro__):
            continue
        if any(isinstance(inner, PreparedOptimizer) for inner in vars(found).values()) and hands_on_its_groups(found):
            adopt(found)


def hands_on_its_groups(wrapper: object) -> bool:
    """Whether an object can stand for the optimizer that it wraps."""
    return all(hasattr(wrapper, name) for name in ("param_groups", "state", "step", "zero_grad"))


def _take_over_wrapper(optimizer: Any) -> None:
    """A `step` that the user has put on the instance calls the old class's. It runs within ours from now on."""
    wrapper = vars(optimizer).get("step")
    if wrapper is not None:
        optimizer._wrapped_step = wrapper
        optimizer.step = types.MethodType(_compat.unhooked_step(type(optimizer)), optimizer)  # it runs the hooks


def every_optimizer() -> list[Optimizer]:
    """Nothing leads from a parameter to its optimizers, so they are found among Python's objects."""
    return [found for found in gc.get_objects() if issubclass(type(found), Optimizer) and _compat.is_initialised(found)]


def adopt_every_optimizer() -> None:
    """Adopt each optimizer that has a prepared parameter, and from now on each that is given one."""
    for optimizer in every_optimizer():
        if refusals.reason_against(optimizer) is None:  # the others are refused if they ever step
            adopt(optimizer)
    _patches.call_after_add_param_group(_adopt_for_newest_group)
    _patches.call_before_each_step(_refuse_strangers)


def _refuse_strangers(optimizer: Optimizer, *_: object) -> None:
    """Refuse the step of an optimizer that was missed. `gc.freeze()` hides objects, and some skip `__init__`."""
    if hasattr(type(optimizer), "_unprepared") or not _compat.is_initialised(optimizer):
        return
    p = next((p for group, p in state.param_states_of(optimizer)), None)
    if p is None:
        return
    refusals.refuse_unsupported(optimizer)
    if p.bucket.context.region is None:
        raise ZeroshardError(
            f"This {type(optimizer).__name__} steps {p.name}, but prepare() could not take it over, so it would "
            "neither clip nor skip an overflow. Pass it to prepare(), or build it afterwards."
        )


def disown(optimizer: Optimizer, engine: Engine) -> None:
    """The engine is being released, and the optimizer's state for its parameters is whole again."""
    assert isinstance(optimizer, PreparedOptimizer)
    optimizer._engines.remove(engine)
    if not optimizer._engines:
        optimizer._resolve_skip()
        optimizer.__class__ = optimizer._unprepared  # type: ignore[assignment]
        if _compat.runs_step_hooks(optimizer):
            _compat.restore_step_hooks(optimizer)
        if "_wrapped_step" in vars(optimizer):
            vars(optimizer)["step"] = vars(optimizer).pop("_wrapped_step")


def _adopt_for_newest_group(optimizer: Optimizer) -> None:
    if any(state_of(param) for param in optimizer.param_groups[-1]["params"]):
        refusals.refuse_unsupported(optimizer)
        adopt(optimizer)


@functools.cache
def _prepared_class(cls: type, has_step_hooks: bool) -> type:
    """A subclass of `cls` alone. With a second base, Python may refuse to give an instance the new class."""
    skipped = ("__dict__", "__weakref__", "__doc__", "__annotations__")
    added = {name: value for name, value in vars(PreparedOptimizer).items() if name not in skipped}
    if hasattr(cls, "state"):  # a wrapper's property
        del added["state"]
    if not has_step_hooks:
        added["step"] = _compat.never_compiled(_compat.unhooked_step(PreparedOptimizer))
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (cls,), added | {"_unprepared": cls, "__module__": cls.__module__})
