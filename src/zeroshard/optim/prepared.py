"""The methods that `prepare` gives an optimizer. Its `step` runs step.py."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import warnings
from typing import Any

import torch

from zeroshard import _compat, scaler
from zeroshard.engine.options.loss_scale import unscaling_other_leaves
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.optim import rounding, state_dicts
from zeroshard.optim.overflow import OverflowFlag
from zeroshard.optim.params import AdoptedOptimizer, clip, ignored_params, prepared_params, refuse_to_clip
from zeroshard.optim.step import STEPPING, Closure, own_step, run_step
from zeroshard.scaler import DynamicGradScaler

_TOO_MANY_SKIPS = 50  # more than a loss scale needs to come down from 2**32


class _ByMark(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return hasattr(type(instance), "_unprepared")


class PreparedOptimizer(AdoptedOptimizer, metaclass=_ByMark):
    """What a prepared optimizer adds to its own class, of which it stays an instance. See adoption.py."""

    _wrapped_step = None
    _skips_in_a_row = 0
    _has_scaled_a_loss = False
    _has_warned = False
    _skipped: bool | OverflowFlag = False

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step was skipped on every rank, because some rank had a non-finite gradient.

        On an accelerator, asking may block until the device has reached that step.
        """
        self._resolve_skip()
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

    def _resolve_skip(self) -> None:
        """Ask the accelerator whether it skipped the last step, if that is still open, and correct the step counts."""
        if isinstance(self._skipped, OverflowFlag):
            self.step_was_skipped = self._skipped.read()

    @property  # type: ignore[override]
    def state(self) -> Any:
        """The optimizer's state. Its counts of steps are right only once it is known whether the last was skipped."""
        self._resolve_skip()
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
        """Run `loss.backward()` under the loss scale. The gradients that it leaves are the true ones.

        Args:
            loss: A tensor with one element.
            kwargs: As for `torch.autograd.backward`, such as `retain_graph`.
        """
        if loss.numel() != 1:
            raise ZeroshardError("optimizer.backward() takes a scalar loss. Reduce it, or use backward_by_grad().")
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        self.backward_by_grad(wide, torch.ones_like(wide), **kwargs)

    def backward_by_grad(self, tensor: torch.Tensor, grad: torch.Tensor, **kwargs: Any) -> None:
        """Run `tensor.backward(grad)` under the loss scale.

        Args:
            tensor: An output of the model, such as a pipeline stage's.
            grad: Its true gradient, not a scaled one.
            kwargs: As for `torch.autograd.backward`, such as `retain_graph`.
        """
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
        """Clip this optimizer's gradients as `torch.nn.utils.clip_grad_norm_` does, and return their norm.

        Args:
            max_norm: The norm that they have at most afterwards, as one vector with the rest of a split model's.
            norm_type: The order of that norm.
        """
        refuse_to_clip(ignored_params(self))
        return clip(list(prepared_params(self)), float(max_norm), float(norm_type))

    @_compat.hooked_step
    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        """Update the weights. Every rank calls this. It blocks until all have come, but not for the all-gathers."""
        _compat.mark_stepped(self)
        engine = self._engines[0]
        if engine.group.tensors.region is not None:  # within the step of an optimizer that wraps this one
            return own_step(self, closure, args, kwargs)
        with engine.context.session.uninterrupted(STEPPING):
            self._resolve_skip()
            step = run_step(self, closure, args, kwargs)
            if step.flag is None:
                self.step_was_skipped = step.skipped
            else:
                self._skipped = step.flag
            if isinstance(engine.scaler, DynamicGradScaler):
                self._warn_if_unscaled()
                overflowed = functools.partial(bool, step.skipped) if step.flag is None else step.flag.read
                engine.scaler._observe(self, overflowed, engine.group.backward.running.count)
        return step.loss

    @_compat.never_compiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients, as the optimizer's own class does."""
        set_to_none = args[0] if args else kwargs.get("set_to_none", True)
        with contextlib.ExitStack() as stack:
            for around in dict.fromkeys(
                call for engine in self._engines for call in engine.extensions.around_zero_grad
            ):
                stack.enter_context(around(self, set_to_none))
            self._unprepared.zero_grad(self, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Return the state with whole, plain tensors. One rank alone may call this, and it blocks."""
        return state_dicts.unsharded(self._unprepared.state_dict(self), self._engines[0].context)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load whole tensors into the shards. Every rank calls this, and it blocks."""
        context = self._engines[0].context
        own_load = functools.partial(self._unprepared.load_state_dict, self)
        if context.region is None and _compat.takes_load_hooks(self):
            state_dicts.load(self, own_load, state_dict, context)
            for engine in self._engines:
                if engine.config.compact_state or engine.config.compress_traffic:
                    rounding.restart(engine, self)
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
            stacklevel=4,
        )

    def __reduce_ex__(self, protocol: object) -> Any:
        """A copy or a pickle is a plain optimizer."""
        return copyreg._reconstructor, (self._unprepared, object, None), self.__getstate__()  # type: ignore
