"""The optimizer that DeepSpeed's engine hands out, and the gradients that it keeps out of the script's reach."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard import DynamicGradScaler, _compat
from zeroshard.engine.engine import Engine
from zeroshard.engine.extensions import Listener
from zeroshard.engine.param import ParamState
from zeroshard.integrations import _models
from zeroshard.integrations.deepspeed import _absent


class HeldGradients(Listener):
    """Once DeepSpeed has reduced a gradient, `param.grad` is None. So nothing that a script does to it has any effect.

    Here too: the averaged gradients are held from the end of one backward pass to the next pass or the step.
    """

    def __init__(self, engine: Engine, is_reduced: Callable[[], bool]) -> None:
        self.engine = engine
        self._is_reduced = is_reduced
        self._held: dict[ParamState, torch.Tensor] = {}
        self.next_pass_starts_afresh = False
        engine.listeners[:] = [each for each in engine.listeners if not isinstance(each, HeldGradients)]
        engine.listeners.append(self)

    def __bool__(self) -> bool:
        return bool(self._held)

    def before_backward(self) -> None:
        if self.next_pass_starts_afresh:
            self._held = {}
        self.give_back()

    def after_backward(self) -> None:
        if not self._is_reduced():
            return
        with _compat.no_torch_function():
            for p in self.engine.param_states:
                if (grad := _compat.grad_of(p.param)) is not None:
                    self._held[p] = grad
                    _compat.raw_grad.__set__(p.param, None)

    def give_back(self) -> None:
        self.next_pass_starts_afresh = False
        with _compat.no_torch_function():
            while self._held:
                p, grad = self._held.popitem()
                _compat.raw_grad.__set__(p.param, grad)

    def of(self, p: ParamState, otherwise: torch.Tensor | None) -> torch.Tensor | None:
        return p.like_outer(self._held[p]) if p in self._held else otherwise


class ZeroOptimizer(Optimizer):
    """Around the script's optimizer, which is `optimizer`. Attributes that it lacks are looked up on that."""

    def __init__(self, optimizer: Optimizer, held: HeldGradients, max_norm: float, stage: int) -> None:
        self.optimizer: Any = optimizer
        self.clip_grad = max_norm
        self._global_grad_norm: torch.Tensor | None = None
        self._held = held
        self._stage = stage
        # TRL takes DeepSpeed's hooks off a model to generate, and finds none here.
        self.parameter_offload = SimpleNamespace(
            module=nn.Module(), forward_hooks=[], backward_hooks=[], _register_deepspeed_module=lambda module: None
        )

    def __getattr__(self, name: str) -> Any:
        if name != "optimizer" and hasattr(self.optimizer, name):
            return getattr(self.optimizer, name)
        return _absent.refuse(f"The optimizer's `{name}`")

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Clip, update, and clear the gradients."""
        if closure is not None:
            _absent.refuse("optimizer.step(closure)")
        self._held.give_back()
        self._global_grad_norm = self.optimizer.clip_grad_norm(self.clip_grad or math.inf)
        _models.give_zeros_to_the_unused(self.optimizer)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.dynamic_loss_scale:
            self.optimizer.loss_scale  # noqa: B018 (it raises if the scale cannot fall any further)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reduced gradients stay. But at stage 3, DeepSpeed's next backward pass then overwrites them."""
        self._held.next_pass_starts_afresh = self._stage == 3
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    @property
    def overflow(self) -> bool:
        return self.optimizer.step_was_skipped

    @property
    def cur_scale(self) -> float:
        return self.optimizer.loss_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return isinstance(self.optimizer._scaler, DynamicGradScaler)

    @property
    def loss_scaler(self) -> _LossScaler:
        return _LossScaler(self)


class _LossScaler:
    def __init__(self, optimizer: ZeroOptimizer) -> None:
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        names = {"cur_scale": "cur_scale", "loss_scale": "cur_scale", "dynamic": "dynamic_loss_scale"}
        return getattr(self._optimizer, names[name]) if name in names else _absent.refuse(f"loss_scaler.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_optimizer":
            _absent.refuse(f"Setting loss_scaler.{name}")
        super().__setattr__(name, value)
