"""At stage 3, keeps buckets unsharded from one pass without gradients to the next, as `generate` makes them."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from zeroshard.comm.control.session import Session
from zeroshard.engine.bucket import Bucket
from zeroshard.tensor.context import ShardContext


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
        if self.buckets:
            self.buckets.clear()
            self._reshard()
