"""The buckets of frozen, quantised weights. See Note [Quantised weights]."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.forward import ForwardHooks
from zeroshard.engine.setup import initial_values
from zeroshard.engine.setup.plan import PlannedParam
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


def shard(bucket: Bucket, planned: Sequence[PlannedParam], undo: contextlib.ExitStack) -> list[Part]:
    """Fill a new bucket, and turn these parts into sharded tensors. Every rank calls this, and it blocks."""
    members = [Part(each, bucket, place) for place, each in enumerate(planned)]
    initial_values.fill(bucket, members)
    for part in members:
        storage = ShardedStorage(bucket.context, part.master, part.name, bucket, owner=bucket)
        parts.become_sharded(parts.aliases_of(part.param, part.module), storage, bucket.context.device)
        if vars(part.module).get(_compat.REPACKS_FOR_THE_CPU):  # which would change the weight's shape
            undo.callback(setattr, part.module, _compat.REPACKS_FOR_THE_CPU, True)
            setattr(part.module, _compat.REPACKS_FOR_THE_CPU, False)
    return members


def unshard_on_use(members: Sequence[Part], forward: ForwardHooks) -> None:
    """Within a pass, an operation on a part unshards its whole bucket. Anywhere else it reads just that part."""
    reference = weakref.ref(forward)

    def unshard(bucket: Bucket) -> None:
        hooks = reference()
        if hooks is not None and (hooks.running or _compat.in_backward()):
            hooks.prefetcher.unshard(bucket)

    for part in members:
        part.bucket.before_read = unshard


def move_small_parts(model: nn.Module, device: torch.device) -> None:
    """Those that stay whole beside sharded ones. Their library would have moved them with their parameter."""
    for param in model.parameters():
        found = parts.parts_of(param).values()
        if any(isinstance(part, ShardedTensor) for part in found):
            for part in found:
                if part.device != device:
                    parts.become_plain([part], part.to(device))


def release(members: Sequence[Part]) -> None:
    """Make them plain and whole again. It blocks."""
    for part in members:
        assert isinstance(part.param, ShardedTensor)
        parts.become_plain(parts.aliases_of(part.param, part.module), whole(part.param))
        if (storage := part.master.holder()) is not None and storage.materialized is None:
            storage.materialize(part.param)
