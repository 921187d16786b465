"""The loss scale: zeroshard applies it, and the framework saves it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from zeroshard import Config, DynamicGradScaler

_TORCH_DEFAULTS = {"init_scale": 2.0**16, "growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}


def with_scaler(config: Config, settings: Mapping[str, Any] | None = None) -> Config:
    """Give fp16 one scaler for all models. `settings` are those of the `GradScaler` that the framework would use."""
    if config.precision != "fp16" or config.loss_scale is not None:  # as a DeepSpeed config gives it
        return config
    wanted: dict[str, Any] = _TORCH_DEFAULTS | dict(settings or {})
    if not wanted.pop("enabled", True):
        return dataclasses.replace(config, loss_scale=1.0)
    unbounded: dict[str, Any] = {"hysteresis": 1, "min_scale": torch.finfo(torch.float32).tiny, "max_scale": math.inf}
    scaler = DynamicGradScaler(initial_scale=wanted.pop("init_scale"), **(wanted | unbounded))
    return dataclasses.replace(config, loss_scale=scaler)


class ScalerView:
    """Stands where a framework keeps its `GradScaler`. Each of the two loads the other's state."""

    def __init__(self, scaler: DynamicGradScaler) -> None:
        self._scaler = scaler

    @classmethod
    def of(cls, config: Config) -> ScalerView | None:
        return cls(config.loss_scale) if isinstance(config.loss_scale, DynamicGradScaler) else None

    def is_enabled(self) -> bool:
        return True

    def get_scale(self) -> float:
        return self._scaler.get_scale()

    def state_dict(self) -> dict[str, float]:
        state = self._scaler.state_dict()
        return state | {"_growth_tracker": state["clean_steps"]}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        if state:  # a GradScaler that is switched off saves nothing
            self._scaler.load_state_dict({**self.state_dict(), "clean_steps": state.get("_growth_tracker", 0), **state})


def backward(
    optimizers: Iterable[Any], loss: torch.Tensor, gradient: torch.Tensor | None = None, **kwargs: Any
) -> None:
    """`loss.backward`, under the scale that the optimizers share."""
    optimizer = next((optimizer for optimizer in optimizers if hasattr(optimizer, "backward_by_grad")), None)
    if optimizer is None:
        loss.backward(gradient, **kwargs)
    elif gradient is None:
        optimizer.backward(loss, **kwargs)
    else:
        optimizer.backward_by_grad(loss, gradient, **kwargs)
