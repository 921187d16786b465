"""The optimizers and schedulers that `Accelerator.prepare` builds and hands out."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch import nn
from torch.optim import Optimizer

from zeroshard import ZeroshardError, frameworks
from zeroshard.configfile import Arguments, ConfigFile
from zeroshard.integrations import _models
from zeroshard.integrations.deepspeed.engine import DeepSpeedEngine
from zeroshard.integrations.deepspeed.optimizer import ZeroOptimizer


class Stepped(AcceleratedOptimizer):
    """Accelerate's wrapper, without its scaler and its round trip of the whole state through `state_dict`."""

    updates_the_unused = False
    after_step: Callable[[], None] | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.gradient_state.sync_gradients and self.updates_the_unused:
            frameworks.give_zeros_to_the_unused(self.optimizer)
        super().step(closure)
        if self.gradient_state.sync_gradients and self.after_step is not None:
            self.after_step()

    @property
    def step_was_skipped(self) -> bool:
        return getattr(self.optimizer, "step_was_skipped", False)

    @property
    def loss_scale(self) -> float:
        return getattr(self.optimizer, "loss_scale", 1.0)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"after_step": None}


class OfEngine(Stepped):
    """Under DeepSpeed the engine steps and clears, within `accelerator.backward`. The script's calls do nothing."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        super().__init__(engine.optimizer)
        self._engine = engine
        self._micro_steps = engine.micro_steps  # as of the last call of `step`

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        earlier, self._micro_steps = self._micro_steps, self._engine.micro_steps
        first = self.param_groups[0]["params"][:1]
        has_gradients = self._engine.held_gradients or any(param.grad is not None for param in first)
        if self.gradient_state.sync_gradients and has_gradients and earlier == self._micro_steps:
            raise ZeroshardError(
                "With a DeepSpeed config, accelerator.backward() steps the first optimizer that was prepared, and "
                "optimizer.step() does nothing, so these gradients would never be used. Call model.step(), or pass all "
                "models and optimizers in one prepare(), or replace the config by `--set stage=3`."
            )

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """The engine has cleared them."""


def inner(optimizer: Optimizer) -> Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer | ZeroOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def optimizers_of(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Those that train this model alone."""
    own = set(model.parameters())
    return [inner(optimizer) for optimizer in optimizers if _models.parameters_of(optimizer) <= own]


def build_optimizer(file: ConfigFile | None, dummy: DummyOptim) -> Optimizer:
    if file is None:
        raise ZeroshardError(
            "A DummyOptim stands for a config file's `optimizer` section, and there is no file. "
            "Pass one as `zero=`, or use a real optimizer."
        )
    more = {name: dummy.kwargs[name] for name in ("betas", "eps") if name in dummy.kwargs}
    values = Arguments(lr=dummy.lr, weight_decay=dummy.weight_decay, **more)
    # The dummy's own defaults fill an "auto", but contradict nothing.
    blank = DummyOptim(())
    unstated: dict[str, Any] = {key: None for key in ("lr", "weight_decay") if vars(dummy)[key] == vars(blank)[key]}
    return file.fill(dataclasses.replace(values, **unstated)).suggest(values).build_optimizer(dummy.params)


def build_scheduler(file: ConfigFile | None, dummy: DummyScheduler, optimizer: Optimizer, ranks: int) -> Any:
    """A dummy counts the steps of one process that reads all the data. `ranks` share them."""
    if file is not None and file.has_scheduler:
        total = dummy.total_num_steps and math.ceil(dummy.total_num_steps / ranks)
        known = Arguments(warmup_steps=dummy.warmup_num_steps or None, total_steps=total)
        peak = dummy.optimizer.lr if isinstance(dummy.optimizer, DummyOptim) else optimizer.defaults["lr"]
        return (
            file.fill(known).suggest(Arguments(lr=peak, warmup_steps=dummy.warmup_num_steps)).build_scheduler(optimizer)
        )
    if dummy.lr_scheduler_callable is not None:
        return dummy.lr_scheduler_callable(optimizer)
    raise ZeroshardError(
        "A DummyScheduler stands for a config file's `scheduler` section, and there is none. "
        "Pass such a file as `zero=`, or use a real scheduler."
    )
