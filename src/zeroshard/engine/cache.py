"""At stage 3, keeps buckets unsharded from one pass without gradients to the next, as `generate` makes them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from zeroshard import _compat
from zeroshard.comm.control.session import Session
from zeroshard.engine.bucket import Bucket
from zeroshard.tensor.context import ShardContext

Result = TypeVar("Result")
_GROWTH = 1.25


class Keepers:
    """The models of a session that may have kept buckets. Any model's training needs their room."""

    def __init__(self, session: Session) -> None:
        self.all: weakref.WeakSet[KeptBuckets] = weakref.WeakSet()

    def release(self) -> None:
        for kept in list(self.all) if self.all else ():
            kept.release()


class KeptBuckets:
    """A bucket stays once a second pass has gathered it, so a single pass, as a reference model makes, keeps nothing.

    They take at most half of the memory that is free, which leaves the rest to a growing cache of keys and values.
    A pass with a larger input than the earlier ones may need more. On an accelerator its operations are therefore
    watched, and if one runs out of memory, the buckets go and it runs again.
    """

    def __init__(self, context: ShardContext, reshard: Callable[[], None]) -> None:
        self.buckets: set[Bucket] = set()
        self._context = context
        self._reshard = reshard
        self._keepers = context.session.shared(Keepers)
        self._first_passes: dict[Bucket, int] = {}  # in which each was gathered
        self._passes = 0
        self._version = 0
        self._nbytes = 0
        self._room = 0
        self._largest_input = 0  # of a pass that has been watched
        self.awaits_input = False  # whether `watch` has yet to see this pass's

    def begin_pass(self) -> None:
        """On the loop's thread, for a pass without gradients."""
        context = self._context
        free = context.tiers.free_bytes(context.mesh.shard_size) if self._first_passes else 0
        if self._version != context.session.version or free < self._nbytes / 2:
            self.release()
        self._keepers.all.add(self)
        self._version = context.session.version
        self._passes += 1
        self._room = (free + self._nbytes) // 2 if self._first_passes else 0
        context.transport.offer_room(self._room)
        self.awaits_input = self._room > 0 and not context.on_host

    def watch(self, first_input: torch.Tensor) -> _compat.Intercepting | None:
        """Given the first tensor that the pass hands to a unit: a context for the rest of it, if it needs one."""
        self.awaits_input = False
        if first_input.numel() <= _GROWTH * self._largest_input:
            return None
        self._largest_input = first_input.numel()
        return _compat.Intercepting(self.making_room)

    def making_room(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Call the function and, if memory runs out, call it again without the kept buckets."""
        try:
            return function(*args, **kwargs)
        except torch.OutOfMemoryError:
            if not self.buckets:
                raise
        self.release()
        return function(*args, **kwargs)

    def note(self, bucket: Bucket) -> None:
        """That pass has gathered the bucket."""
        is_again = self._first_passes.setdefault(bucket, self._passes) < self._passes
        if is_again and self._nbytes + bucket.nbytes <= self._context.transport.agreed_room(self._room):
            self.buckets.add(bucket)
            self._nbytes += bucket.nbytes

    def release(self) -> None:
        self._keepers.all.discard(self)
        self._first_passes.clear()
        self._nbytes = 0
        self._room = 0
        self._largest_input = 0
        self.awaits_input = False
        if self.buckets:
            self.buckets.clear()
            self._reshard()
