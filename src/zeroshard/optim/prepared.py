"""The methods that `prepare` gives an optimizer. Its `step` runs step.py."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from zeroshard import _compat, scaler
from zeroshard.engine.engine import Engine
from zeroshard.engine.options.loss_scale import unscaling_other_leaves
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.optim import refusals, rounding, state_dicts
from zeroshard.optim.overflow import OverflowFlag
from zeroshard.optim.params import clip, ignored_params, prepared_params, refuse_to_clip
from zeroshard.optim.step import STEPPING, Closure, Step, own_step
from zeroshard.scaler import DynamicGradScaler

_TOO_MANY_SKIPS = 50  # more than a loss scale needs to come down from 2**32


class _ByMark(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return hasattr(type(instance), "_unprepared")


class PreparedOptimizer(Optimizer, metaclass=_ByMark):
    """What a prepared optimizer adds to its own class, of which it stays an instance. See adoption.py."""

    _unprepared: type[Optimizer]
    _engines: list[Engine]  # keeps them alive
    _wrapped_step: Callable[..., Any] | None = None  # the user's own, from before `prepare`
    _skips_in_a_row = 0
    _has_scaled_a_loss = False
    _has_warned = False
    _skipped: bool | OverflowFlag = False

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step was skipped on every rank, because some rank had a non-finite gradient.

        On an accelerator, asking may block until the device has reached that step.
        """
        if isinstance(self._skipped, OverflowFlag):
            self.step_was_skipped = self._skipped.read()
        return self._skipped is True

    @step_was_skipped.setter
    def step_was_skipped(self, skipped: bool) -> None:
        self._skipped = skipped
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row == _TOO_MANY_SKIPS:
            warnings.warn(
                f"The last {_TOO_MANY_SKIPS} steps were all skipped, since a gradient was not finite in each, so the "
                "model is not training. Look for a NaN in the loss or the data, with torch.autograd.detect_anomaly().",
                ZeroshardWarning,
                stacklevel=2,
            )

    @property  # type: ignore[override]
    def state(self) -> Any:
        """Its counts of steps are right only once it is known whether the last step was skipped."""
        self.step_was_skipped  # noqa: B018
        if "state" not in vars(self):
            raise AttributeError("state")  # so that a wrapper's `__getattr__` is asked
        return vars(self)["state"]

    @state.setter
    def state(self, value: Any) -> None:
        vars(self)["state"] = value

    @property
    def loss_scale(self) -> float:
        """What `backward` multiplies the loss by."""
        if isinstance(self._scaler, DynamicGradScaler):
            return self._scaler.get_scale()
        return float(self._scaler or 1)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """`loss.backward(**kwargs)` under the loss scale. The gradients that it leaves are the true ones."""
        if loss.numel() != 1:
            raise ZeroshardError("optimizer.backward() takes a scalar loss. Reduce it, or use backward_by_grad().")
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        self.backward_by_grad(wide, torch.ones_like(wide), **kwargs)

    def backward_by_grad(self, tensor: torch.Tensor, grad: torch.Tensor, **kwargs: Any) -> None:
        """`tensor.backward(grad, **kwargs)` under the loss scale. `grad` is a true gradient, not a scaled one."""
        for engine in self._engines:
            for optimizer in engine.optimizers:  # one pass may serve several
                optimizer._has_scaled_a_loss = True  # type: ignore[attr-defined]
        scale = self.loss_scale
        with scaler.scaling_backward(scale):
            if scale == 1:
                torch.autograd.backward(tensor, grad, **kwargs)
            else:
                with unscaling_other_leaves(tensor, scale):
                    torch.autograd.backward(tensor, grad * scale, **kwargs)

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip this optimizer's gradients as `torch.nn.utils.clip_grad_norm_` does, and return their norm."""
        refuse_to_clip(ignored_params(self))
        return clip(list(prepared_params(self)), float(max_norm), float(norm_type))

    @_compat.hooked_step
    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        """Every rank calls this. It blocks until all have come, but not for the all-gather of the new weights."""
        _compat.mark_stepped(self)
        if self._engines[0].context.region is not None:  # within the step of an optimizer that wraps this one
            return own_step(self, closure, args, kwargs)
        with self._engines[0].context.session.uninterrupted(STEPPING):
            return self._step_all_ranks(closure, args, kwargs)

    def _step_all_ranks(self, closure: Closure | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.step_was_skipped  # noqa: B018 (settles the last step)
        for engine in self._engines:
            for listener in engine.listeners:
                listener.before_step()
        step = Step(self, closure, args, kwargs)
        if any(engine.autocast_dtype is not None for engine in step.engines):
            refusals.refuse_without_masters(step.groups)
        step.run()
        if step.flag is None:
            self.step_was_skipped = step.skipped
        else:
            self._skipped = step.flag
        if isinstance(self._scaler, DynamicGradScaler):
            self._warn_if_unscaled()
            overflowed = functools.partial(bool, step.skipped) if step.flag is None else step.flag.read
            self._scaler._observe(self, overflowed, self._engines[0].backward.passes)
        return step.loss

    @_compat.never_compiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        context = self._engines[0].context
        sets_to_none = args[0] if args else kwargs.get("set_to_none", True)
        announcing: Any = contextlib.nullcontext()
        if context.session.join is not None and context.region is None and not sets_to_none:
            announcing = context.session.join.zeroing(self)
        with announcing:
            self._unprepared.zero_grad(self, *args, **kwargs)
        for engine in self._engines:
            engine.cleared.after_zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """With whole, plain tensors. One rank alone may call this, and it blocks."""
        return state_dicts.unsharded(self._unprepared.state_dict(self), self._engines[0].context)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank calls this, and it blocks."""
        context = self._engines[0].context
        own_load = functools.partial(self._unprepared.load_state_dict, self)
        if context.region is None and _compat.takes_load_hooks(self):
            state_dicts.load(self, own_load, state_dict, context)
            rounding.restart(self, self._engines)
        else:  # this wraps another optimizer, which shards what it loads, or is within the step of a wrapper
            own_load(state_dict)

    @property
    def _scaler(self) -> DynamicGradScaler | float | None:
        return self._engines[0].scaler

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this before each step. It must unscale first, since the step may clip."""
        self._has_scaled_a_loss = True
        return False

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        pass

    def _warn_if_unscaled(self) -> None:
        if self._engines[0].autocast_dtype != torch.float16 or self._has_scaled_a_loss or self._has_warned:
            return
        self._has_warned = True
        warnings.warn(
            "In fp16, `loss.backward()` applies no loss scale, so small gradients become zero. "
            "Use `optimizer.backward(loss)` instead.",
            ZeroshardWarning,
            stacklevel=5,
        )

    def __reduce_ex__(self, protocol: object) -> Any:
        """A copy or a pickle is a plain optimizer."""
        return copyreg._reconstructor, (self._unprepared, object, None), self.__getstate__()  # type: ignore
