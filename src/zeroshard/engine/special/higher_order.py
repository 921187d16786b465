"""What `param.grad` is after a backward pass that keeps its graph."""

from __future__ import annotations

from typing import Any

import torch

from zeroshard.engine.param import ParamState
from zeroshard.errors import ZeroshardError


class GradWithoutGraph(torch.autograd.Function):
    """After `backward(create_graph=True)`, a gradient that refuses to be differentiated instead of seeming constant."""

    @staticmethod
    def forward(ctx: Any, param: torch.Tensor, p: ParamState) -> torch.Tensor:
        ctx.param_name = p.name
        return p.new_grad()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> None:
        raise ZeroshardError(
            f"{ctx.param_name}.grad is averaged over the ranks and has no graph. "
            "To differentiate gradients, take them with `torch.autograd.grad(..., create_graph=True)`."
        )
