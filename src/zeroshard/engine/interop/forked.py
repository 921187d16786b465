"""Lets a forked child use the weights of the moment of the fork, or refuses it. See Note [Forks]."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket
from zeroshard.errors import ZeroshardError
from zeroshard.memory.shared import ForkFlag
from zeroshard.process import forks
from zeroshard.tensor.context import ShardContext


class ForkedWeights:
    """One model's, on the CPU. An accelerator itself refuses a forked process."""

    def __init__(self, context: ShardContext, buckets: Sequence[Bucket]) -> None:
        self._context = context
        self._buckets = buckets
        if context.on_host:
            forks.call_before(self, ForkedWeights._before_fork)
            forks.call_in_child(self, ForkedWeights._in_child)

    def _before_fork(self) -> None:
        session = self._context.session
        if session.usable and not session.is_forked and session.on_the_loops_thread() and not _compat.in_backward():
            with contextlib.suppress(ZeroshardError):
                for bucket in self._buckets:
                    if bucket.resident:
                        bucket.unshard()  # the last step's all-gather may be in flight
        flags = memoryview(mmap.mmap(-1, 1 + len(self._buckets)))
        is_shared = self._context.transport.connection.p2p.shm is not None
        for index, bucket in enumerate(self._buckets):
            if bucket.fork_flag is None:
                bucket.fork_flag = ForkFlag(flags[index : index + 1])
                if not is_shared:
                    bucket.fork_flag.set.detach()

    def _in_child(self) -> None:
        is_shared = self._context.transport.connection.p2p.shm is not None
        for bucket in self._buckets:
            is_in_the_pool = is_shared and not bucket.resident and bucket.unsharded is not None
            if bucket.fork_flag is not None:
                bucket.fork_flag.is_stale |= is_in_the_pool or self._context.session.gate.forked_in_mutation
