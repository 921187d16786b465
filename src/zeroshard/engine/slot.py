"""The engine's record of one parameter."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.backing import Backing
from zeroshard.tensor.sharded import ShardedParameter, ShardedTensor, users_attributes


class Slot:
    """A parameter's place in its bucket. `index` counts through all buckets in order."""

    engine: Any  # the Engine; a parameter leads to it through this record

    def __init__(self, index: int, name: str, param: Any, like: torch.Tensor, bucket: Bucket, at: int) -> None:
        self.index, self.name, self.param, self.bucket = index, name, param, bucket
        self.like = like  # on the meta device, with the parameter's sizes and strides
        self.shape, self.stride = like.shape, like.stride()
        self.split, self.master, self.grad = bucket.splits[at], bucket.masters[at], bucket.grads[at]
        self.lent = False  # to a module's forward, since the last step
        self.widened = param.dtype != bucket.dtype
        # A contiguous gradient of this dtype is flat already.
        self.usual_dtype = bucket.compute if like.is_contiguous() and bucket.compute.is_floating_point else None
        self.node: Any = None
        self.unit: nn.Module | None = None
        self.by_rows = False  # whether we have its module give a sparse gradient, which the user must never see

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        """The parameter, within its whole bucket."""
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.split.offset)

    def is_compiled(self, owner: nn.Module) -> bool:
        """Whether torch.compile covers its unit, or failing a unit the module that owns it."""
        return _compat.is_compiled(owner if self.unit is None else self.unit)

    def shard(self) -> None:
        """Turn the parameter into a sharded one, in place, and free its whole values."""
        backing = Backing(self.bucket.home, self.master, self.name, self.bucket, self.bucket)
        sharded = _sharded_class(getattr(self.param, "original", self.param.__class__)).over(
            backing, self.shape, self.stride
        )
        sharded._slot = weakref.ref(self)
        grad = self.param.grad
        self.become(sharded)
        with _compat.no_torch_function():
            self.param.grad_dtype = None  # take 16-bit gradients as they come
            self.param.grad = None if grad is None or grad.is_sparse else grad.to(self.param.device, self.param.dtype)
        self.witness = _compat.witness(self.param)

    def become(self, new: torch.Tensor) -> None:
        """Give the parameter object the contents of `new`, and keep what the user attached to it."""
        param = self.param
        with _compat.no_torch_function():
            frozen, hooks = not param.requires_grad, (param._backward_hooks, param._post_accumulate_grad_hooks)
            new.__dict__.update(users_attributes(param))
            _compat.accumulation_node(param).register_prehook(functools.partial(_refuse_old_graph, self.name))
            param.grad = None
            _compat.swap(param, new)
            if not isinstance(new, ShardedTensor):  # a graph or a DDP wrapper may hold on to it
                new.data = torch.empty(0, dtype=new.dtype, device=new.device)
            param.requires_grad_(True)
            if hooks[0] is not None:
                param._backward_hooks = hooks[0]
            if hooks[1] is not None:
                param._post_accumulate_grad_hooks = hooks[1]
            param.requires_grad_(not frozen)

    def cut_aliases_loose(self) -> None:
        """The shards are going away; tensors that the user still holds keep their values."""
        for backing in (self.master.holder(), self.grad.holder()):
            if backing is not None and backing.private is None:
                backing.cut_loose()

    def owns(self, grad: torch.Tensor | None) -> bool:
        """Whether `grad` is the tensor that stands for this slot's gradient shard."""
        return (
            isinstance(grad, ShardedTensor)
            and (backing := grad._backing) is self.grad.holder()
            and backing.private is None
            and (grad._entire or grad.stride() == self.stride)
        )

    def new_grad(self) -> torch.Tensor:
        backing = Backing(self.bucket.home, self.grad, f"{self.name}.grad", keeper=self.bucket)
        grad = ShardedTensor.over(backing, self.shape, self.stride)
        grad._entire = True
        return grad


def slot_of(param: torch.Tensor) -> Slot | None:
    """The record of a prepared parameter; None for any other tensor, or once its model is gone."""
    return param._slot() if isinstance(param, ShardedParameter) else None


@functools.cache
def _sharded_class(original: type) -> Any:
    if original is nn.Parameter:
        return ShardedParameter
    cls = type(original.__name__, (ShardedParameter, original), {"original": original})
    _compat.allow_foreach(cls)
    return cls


def _refuse_old_graph(name: str, grads: object) -> None:
    raise ZeroshardError(
        f"This graph uses {name} from the other side of prepare(), release() or gathered(). Run forward again."
    )
