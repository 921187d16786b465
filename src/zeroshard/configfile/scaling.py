"""The loss scale that an `fp16` section describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from zeroshard.errors import ZeroshardError
from zeroshard.scaler import DynamicGradScaler

DEFAULTS: dict[str, Any] = {
    "fixed": 0.0,
    "power": 16,
    "growth_interval": 1000,
    "hysteresis": 2,
    "min_scale": 1.0,
    "consecutive": False,
}


class FileScaler(DynamicGradScaler):
    """Moves as DeepSpeed's does. It compares by value, so that two readings of one file give equal Configs."""

    def __init__(self, *, consecutive: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.consecutive = consecutive

    def _advance(self, overflowed: bool) -> None:
        if overflowed and self._scale <= self.min_scale and self._overflows + 1 >= self.hysteresis:
            raise ZeroshardError(
                f"The gradients overflow even at the smallest loss scale, {self.min_scale:g}, so no step would ever be "
                "taken. Look for a NaN in the loss or the data, train in bf16, or lower `min_loss_scale`."
            )
        if not overflowed:  # DeepSpeed's first growth after an overflow, or after the start, comes one step later
            self._clean_steps += 1
            if self._clean_steps > self.growth_interval:
                self._scale = min(self._scale * self.growth_factor, self.max_scale)
                self._overflows, self._clean_steps = 0, 1
        else:
            super()._advance(overflowed)
        if self.consecutive and not overflowed:
            self._overflows = 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FileScaler):
            return NotImplemented
        return (self.consecutive, self.state_dict()) == (other.consecutive, other.state_dict())

    def __hash__(self) -> int:
        return hash(self.consecutive)  # Everything else changes as it runs or loads a state.


def loss_scale(stated: Mapping[str, Any]) -> float | DynamicGradScaler:
    settings = DEFAULTS | dict(stated)
    if settings["fixed"]:
        return settings["fixed"]
    initial = 2.0 ** settings["power"]
    return FileScaler(
        initial_scale=initial,
        growth_interval=settings["growth_interval"],
        hysteresis=settings["hysteresis"],
        min_scale=settings["min_scale"] or torch.finfo(torch.float32).tiny,  # Older files write 0 for "no floor".
        max_scale=max(initial, 2.0**32),
        consecutive=settings["consecutive"],
    )
