"""One training loop, which runs in plain PyTorch and under zeroshard, and the comparison of the two."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.optim import Optimizer

import zeroshard
from zeroshard import _compat
from zeroshard.check.exchange import largest_of_all_ranks
from zeroshard.check.results import Outcome, Result
from zeroshard.demo.model import BYTE_VALUES, GPT

STEPS = 6  # from the fourth on, the host runs ahead of an accelerator
_PASSES = 2
_LATE_SECONDS = 0.004


class Trace(NamedTuple):
    """What a run saw on this rank."""

    losses: list[torch.Tensor]
    norms: list[torch.Tensor]
    weights: torch.Tensor


class LateBlocks(nn.Module):
    """Holds up one rank after another, within forward and backward, so that a missing wait spoils a value."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self._calls = 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._calls += 1
        for index, block in enumerate(self.blocks):
            if (self._calls + index) % dist.get_world_size() == dist.get_rank():
                _be_late(x)
                if x.requires_grad:
                    x.register_hook(_be_late)
            x = block(x)
        return x


def _be_late(tensor: torch.Tensor) -> None:
    time.sleep(_LATE_SECONDS)
    _compat.keep_busy(tensor.device, _LATE_SECONDS)


def new_model(device: torch.device, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    model = GPT(width=32, depth=3, heads=2, context=16)
    model.add_module("blocks", LateBlocks(model.blocks))
    return model.to(device)


def new_optimizer(model: nn.Module, kind: str) -> Optimizer:
    """SGD shows a wrong factor, which Adam hides. With a smaller `eps`, Adam would magnify gradients' last bits."""
    if kind == "SGD":
        return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)


def prepared(device: torch.device, kind: str, seed: int = 0, **options: Any) -> tuple[nn.Module, Any]:
    model = new_model(device, seed)
    units = [type(model.get_submodule("blocks.blocks.0"))]
    return zeroshard.prepare(model, new_optimizer(model, kind), zeroshard.Config(units=units, **options))


def train(model: nn.Module, optimizer: Any, steps: Iterable[int], is_sharded: bool = True) -> Trace:
    """Learn to count, with accumulation and clipping. Nothing is read from the device before the end."""
    device = next(model.parameters()).device
    losses, norms = [], []
    batches = [_batches_of(step).to(device) for step in steps]
    for passes in batches:
        for tokens in passes:
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            losses.append(loss.detach())
            if is_sharded:
                optimizer.backward(loss / _PASSES)
            else:
                (loss / _PASSES).backward()
        if not is_sharded:
            _average_gradients(model)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
    return Trace(losses, norms, weights_of(model))


def _batches_of(step: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    return (torch.randint(32, (_PASSES, 2, 1), generator=generator) + torch.arange(17)) % BYTE_VALUES


def _average_gradients(model: nn.Module) -> None:
    grads = [param.grad for param in model.parameters() if param.grad is not None]
    flat = torch.cat([grad.flatten() for grad in grads])
    dist.all_reduce(flat)
    for grad, total in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
        grad.copy_(total.view_as(grad) / dist.get_world_size())


def weights_of(model: nn.Module) -> torch.Tensor:
    return torch.cat([tensor.flatten().cpu() for tensor in model.state_dict().values()])


@functools.cache
def plain_run(device: torch.device, kind: str) -> Trace:
    model = new_model(device)
    return train(model, new_optimizer(model, kind), range(STEPS), is_sharded=False)


def compare(trace: Trace, device: torch.device, kind: str, limit: float) -> Result:
    """Hold a run to plain PyTorch's. Every rank calls this, and all get the same result.

    Each difference is a share of how much plain PyTorch's value has moved in the run or, for a norm, of its size.
    """
    plain = plain_run(device, kind)
    losses = torch.stack(plain.losses)
    start = weights_of(new_model(device))
    differences = {
        "weights": (trace.weights - plain.weights).norm() / (plain.weights - start).norm(),
        "gradient norms": (torch.stack(trace.norms) / torch.stack(plain.norms) - 1).abs().max(),
        "losses": (torch.stack(trace.losses) - losses).abs().max() / (losses.max() - losses.min()),
    }
    worst = {name: largest_of_all_ranks(value.item()) for name, value in differences.items()}
    name = max(worst, key=worst.__getitem__)
    value, rank = worst[name]
    if value <= limit:
        return Result(Outcome.PASSED, f"within {value:.0e} of plain PyTorch")
    return Result(Outcome.FAILED, f"rank {rank}'s {name} are off by {value:.1e}, where the limit is {limit:.0e}")
