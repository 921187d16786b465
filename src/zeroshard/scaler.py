"""Loss scales: that of the running backward pass, and one that follows the gradients."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.errors import ZeroshardError

_Key = weakref.ref[Optimizer]  # once it is dead, it equals no other
_backward_scale = 1.0  # not the thread's own: on an accelerator, autograd's thread reads it


def backward_scale() -> float:
    """Return the factor that the gradients of the running backward pass carry, and that the reduction takes out."""
    return _backward_scale


@contextlib.contextmanager
def scaling_backward(scale: float) -> Iterator[None]:
    """Have the block's backward passes carry this scale."""
    global _backward_scale
    earlier = _backward_scale
    _backward_scale = scale
    try:
        yield
    finally:
        _backward_scale = earlier


def scale_this_pass(factor: float) -> None:
    """From within a backward pass, before it reaches a parameter: its gradients are `factor` times too large."""
    scaling = contextlib.ExitStack()
    scaling.enter_context(scaling_backward(_backward_scale * factor))

    def end() -> None:
        scaling.close()

    weakref.finalize(end, scaling.close)  # autograd drops the callback of a pass that raises
    _compat.after_backward(end)


class _Round(NamedTuple):
    """The steps that follow one backward pass."""

    backward_passes: int
    before: tuple[float, int, int]  # the scale, and the counts of overflows and of clean steps
    steps: dict[_Key, Callable[[], bool]]  # by optimizer: whether it overflowed


class DynamicGradScaler:
    """Backs the loss scale off on overflows, and grows it after a run of clean steps.

    Pass it to `prepare` as `loss_scale`, or use it as `torch.amp.GradScaler`: `scale`, `step`, `update`.

    An overflow adds one to a count. Once the count is at least `hysteresis`, each overflow backs the scale off. After
    `growth_interval` clean steps in a row the scale grows, and only then is the count reset.

    Args:
        initial_scale: The scale of the first step.
        growth_factor, backoff_factor: What the scale is multiplied by when it grows, and when it backs off.
        growth_interval, hysteresis: As above.
        min_scale, max_scale: The bounds of the scale.
    """

    _round: _Round | None = None
    _is_settled = True

    def __init__(
        self,
        initial_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 1000,
        hysteresis: int = 2,
        min_scale: float = 1.0,
        max_scale: float = 2.0**32,
    ) -> None:
        rules = {
            "0 < min_scale <= initial_scale <= max_scale": 0 < min_scale <= initial_scale <= max_scale,
            "a finite initial_scale": math.isfinite(initial_scale),
            "growth_factor >= 1": growth_factor >= 1,
            "0 < backoff_factor <= 1": 0 < backoff_factor <= 1,
            "growth_interval >= 1": growth_interval >= 1,
            "hysteresis >= 0": hysteresis >= 0,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ZeroshardError(f"DynamicGradScaler needs {rule}. Change its arguments.")
        self.growth_factor = float(growth_factor)
        self.backoff_factor = float(backoff_factor)
        self.growth_interval = growth_interval
        self.hysteresis = hysteresis
        self.min_scale = float(min_scale)
        self.max_scale = float(max_scale)
        self._scale = float(initial_scale)
        self._overflows = 0
        self._clean_steps = 0
        self._overflowed: dict[_Key, bool] = {}  # by optimizer, since the last update()
        self._stepped: set[_Key] = set()
        self._scaled = False

    def __repr__(self) -> str:
        return f"DynamicGradScaler({', '.join(f'{name}={value}' for name, value in self.state_dict().items())})"

    def get_scale(self) -> float:
        self._settle()
        return self._scale

    def scale(self, outputs: Any) -> Any:
        """Multiply a loss, or each in a list or tuple, by the scale."""
        self._scaled = True
        if isinstance(outputs, torch.Tensor):
            return outputs.to(torch.promote_types(outputs.dtype, torch.float32)) * self.get_scale()
        return type(outputs)(self.scale(output) for output in outputs)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, and note whether any overflowed."""
        if weakref.ref(optimizer) in self._overflowed:
            raise ZeroshardError("unscale_() or step() already ran for this optimizer. Call update() first.")
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        # After optimizer.backward() the gradients are true already.
        owed = self._scaled or getattr(optimizer, "_scaler", None) is not self
        self._overflowed[weakref.ref(optimizer)] = _compat.unscale(grads, 1 / self.get_scale() if owed else 1.0)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale if that is still to do, and step unless a gradient overflowed."""
        if weakref.ref(optimizer) in self._stepped:
            raise ZeroshardError("step() already ran for this optimizer. Call update() first.")
        if weakref.ref(optimizer) not in self._overflowed:
            self.unscale_(optimizer)
        self._stepped.add(weakref.ref(optimizer))
        if hasattr(optimizer, "_has_scaled_a_loss"):
            optimizer._has_scaled_a_loss = True
        if not self._overflowed[weakref.ref(optimizer)]:
            return optimizer.step(*args, **kwargs)
        if hasattr(optimizer, "step_was_skipped"):
            optimizer.step_was_skipped = True
        return None

    def update(self, new_scale: float | None = None) -> None:
        """Move the scale on, once for all the optimizers that stepped."""
        self._settle()
        self._round = None
        if new_scale is not None:
            self._scale = float(new_scale)
        elif self._overflowed:
            self._advance(any(self._overflowed.values()))
        self._overflowed = {}
        self._stepped = set()
        self._scaled = False

    def _observe(self, optimizer: Optimizer, overflowed: Callable[[], bool], backward_passes: int) -> None:
        """Hear of a prepared optimizer's step, unless the user drives this scaler and will call update().

        Optimizers that step after the same backward pass count as one step. Asking whether one overflowed may wait for
        an accelerator, so that is put off until the scale is needed.
        """
        if weakref.ref(optimizer) in self._overflowed:
            return
        key = weakref.ref(optimizer)
        current = self._round
        if current is None or current.backward_passes != backward_passes or key in current.steps:
            self._settle()
            current = _Round(backward_passes, (self._scale, self._overflows, self._clean_steps), {})
        current.steps[key] = overflowed
        self._round = current
        self._is_settled = False

    def _settle(self) -> None:
        if self._round is not None and not self._is_settled:
            self._scale, self._overflows, self._clean_steps = self._round.before
            overflowed = any(overflowed() for overflowed in self._round.steps.values())
            self._is_settled = True
            self._advance(overflowed)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return vars(self) | {"_round": None, "_overflowed": {}, "_stepped": set()}

    def _advance(self, overflowed: bool) -> None:
        if overflowed:
            self._overflows = self._overflows + 1
            self._clean_steps = 0
            if self._overflows >= self.hysteresis:
                self._scale = max(self._scale * self.backoff_factor, self.min_scale)
            return
        self._clean_steps += 1
        if self._clean_steps >= self.growth_interval:
            self._scale = min(self._scale * self.growth_factor, self.max_scale)
            self._overflows = self._clean_steps = 0

    def state_dict(self) -> dict[str, float]:
        self._settle()
        return {key: getattr(self, attribute) for key, attribute in _STATE.items()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        if missing := sorted(_STATE.keys() - state.keys()):
            raise ZeroshardError(f"The scaler's state lacks {missing}. Pass a DynamicGradScaler's state_dict().")
        self._round = None
        for key, attribute in _STATE.items():
            setattr(self, attribute, state[key])


_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval", "hysteresis", "min_scale", "max_scale")
_STATE = {"scale": "_scale", "overflows": "_overflows", "clean_steps": "_clean_steps"} | {key: key for key in _SETTINGS}
