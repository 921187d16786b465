"""Layers that need more than a view in their `__dict__`: recurrent layers, and large embeddings on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine.interop import sparse_embedding
from zeroshard.engine.param import ParamState

if TYPE_CHECKING:
    from zeroshard.engine.bucket import Attribute


class Adapter(Protocol):
    def after_bind(self) -> None: ...

    def after_unbind(self) -> None: ...


class _Recurrent:
    """A recurrent layer computes with a list of its weights that it keeps, and not with its attributes."""

    def __init__(self, layer: nn.RNNBase) -> None:
        self._layer = layer

    def after_bind(self) -> None:
        _compat.rebind_rnn(self._layer)

    def after_unbind(self) -> None:
        _compat.rebind_rnn(self._layer)


class _LargeEmbedding:
    """While it is bound, the layer gives a sparse gradient. See sparse_embedding.py."""

    def __init__(self, layer: nn.Embedding, p: ParamState) -> None:
        self._layer = layer
        self._p = p
        self._made_sparse = False
        p.grad_may_be_sparse = True

    def after_bind(self) -> None:
        layer = self._layer
        is_bound = "weight" in vars(layer)
        is_stock = type(layer).forward is nn.Embedding.forward and "forward" not in vars(layer)
        # Only then does `sparse` change nothing but the layout of the gradient.
        if is_bound and is_stock and not (layer.sparse or layer.scale_grad_by_freq or self._p.is_compiled(layer)):
            self._made_sparse = True
            layer.sparse = True

    def after_unbind(self) -> None:
        if self._made_sparse:
            self._made_sparse = False
            self._layer.sparse = False


def adapters_for(attributes: Sequence[Attribute]) -> list[Adapter]:
    """One for each layer among a bucket's that needs one."""
    adapters: dict[nn.Module, Adapter] = {}
    for owner, name, p in attributes:
        if isinstance(owner, nn.RNNBase):
            adapters[owner] = _Recurrent(owner)
        elif isinstance(owner, nn.Embedding) and name == "weight" and not owner.sparse and sparse_embedding.suits(p):
            adapters[owner] = _LargeEmbedding(owner, p)
    return list(adapters.values())


def dense_if_seen(param: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    """A gradient that is sparse only at our request must be dense again if a hook or `autograd.grad` gets it."""
    seen = _compat.gradient_hooks(param) or torch.is_grad_enabled() or not _compat.in_plain_backward()
    return grad.to_dense() if seen and grad is not None else grad
