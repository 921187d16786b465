"""The optimizer that DeepSpeed's engine hands out, and the gradients that it keeps out of the script's reach."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard import DynamicGradScaler, frameworks
from zeroshard.integrations.deepspeed import _absent


class ZeroOptimizer(Optimizer):
    """Around the script's optimizer, which is `optimizer`. Attributes that it lacks are looked up on that."""

    def __init__(self, optimizer: Optimizer, held: frameworks.HeldGradients, max_norm: float, stage: int) -> None:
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
        frameworks.give_zeros_to_the_unused(self.optimizer)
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
