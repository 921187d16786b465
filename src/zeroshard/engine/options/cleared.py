"""On an accelerator, frees the gradient shards after `zero_grad()`, so that forward's activations have their room."""

from __future__ import annotations

from collections.abc import Sequence

from zeroshard.engine.bucket import Bucket
from zeroshard.memory.budget import Budget
from zeroshard.memory.buffer import Kind
from zeroshard.process.hardware import is_accelerator
from zeroshard.tensor.context import ShardContext


class ClearedGradients:
    """A slower rank may still read this one's shards, to log a gradient. So they go once every rank has cleared its.

    On the CPU they stay, since new pages cost more than they save. So do offloaded ones, and those within a budget.
    """

    def __init__(self, context: ShardContext, buckets: Sequence[Bucket]) -> None:
        tiers = context.tiers
        stay = Kind.GRADIENTS in tiers.default or isinstance(tiers, Budget) or not is_accelerator(context.device)
        self._buckets = [] if stay else buckets
        self._transport = context.transport
        self._passes = 0
        self._said: bool | None = False  # what this rank has told the others since the last backward pass

    def after_backward(self) -> None:
        """Every rank calls this."""
        self._passes += 1
        self._said = None if self._buckets else False

    def after_zero_grad(self) -> None:
        """Tell the others now, so that they need not wait for this rank's next batch."""
        if self._said is None and self._all_dropped():
            self._say(True)

    def before_training(self) -> None:
        """Forward begins, with gradients enabled. If this rank has cleared its own, it blocks to hear of the others."""
        if self._said is None:
            self._say(self._all_dropped())
        if self._said and self._transport.all_have_cleared(self._passes):
            for bucket in self._buckets:
                bucket.grad_buffer.free()
        self._said = False

    def _say(self, cleared: bool) -> None:
        self._said = cleared
        self._transport.say_cleared(self._passes, cleared)

    def _all_dropped(self) -> bool:
        return all(shard.holder() is None for bucket in self._buckets for shard in bucket.param_grads)
