"""Turns any torch optimizer, in place, into one that steps prepared parameters."""

from __future__ import annotations

import copyreg
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.comm.stack import frames
from zeroshard.engine import backward
from zeroshard.engine.engine import Engine
from zeroshard.engine.slot import slot_of
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.optim import state, state_dicts
from zeroshard.optim.scaler import DynamicGradScaler
from zeroshard.optim.step import Step, clip, prepared_slots

_SCALERS = (torch.amp.GradScaler.__module__, DynamicGradScaler.__module__)


class PreparedOptimizer(Optimizer):
    """What a prepared optimizer adds to its own class, of which it stays an instance."""

    _unprepared: type
    _engines: list[Engine]  # keeps them alive
    step_was_skipped = False
    """Whether the last step was skipped on every rank, because some rank had a non-finite gradient."""
    _scaled_backward = _warned = False

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return False  # GradScaler must unscale before the step, which may clip

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        pass

    @property
    def _scaler(self) -> DynamicGradScaler | float | None:
        return self._engines[0].scaler

    @property
    def loss_scale(self) -> float:
        """What `backward` multiplies the loss by."""
        scaler = self._scaler
        return scaler.get_scale() if isinstance(scaler, DynamicGradScaler) else float(scaler or 1)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """`loss.backward(**kwargs)` under the loss scale. The gradients that it leaves are the true ones."""
        if loss.numel() != 1:
            raise ZeroshardError("optimizer.backward() takes a scalar loss. Reduce it, or use backward_by_grad().")
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        self.backward_by_grad(wide, torch.ones_like(wide), **kwargs)

    def backward_by_grad(self, tensor: torch.Tensor, grad: torch.Tensor, **kwargs: Any) -> None:
        """`tensor.backward(grad, **kwargs)` under the loss scale. `grad` is a true gradient, not a scaled one."""
        scale, self._scaled_backward = self.loss_scale, True
        with backward.scaled(scale, tensor):
            torch.autograd.backward(tensor, grad if scale == 1 else grad * scale, **kwargs)

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip this optimizer's gradients as `torch.nn.utils.clip_grad_norm_` does, and return their norm."""
        return clip(list(prepared_slots(self)), float(max_norm), float(norm_type))

    @_compat.hooked_step
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = True  # schedulers look for it
        engine = self._engines[0]
        if engine.home.region is not None:  # within the step of an optimizer that wraps this one
            return _compat.unhooked_step(self._unprepared)(self, *([closure] if closure else []), *args, **kwargs)
        checks = any(each.precision is not None or each.scaler is not None for each in self._engines)
        step = Step(self, self._unprepared, checks)
        loss = step.run(closure, args, kwargs)
        self.step_was_skipped = step.skipped
        if isinstance(scaler := self._scaler, DynamicGradScaler):
            self._warn_if_unscaled()
            scaler._observe(self, step.skipped)
        return loss

    def _warn_if_unscaled(self) -> None:
        if self._engines[0].precision == torch.float16 and not (self._scaled_backward or self._warned):
            self._warned = True
            if not any(frame.f_globals.get("__name__") in _SCALERS for frame in frames(sys._getframe())):
                warnings.warn(
                    "In fp16, `loss.backward()` applies no loss scale, so small gradients become zero. "
                    "Use `optimizer.backward(loss)` instead.",
                    ZeroshardWarning,
                    stacklevel=4,
                )

    def state_dict(self) -> dict[str, Any]:
        sharded = self._unprepared.state_dict(self)  # type: ignore[attr-defined]
        return state_dicts.unsharded(sharded, self._engines[0].home)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        home = self._engines[0].home
        own_load = functools.partial(self._unprepared.load_state_dict, self)  # type: ignore[attr-defined]
        if home.region is None:
            state_dicts.load(self, own_load, state_dict, home)
        else:  # within the step of an optimizer that wraps this one
            own_load(state_dict)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is a plain optimizer."""
        return copyreg._reconstructor, (self._unprepared, object, None), self.__getstate__()  # type: ignore


def adopt(optimizer: Optimizer) -> None:
    """Make the optimizer a prepared one, if any of its parameters is. This involves no other rank."""
    engines = {slot.engine: None for _, slot in state.slots_of(optimizer)}
    if not engines:
        return
    if not isinstance(optimizer, PreparedOptimizer):
        # A scheduler built earlier has wrapped the old class's step, which would bypass ours.
        if getattr(optimizer.__dict__.get("step"), "_wrapped_by_lr_sched", False):
            del optimizer.__dict__["step"]
        optimizer.__class__ = _prepared_class(type(optimizer))  # type: ignore[arg-type]
    optimizer._engines = list(engines)  # type: ignore[attr-defined]
    for engine in engines:
        engine.optimizers.add(optimizer)


def disown(optimizer: Any, engine: Engine) -> None:
    """The engine is being released, and the optimizer's state for its parameters is whole again."""
    optimizer._engines.remove(engine)
    if not optimizer._engines:
        optimizer.__class__ = optimizer._unprepared
        optimizer._patch_step_function()


@functools.cache
def _prepared_class(cls: type) -> type:
    return type(cls.__name__, (PreparedOptimizer, cls), {"_unprepared": cls, "__module__": cls.__module__})


@functools.cache
def adopt_later_optimizers() -> None:
    """From now on, adopt each optimizer that is given a prepared parameter. torch has no hook for this."""
    add_param_group = Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def adding(self: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        if any(slot_of(param) for param in self.param_groups[-1]["params"]):
            adopt(self)

    Optimizer.add_param_group = adding  # type: ignore[method-assign]
