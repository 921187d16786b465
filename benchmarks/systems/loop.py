"""The ordinary training loop, which every system runs unless it has a loop of its own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Batch

MAX_GRAD_NORM = 1.0
ADAMW: dict[str, Any] = {"weight_decay": 0.01, "fused": True}

# Makes one optimizer step over the batches, and returns their mean loss.
Step = Callable[[list[Batch]], Tensor]
Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Setting:
    device: torch.device
    precision: str
    passes: int
    # Reduce gradients after the last pass only.
    no_sync: bool
    # Keep the shards of parameters, gradients and optimizer state on the host.
    offload: bool
    learning_rate: float


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def adamw(model: nn.Module, setting: Setting) -> torch.optim.Optimizer:
    return torch.optim.AdamW(trainable(model), lr=setting.learning_rate, **ADAMW)


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs).float().flatten(0, -2), targets.flatten())


def accumulate(
    model: nn.Module, batches: list[Batch], no_sync: Context = nullcontext, autocast: Context = nullcontext
) -> Tensor:
    losses = []
    for number, batch in enumerate(batches, 1):
        with no_sync() if number < len(batches) else nullcontext():
            with autocast():
                loss = loss_of(model, batch) / len(batches)
            loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def ordinary_loop(
    model: nn.Module, optimizer: torch.optim.Optimizer, no_sync: Context = nullcontext, autocast: Context = nullcontext
) -> Step:
    def step(batches: list[Batch]) -> Tensor:
        loss = accumulate(model, batches, no_sync, autocast)
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step
