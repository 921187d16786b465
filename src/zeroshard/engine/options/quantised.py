"""The buckets of frozen, quantised weights. See Note [Quantised weights]."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket, BucketWatcher
from zeroshard.engine.engine import Engine
from zeroshard.engine.forward import ForwardHooks
from zeroshard.engine.setup import initial_values
from zeroshard.engine.setup.plan import PlannedParam, ShardingPlan
from zeroshard.tensor import parts
from zeroshard.tensor.sharded import ShardedTensor, whole
from zeroshard.tensor.storage import ShardedStorage


class Part:
    """One of a quantised weight's tensors, in its bucket."""

    def __init__(self, planned: PlannedParam, bucket: Bucket, place: int) -> None:
        assert planned.part_of is not None
        self.name = planned.name
        self.param: torch.Tensor = planned.param
        self.module = planned.part_of
        self.bucket = bucket
        self.split = bucket.splits[place]
        self.master = bucket.param_masters[place]

    def make_view(self, unsharded: torch.Tensor) -> torch.Tensor:
        offset = unsharded.storage_offset() + self.split.offset
        return unsharded.as_strided(self.param.shape, self.param.stride(), offset)


def shard(engine: Engine, plan: ShardingPlan) -> None:
    """Fill the buckets of parts, and turn those into sharded tensors. Every rank calls this, and it blocks."""
    unshard_on_use = _UnshardOnUse(engine.forward)
    for bucket, planned in zip(engine.buckets, plan.buckets, strict=True):
        if planned[0].part_of is None:
            continue
        members = [Part(each, bucket, place) for place, each in enumerate(planned)]
        initial_values.fill(bucket, members)
        for part in members:
            storage = ShardedStorage(bucket.context, part.master, part.name, bucket, owner=bucket)
            parts.become_sharded(parts.aliases_of(part.param, part.module), storage, bucket.context.device)
            if vars(part.module).get(_compat.REPACKS_FOR_THE_CPU):  # which would change the weight's shape
                engine.undo.callback(setattr, part.module, _compat.REPACKS_FOR_THE_CPU, True)
                setattr(part.module, _compat.REPACKS_FOR_THE_CPU, False)
        bucket.watchers += (unshard_on_use,)
        engine.undo.callback(_release, members)


class _UnshardOnUse(BucketWatcher):
    """Within a pass, an operation on a part unshards its whole bucket. Anywhere else it reads just that part."""

    def __init__(self, forward: ForwardHooks) -> None:
        self._forward = weakref.ref(forward)  # a bucket never refers to a parameter

    def before_lookup(self, bucket: Bucket) -> None:
        forward = self._forward()
        if forward is not None and (forward.running or _compat.in_backward()):
            forward.scheduler.unshard(bucket)


def move_small_parts(model: nn.Module, device: torch.device) -> None:
    """Move the parts that stay whole beside sharded ones, as their library would have with their parameter."""
    for param in model.parameters():
        found = parts.parts_of(param).values()
        if any(isinstance(part, ShardedTensor) for part in found):
            for part in found:
                if part.device != device:
                    parts.become_plain([part], part.to(device))


def _release(members: Sequence[Part]) -> None:
    """Make the parts plain and whole again, as their model is released. It blocks."""
    with _compat.no_torch_function(), torch.no_grad():
        for part in members:
            assert isinstance(part.param, ShardedTensor)
            parts.become_plain(parts.aliases_of(part.param, part.module), whole(part.param))
            if (storage := part.master.holder()) is not None and storage.materialized is None:
                storage.materialize(part.param)
