"""At stage 3, keeps buckets unsharded from one pass without gradients to the next, as `generate` makes them."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from zeroshard.engine.bucket import Bucket
from zeroshard.memory import meter
from zeroshard.tensor.context import ShardContext


class WeightCaches:
    """The caches of a process group's models. Any model's training needs their memory."""

    def __init__(self) -> None:
        self.in_use: weakref.WeakSet[WeightCache] = weakref.WeakSet()
        # The bytes that the running pass may keep. Ranks that all-gather together must keep the same buckets, so their
        # meeting lowers this to the least of any rank.
        self.limit = 0

    def release(self) -> None:
        for cache in list(self.in_use):
            cache.release()


class WeightCache:
    """One model's. A bucket stays once a second pass has gathered it, so a reference model's one pass keeps nothing.
    It stays from the first if that is known to begin a generation.

    The buckets take at most half of the memory that is free, which leaves the rest to a growing cache of keys and
    values. On an accelerator they also leave each pass what its input may need: see `fit_to`.
    """

    def __init__(self, context: ShardContext, caches: WeightCaches, reshard: Callable[[], None]) -> None:
        self.buckets: set[Bucket] = set()
        self.awaits_input = False  # whether `fit_to` has yet to see this pass's
        self.expects_more_passes = False  # after the one that is about to begin
        self._context = context
        self._caches = caches
        self._reshard = reshard
        self._first_passes: dict[Bucket, int] = {}  # in which each was gathered
        self._passes = 0
        self._version = 0
        self._nbytes = 0
        self._first_input = 0  # the elements of the first pass's
        self._first_need: int | None = None  # the most bytes that the first pass can have taken

    def begin_pass(self) -> None:
        """Decide how much a pass without gradients may keep. The loop's thread calls this."""
        context = self._context
        may_keep = self._first_passes or self.expects_more_passes
        free = context.tiers.free_bytes(context.mesh.shard_size) if may_keep else 0
        if self._version != context.session.version or free < self._nbytes / 2:
            self.release()
        self._version = context.session.version
        self._passes += 1
        self._caches.limit = (free + self._nbytes) // 2 if self._first_passes or self.expects_more_passes else 0
        self.awaits_input = not context.on_host

    def fit_to(self, first_input: torch.Tensor) -> None:
        """Keep less, or release the buckets, if the pass's first tensor is so large that it may need their memory.

        The first pass kept nothing, and cannot have taken more than the device's peak. A later one is taken to need as
        much for each element of its input.
        """
        self.awaits_input = False
        device = self._context.device
        if self._first_passes and self._first_input:
            free = meter.free(device, 1)
            if self._first_need is None:
                self._first_need = free - meter.headroom(device)
            spare = free + self._nbytes - self._first_need * first_input.numel() // self._first_input
            self._caches.limit = max(0, min(self._caches.limit, spare))
            if spare >= self._nbytes or not self.buckets:
                return
            self.release()
        self._first_input = first_input.numel()

    def keep_if_repeated(self, bucket: Bucket) -> None:
        """Keep a bucket that has just been gathered, if an earlier pass gathered it too, and it fits."""
        self._caches.in_use.add(self)
        is_repeated = self._first_passes.setdefault(bucket, self._passes) < self._passes
        if (is_repeated or self.expects_more_passes) and self._nbytes + bucket.nbytes <= self._caches.limit:
            self.buckets.add(bucket)
            self._nbytes += bucket.nbytes

    def release(self) -> None:
        """Reshard the buckets, and start again as before the first pass."""
        self._caches.in_use.discard(self)
        self._first_passes.clear()
        self._nbytes = 0
        self._first_input = 0
        self._first_need = None
        self.awaits_input = False
        if self.buckets:
            self.buckets.clear()
            self._reshard()
