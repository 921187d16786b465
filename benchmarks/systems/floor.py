"""Forward and backward alone: no communication, no update, and no fp32 copy of 16-bit weights."""

import torch
from torch import Tensor, nn

from benchmarks.systems.loop import Setting, Step, accumulate
from benchmarks.workloads import Batch


def set_up(model: nn.Module, setting: Setting) -> Step:
    if setting.precision == "bf16":
        model.to(torch.bfloat16)

    def step(batches: list[Batch]) -> Tensor:
        loss = accumulate(model, batches)
        model.zero_grad()
        return loss

    return step
