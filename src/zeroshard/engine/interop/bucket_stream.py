"""Whole copies of buckets' masters in a known order, for readers outside a pass. Each is one all-gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from zeroshard import _compat
from zeroshard.comm.control.meetings import LONG_WAIT
from zeroshard.comm.server import READING
from zeroshard.comm.transport import Gather
from zeroshard.engine.bucket import Bucket
from zeroshard.memory.buffer import HOST
from zeroshard.memory.shard import Shard
from zeroshard.tensor import joint


class Wanted(NamedTuple):
    bucket: Bucket
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.bucket.numel * self.dtype.itemsize


class BucketStream:
    """The ranks meet for each all-gather, so any may stop at any time. The others then read through the host.

    It holds what the present step needs, what has been needed and will be again, and one more bucket if all those are
    no larger than two of the largest. Nothing writes to a copy once it has been handed out.

    Args:
        steps: What the reader will need at each step.
        expects_all_ranks: Whether a rank that is late is worth a long wait.
    """

    def __init__(self, steps: Sequence[Sequence[Wanted]], expects_all_ranks: bool) -> None:
        self.is_joint = True
        self._steps = steps
        self._least_wait = LONG_WAIT if expects_all_ranks else 0.0
        self._last_uses = {wanted: number for number, step in enumerate(steps) for wanted in step}
        self._most_bytes = 2 * max((wanted.nbytes for wanted in self._last_uses), default=0)
        self._total_bytes = sum(wanted.nbytes for wanted in self._last_uses)
        self._held: dict[Wanted, Gather] = {}
        self._edits: dict[Bucket, int] = {}

    def is_outdated(self) -> bool:
        """Say whether any bucket that it has read has changed since."""
        return any(bucket.edits != edits for bucket, edits in self._edits.items())

    def go_to(self, number: int, may_read_alone: bool = True, also: Sequence[Wanted] = ()) -> bool:
        """Start to gather what this step needs, and the next bucket. Return whether the step can be served."""
        self.drop_before(number)
        if not all(self._start(wanted, may_read_alone) for wanted in (*self._steps[number], *also)):
            return False
        later = (wanted for step in self._steps[number + 1 :] for wanted in step if wanted not in self._held)
        following = next(later, None)
        if following is not None and sum(wanted.nbytes for wanted in (*self._held, following)) <= self._most_bytes:
            self._start(following, may_read_alone)
        return True

    def drop_before(self, number: int) -> None:
        for wanted in [wanted for wanted in self._held if self._last_uses[wanted] < number]:
            _, work = self._held.pop(wanted)
            if work is not None:
                with wanted.bucket.context.session.uninterrupted(READING):
                    work.abandon()

    def close(self) -> None:
        self.drop_before(len(self._steps))

    def values(self, wanted: Wanted, master: Shard) -> torch.Tensor:
        """Return one of a bucket's tensors, flat and on the device. The present step must have named the bucket."""
        values, work = self._held[wanted]
        context = wanted.bucket.context
        if work is not None:
            with context.session.uninterrupted(READING):
                if not values.is_cpu:
                    context.session.poll(work.is_over, READING)
                work.wait(READING)
            context.session.refuse_if_aborted()  # an aborted all-gather ends too
            self._held[wanted] = Gather(values := values.to(context.device), None)
        return values.narrow(0, master.split.offset, master.split.numel)

    def _start(self, wanted: Wanted, may_read_alone: bool) -> bool:
        if wanted in self._held:
            return True
        bucket = wanted.bucket
        bucket.context.before_read(bucket.param_masters)
        with bucket.context.session.reading(), _compat.unobserved(), torch.inference_mode(False), torch.no_grad():
            gather = _copy_at_hand(*wanted) or self._all_gather(*wanted)
            if gather is None and may_read_alone:
                values = torch.empty(bucket.numel, dtype=wanted.dtype, device=HOST)
                ranks = bucket.context.mesh.shard_ranks
                gather = Gather(values, bucket.context.server.read(bucket.master, ranks, 0, values))
        if gather is not None:
            self._held[wanted] = gather
            self._edits.setdefault(bucket, bucket.edits)
        return gather is not None

    def _all_gather(self, bucket: Bucket, dtype: torch.dtype) -> Gather | None:
        context = bucket.context
        session = context.session
        if context.on_host or not self.is_joint:
            return None
        # Allocate first. Once the ranks have met, each must launch.
        values = torch.empty(bucket.numel, dtype=dtype, device=context.device)
        own = bucket.master.weights() if dtype == bucket.compute_dtype else bucket.master.read()
        with session.uninterrupted(READING):
            what = [context.mesh.shard_size, bucket.serial, str(dtype)]
            sizes = values.nbytes, self._total_bytes
            self.is_joint = not session.has_peers or joint.all_have_come(session, what, *sizes, self._least_wait)
            if not self.is_joint:
                return None
            with session.failing_together(READING):
                return Gather(values, context.transport.all_gather(values, bucket.master.split, own).tracked())


def _copy_at_hand(bucket: Bucket, dtype: torch.dtype) -> Gather | None:
    """Copy a bucket of which this rank has all, if the copy rounds just as a cast of the masters would."""
    is_exact = bucket.compute_dtype in (dtype, bucket.dtype) and not bucket.is_compressed
    if bucket.resident and bucket.unsharded is not None and is_exact:
        return Gather(bucket.unshard().to(dtype, copy=True), None)
    if bucket.context.mesh.shard_size == 1:
        bucket.before_read()
        return Gather(bucket.master.read().to(bucket.context.device, dtype, copy=True), None)
    return None
