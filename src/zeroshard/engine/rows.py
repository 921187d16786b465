"""A large embedding's gradient, kept as the rows that were looked up. Whole, it would be the step's peak of memory."""

from __future__ import annotations

import torch
from torch import nn

from zeroshard.engine.slot import Slot

_LARGE = 1 << 20  # elements


def suits(slot: Slot) -> bool:
    """Only on the CPU: on an accelerator, picking rows would stall the host."""
    usual = slot.usual_dtype in (torch.float32, torch.bfloat16) and slot.bucket.home.device.type == "cpu"
    return usual and len(slot.shape) == 2 and slot.split.numel >= _LARGE


def may_be_sparse(module: nn.Module, slot: Slot) -> bool:
    """Whether setting the module's `sparse` for a while changes nothing but the layout of its weight's gradient."""
    stock = type(module).forward is nn.Embedding.forward and "forward" not in module.__dict__
    return stock and not (module.sparse or module.scale_grad_by_freq or slot.is_compiled(module))


class Rows:
    """Stands in for the flat, dense gradient, and makes each slice of it when asked."""

    def __init__(self, slot: Slot, grad: torch.Tensor) -> None:
        self._rows, self._values = grad.detach()._indices()[0], grad.detach()._values()
        self._pool, self._numel, self.dtype = slot.bucket.home.tiers.pool, slot.split.numel, grad.dtype

    def numel(self) -> int:
        return self._numel

    def __getitem__(self, part: slice) -> torch.Tensor:
        (start, stop, _), width = part.indices(self._numel), self._values.shape[1]
        first, last = start // width, -(-stop // width)
        within = (self._rows >= first) & (self._rows < last)
        numel = (last - first) * width
        flat = self._pool.take(numel, self.dtype) if numel < self._numel else self._values.new_empty(numel)
        flat.zero_().view(-1, width).index_add_(0, self._rows[within] - first, self._values[within])
        return flat[start - first * width : stop - first * width]
