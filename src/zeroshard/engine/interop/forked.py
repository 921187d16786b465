"""Lets a forked child use the weights of the moment of the fork, or refuses it. See Note [Forks]."""

from __future__ import annotations

import contextlib
import mmap

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket, BucketState, BucketWatcher
from zeroshard.engine.engine import Engine
from zeroshard.engine.extensions import Extension
from zeroshard.errors import ZeroshardError
from zeroshard.memory.shared import ForkFlag
from zeroshard.process import forks


class _SinceFork(BucketWatcher):
    """Watches a bucket from a fork on: in the parent until its next change, and in the child for each use."""

    def __init__(self, flag: ForkFlag) -> None:
        self.flag = flag

    def before_read(self, bucket: Bucket) -> None:
        if self.flag.in_child:
            self.flag.keep(bucket.unsharded, bucket.name)
            if bucket.resident:  # the child has its own pages now
                bucket.unwatch(self)

    def before_edit(self, bucket: Bucket) -> None:
        if self.flag.in_child:
            self.before_read(bucket)
        else:
            self.flag.set()
            bucket.unwatch(self)


class ForkedWeights(Extension):
    """One model's, on the CPU. An accelerator itself refuses a forked process."""

    def __init__(self, engine: Engine) -> None:
        self._context = engine.context
        self._buckets = engine.buckets
        forks.call_before(self, ForkedWeights._before_fork)
        forks.call_in_child(self, ForkedWeights._in_child)
        engine.undo.callback(forks.forget, self)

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
            if _flag_of(bucket) is None:
                flag = ForkFlag(flags[index : index + 1])
                bucket.watchers += (_SinceFork(flag),)
                if not is_shared:
                    flag.set.detach()

    def _in_child(self) -> None:
        is_shared = self._context.transport.connection.p2p.shm is not None
        for bucket in self._buckets:
            is_in_the_pool = is_shared and not bucket.resident and bucket.state is not BucketState.SHARDED
            if (flag := _flag_of(bucket)) is not None:
                flag.is_stale |= is_in_the_pool or self._context.session.gate.forked_in_mutation


def _flag_of(bucket: Bucket) -> ForkFlag | None:
    return next((watcher.flag for watcher in bucket.watchers if isinstance(watcher, _SinceFork)), None)
