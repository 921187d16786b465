"""The engine's record of one parameter: its place in its bucket, and where its gradient stands."""

from __future__ import annotations

import enum
import functools
import weakref
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.setup.plan import PlannedParam
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.sharded import ShardedParameter, ShardedTensor, original_class, users_attributes
from zeroshard.tensor.storage import ShardedStorage


class GradState(enum.Enum):
    """What `param.grad` is. The user may assign or clear it at any time, so this is read off it and never stored."""

    NONE = enum.auto()
    SHARDED = enum.auto()  # the averaged gradient, in the bucket's gradient shards
    LOCAL = enum.auto()  # this rank's own, from no_sync() or from the user, and still to be averaged
    SHARDED_PLUS_LOCAL = enum.auto()  # an averaged one, to which passes under no_sync() have added
    PARTIAL = enum.auto()  # averaged over the shard ranks, but not yet over the replicas. See Note [Partial averages]


UNAVERAGED = (GradState.LOCAL, GradState.SHARDED_PLUS_LOCAL, GradState.PARTIAL)


class ParamState:
    """One prepared parameter. No method here involves another rank, unless it says so.

    `master` and `grad_shard` are this rank's shards of its values and of its averaged gradient. Either may be empty,
    since ranks divide the bucket and not each parameter.
    """

    def __init__(self, owner: object, index: int, planned: PlannedParam, bucket: Bucket, place: int) -> None:
        param = planned.param
        self.owner = owner  # its engine, which the step never needs from here. See `engine_for`
        self.index = index  # among all the model's parameters, bucket after bucket
        self.name = planned.name
        self.param: Any = param  # a PreparedParameter, except within `gathered`
        self.dtensor = planned.dtensor  # the one around it, if there is one. See Note [Model parallelism]
        self.outer = planned.outer  # what modules and optimizers hold
        self.division = planned.division
        self.bucket = bucket

        self.like = like = planned.like()  # on the meta device, with the parameter's sizes and strides
        self.shape = like.shape
        self.stride = like.stride()
        self.split = bucket.splits[place]
        self.master = bucket.param_masters[place]
        self.grad_shard = bucket.param_grads[place]
        if self.division is not None:
            self.master.divided_between = self.grad_shard.divided_between = self.division.groups
        self.original_dtype = param.dtype  # before `prepare`
        self.master_is_wider = param.dtype != bucket.dtype
        # A contiguous gradient of this dtype is in the bucket's order already.
        is_usual = like.is_contiguous() and bucket.compute_dtype.is_floating_point
        self.usual_grad_dtype = bucket.compute_dtype if is_usual else None

        self.accumulation_node: _compat.Node = None  # autograd keeps it, with our hook, only while it is held
        self.dtensors_node: _compat.Node = None  # the DTensor's own, which only a custom autograd function reaches
        self.node_hooks: list[dict[int, Any]] = []  # the tables of its accumulation nodes, from before `prepare` too
        self.bound_since_step = False
        self.is_own = False  # whether this rank has whole values of its own for it, in place of the shards
        self.grad_may_be_sparse = False  # at our own request, so the user must never see that

    def make_view(self, unsharded: torch.Tensor) -> torch.Tensor:
        """Return the parameter as a plain tensor, within its unsharded bucket."""
        return unsharded.as_strided(self.shape, self.stride, unsharded.storage_offset() + self.split.offset)

    def like_outer(self, local: torch.Tensor) -> Any:
        """Return a tensor in this parameter's layout as the user gets it: within a DTensor, if the parameter is."""
        return local if self.dtensor is None else self.dtensor.around(local)

    def shard(self, cls: type[ShardedParameter]) -> None:
        """Turn the parameter into a `cls` over its master, in place, and free its whole values."""
        storage = ShardedStorage(self.bucket.context, self.master, self.name, self.bucket, owner=self.bucket)
        sharded = cls.standing_for(original_class(self.param)).over(storage, self.shape, self.stride)
        sharded._param_state = weakref.ref(self)
        grad = self.param.grad
        earlier_hooks = _compat.python_hooks_of(_compat.accumulation_node(self.param))
        self.node_hooks = [dict(table) for table in earlier_hooks if table]
        self.become(sharded)
        with _compat.no_torch_function():
            self.param.grad_dtype = None  # take 16-bit gradients as they come
            if grad is not None and not grad.is_sparse:
                self.param.grad = grad.to(self.param.device, self.param.dtype)
        self.version_probe = _compat.version_probe(self.param)

    def become(self, new: torch.Tensor) -> None:
        """Give the parameter object the contents of `new`, and keep what the user attached to it."""
        param = self.param
        with _compat.no_torch_function():
            requires_grad = param.requires_grad
            gradient_hooks = _compat.gradient_hooks(param)
            accumulation_hooks = _compat.accumulation_hooks(param)
            new.__dict__.update(users_attributes(param))
            _compat.accumulation_node(param).register_prehook(functools.partial(_refuse_old_graph, self.name))
            param.grad = None

            _compat.swap(param, new)
            old = new
            if not isinstance(old, ShardedTensor):  # a graph or a DDP wrapper may hold on to it
                old.data = torch.empty(0, dtype=old.dtype, device=old.device)

            param.requires_grad_(True)
            _compat.set_hooks(param, gradient_hooks, accumulation_hooks)
            param.requires_grad_(requires_grad)

    def grad_state(self) -> GradState:
        """Say what `param.grad` is now. Call it within `_compat.no_torch_function`."""
        grad = _compat.grad_of(self.param)
        if grad is None:
            return GradState.NONE
        if not isinstance(grad, ShardedTensor):
            return GradState.LOCAL
        storage = grad._sharded_storage
        is_our_shard = storage is self.grad_shard.holder() and storage.materialized is None
        if not is_our_shard or not (grad._entire or grad.stride() == self.stride):
            return GradState.LOCAL
        if storage.unsynced is not None:
            return GradState.SHARDED_PLUS_LOCAL
        return GradState.PARTIAL if self.bucket.has_partial_grads else GradState.SHARDED

    def new_grad(self) -> torch.Tensor:
        """Make a tensor for `param.grad`, which stands for the whole averaged gradient."""
        storage = ShardedStorage(self.bucket.context, self.grad_shard, f"{self.name}.grad", owner=self.bucket)
        grad = ShardedTensor.over(storage, self.shape, self.stride)
        grad._entire = True
        return grad

    def materialize_aliases(self) -> None:
        """Have the sharded tensors that the user still holds outlive the shards, once the parameter is plain again."""
        if (storage := self.master.holder()) is not None and storage.materialized is None:
            storage.materialize(None if self.is_own else self.param)
        if (storage := self.grad_shard.holder()) is not None and storage.materialized is None:
            storage.materialize()


def state_of(param: object) -> ParamState | None:
    """Return a prepared parameter's record. It is None for all else, within `gathered`, and once the model is gone."""
    reference = getattr(param, "_param_state", None)
    return None if reference is None else reference()


def _refuse_old_graph(name: str, grads: object) -> None:
    raise ZeroshardError(
        f"This graph uses {name} from the other side of prepare(), release() or gathered(). Run forward again."
    )
