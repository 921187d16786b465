"""A large embedding's gradient, kept as the rows that were looked up. Whole, it would be the step's peak of memory."""

from __future__ import annotations

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine.param import ParamState

_LARGE = 1 << 20  # elements


def is_large_table(owner: nn.Module, name: str, p: ParamState) -> bool:
    """Say whether a module's attribute is an embedding that should be asked for a sparse gradient."""
    return isinstance(owner, nn.Embedding) and name == "weight" and not owner.sparse and _suits(p)


def dense_if_seen(param: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    """Make a gradient dense again if a hook or `autograd.grad` gets it, since it is sparse only at our request."""
    seen = _compat.gradient_hooks(param) or torch.is_grad_enabled() or not _compat.in_plain_backward()
    return grad.to_dense() if seen and grad is not None else grad


def _suits(p: ParamState) -> bool:
    """Say whether the table is large, and on the CPU. On an accelerator, picking rows would stall the host."""
    usual = p.usual_grad_dtype in (torch.float32, torch.bfloat16) and p.bucket.context.device.type == "cpu"
    return usual and p.dtensor is None and len(p.shape) == 2 and p.split.numel >= _LARGE


def as_rows(p: ParamState, grad: torch.Tensor) -> SparseEmbeddingGrad | None:
    """Return a sparse gradient in a form that a transport can send, or None if it must be made dense."""
    if grad.sparse_dim() == 1 and grad.dtype == p.usual_grad_dtype and _suits(p):
        return SparseEmbeddingGrad(p, grad)
    return None


class SparseEmbeddingGrad:
    """Stands in for the flat, dense gradient, and makes each slice of it when asked."""

    def __init__(self, p: ParamState, grad: torch.Tensor) -> None:
        indices, self._values = _compat.sparse_parts(grad.detach())
        self._rows = indices[0]
        self._pool = p.bucket.context.tiers.pool
        self._numel = p.split.numel
        self.dtype = grad.dtype

    def numel(self) -> int:
        return self._numel

    def __getitem__(self, part: slice) -> torch.Tensor:
        start, stop, _ = part.indices(self._numel)
        width = self._values.shape[1]
        first_row = start // width
        stop_row = -(-stop // width)
        within = (self._rows >= first_row) & (self._rows < stop_row)
        numel = (stop_row - first_row) * width
        flat = self._pool.take(numel, self.dtype) if numel < self._numel else self._values.new_empty(numel)
        flat.zero_().view(-1, width).index_add_(0, self._rows[within] - first_row, self._values[within])
        return flat[start - first_row * width : stop - first_row * width]
