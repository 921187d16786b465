"""DeepSpeed's learning-rate schedules, as torch schedulers with DeepSpeed's names, arguments and defaults.

`last_epoch` is the number of optimizer steps taken. DeepSpeed's own counter starts at -1, one behind it, which is why
the first two steps of a warm-up share a rate. That counter is `last_batch_iteration`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Rates = float | Sequence[float]


def _each_group(optimizer: Optimizer, rates: Rates) -> list[float]:
    count = len(optimizer.param_groups)
    if not isinstance(rates, Sequence):
        return [rates] * count
    if len(rates) != count:
        raise ValueError(f"{list(rates)} lists {len(rates)} values for {count} parameter groups")
    return list(rates)


def _warmed(done: int, steps: int, kind: str) -> float:
    """How far a warm-up has come, from 0 to 1."""
    if done >= steps:
        return 1.0
    return max(done, 0) / steps if kind == "linear" else math.log(max(done, 0) + 1, steps)


class _Curve(LRScheduler):
    """Its state is its position alone, so a resumed run follows the settings that it is given now."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        super().__init__(optimizer)
        self.last_batch_iteration = last_batch_iteration

    @property
    def last_batch_iteration(self) -> int:
        return self.last_epoch - 1

    @last_batch_iteration.setter
    def last_batch_iteration(self, position: int) -> None:
        self.last_epoch = position + 1

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is not None:
            self.last_batch_iteration = last_batch_iteration - 1
        super().step()

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Older checkpoints have torch's name for the position."""
        self.last_epoch = state_dict.get("last_epoch", state_dict.get("last_batch_iteration", -1) + 1)
        self._last_lr = self.get_lr()


class WarmupLR(_Curve):
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        own = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        self.lows = _each_group(optimizer, warmup_min_lr)
        self.highs = _each_group(optimizer, own if warmup_max_lr is None else warmup_max_lr)
        self.warmup_steps = max(warmup_num_steps, 2)
        self.warmup_type = warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def _height(self, done: int) -> float:
        return _warmed(done, self.warmup_steps, self.warmup_type)

    def get_lr(self) -> list[Any]:
        height = self._height(self.last_epoch - 1)
        return [low + (high - low) * height for low, high in zip(self.lows, self.highs, strict=True)]


class WarmupDecayLR(WarmupLR):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = 1e-3,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_steps = total_num_steps
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _height(self, done: int) -> float:
        if done < self.warmup_steps:
            return super()._height(done)
        return max(self.total_steps - done, 0) / max(self.total_steps - self.warmup_steps, 1)


class WarmupCosineLR(_Curve):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 1e-4,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_steps = total_num_steps
        self.warmup_steps = max(warmup_num_steps, 2)
        self.warmup_type = warmup_type
        self.first_ratio = warmup_min_ratio
        self.last_ratio = cos_min_ratio
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[Any]:
        done = self.last_epoch - 1
        if done < 0:
            floor = height = 0.0
        elif done < self.warmup_steps:
            floor = self.first_ratio
            height = _warmed(done, self.warmup_steps, self.warmup_type)
        else:
            progress = (self.last_epoch - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1)
            floor = self.last_ratio
            height = math.cos(math.pi / 2 * min(progress, 1)) ** 2
        return [base * (floor + (1 - floor) * height) for base in self.base_lrs]


class LRRangeTest(_Curve):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: Rates = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        self.lows = _each_group(optimizer, lr_range_test_min_lr)
        self.interval = lr_range_test_step_size
        self.rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[Any]:
        intervals = self.last_epoch // self.interval if self.staircase else self.last_epoch / self.interval
        return [low * (1 + self.rate * intervals) for low in self.lows]


class OneCycle(_Curve):
    """Up, down, then a slow decay. Adam's first beta moves the opposite way."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: Rates,
        cycle_max_lr: Rates,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: Rates = 0.8,
        cycle_max_mom: Rates = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        self.lows = _each_group(optimizer, cycle_min_lr)
        self.highs = _each_group(optimizer, cycle_max_lr)
        self.low_betas = _each_group(optimizer, cycle_min_mom)
        self.high_betas = _each_group(optimizer, cycle_max_mom)
        self.up = cycle_first_step_size
        self.up_stairs = cycle_first_stair_count
        self.down = self.up if cycle_second_step_size is None else cycle_second_step_size
        self.down_stairs = self.up_stairs if cycle_second_stair_count is None else cycle_second_stair_count
        self.decay_steps = decay_step_size
        self.lr_decay = decay_lr_rate
        self.beta_decay = decay_mom_rate
        self.moves_betas = cycle_momentum and "betas" in optimizer.defaults
        super().__init__(optimizer, last_batch_iteration)

    def _position(self) -> tuple[float, float]:
        """The height within the cycle, from 0 to 1, and the decay intervals since its end."""
        past = self.last_epoch - self.up - self.down
        if past >= 0:
            return 0.0, past / self.decay_steps if self.decay_steps else 0.0
        rising = self.last_epoch <= self.up
        steps, span, stairs = (
            (self.last_epoch, self.up, self.up_stairs) if rising else (-past, self.down, self.down_stairs)
        )
        return (steps * stairs // span / stairs if stairs else steps / span), 0.0

    def get_lr(self) -> list[Any]:
        height, intervals = self._position()
        decay = 1 + self.lr_decay * intervals
        return [(low + (high - low) * height) / decay for low, high in zip(self.lows, self.highs, strict=True)]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        if not self.moves_betas:
            return
        height, intervals = self._position()
        for group, low, high in zip(self.optimizer.param_groups, self.low_betas, self.high_betas, strict=True):
            beta = (high - (high - low) * height) * (1 + self.beta_decay * intervals)
            # DeepSpeed takes the first step at the low value, and fixes the second beta.
            group["betas"] = (beta if self.last_epoch else low, 0.99)
