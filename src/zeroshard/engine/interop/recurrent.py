"""Layers that need more than a view in their `__dict__`: recurrent layers, and large embeddings on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine.special import sparse_embedding

if TYPE_CHECKING:
    from zeroshard.engine.bucket import Attribute


def adapt(attributes: Sequence[Attribute]) -> list[nn.RNNBase]:
    """Mark a bucket's large embeddings, and return its recurrent layers.

    Those compute with a list of their weights that they keep, so they must be told of each bind and unbind.
    """
    for owner, name, p in attributes:
        if isinstance(owner, nn.Embedding) and name == "weight" and not owner.sparse and sparse_embedding.suits(p):
            p.grad_may_be_sparse = True
    return list(dict.fromkeys(owner for owner, _, _ in attributes if isinstance(owner, nn.RNNBase)))


def dense_if_seen(param: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    """A gradient that is sparse only at our request must be dense again if a hook or `autograd.grad` gets it."""
    seen = _compat.gradient_hooks(param) or torch.is_grad_enabled() or not _compat.in_plain_backward()
    return grad.to_dense() if seen and grad is not None else grad
