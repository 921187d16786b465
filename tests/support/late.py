"""A transport that is as late as it may be, as a GPU stream is. On the CPU everything is prompt, which hides races.

with late(CpuTransport):
    matches_oracle(loop, stage=3)
"""

import contextlib
import random
import time
from unittest import mock

import torch

from support.paths import ON_DEVICE
from zeroshard import _compat
from zeroshard.api import startup
from zeroshard.comm.channels.worker import Worker
from zeroshard.comm.control.session import Work
from zeroshard.comm.cpu import CpuTransport
from zeroshard.memory.pool import Pool


@contextlib.contextmanager
def late(transport=CpuTransport, seed=0, jitter=0.002):
    """On a rank: models prepared within it use `transport`, made late.

    - Results arrive only when they are waited for; until then their buffers hold NaN.
    - An input that changes before then is an error.
    - Buffers from the pool hold NaN when they are handed out, and again once they are free.
    - Background jobs start up to `jitter` seconds late.

    The first two apply to the CPU's transport. The simulated device's streams and race detector do that for the other.
    """
    chance, submit, take = random.Random(f"{seed} {torch.distributed.get_rank()}"), Worker.submit, Pool.take

    def slow_submit(worker, job):
        pause = jitter * chance.random() ** 3
        return submit(worker, lambda: (time.sleep(pause), job())[1])

    def poisoned_take(pool, *args, **kwargs):
        _poison_free(pool)
        return _poison(take(pool, *args, **kwargs))

    if ON_DEVICE:
        with mock.patch.object(Worker, "submit", slow_submit):
            yield
        return
    cls = _LateCpuTransport if transport is CpuTransport else transport
    with (
        mock.patch.object(startup, "transport_for", lambda *_: cls),
        mock.patch.object(Worker, "submit", slow_submit),
        mock.patch.object(Pool, "take", poisoned_take),
    ):
        yield


class _LateCpuTransport(CpuTransport):
    """Runs the real transport on buffers of its own."""

    def place_masters_in_shared_memory(self):
        """Mapped masters take no message, so nothing of them could be late."""

    def _reduce_scatter_runs(self, runs, length, commit):
        arrived = []

        def deliver():
            for offset, terms in arrived:
                commit(offset, terms)

        inner = super()._reduce_scatter_runs(
            runs, length, lambda offset, terms: arrived.append((offset, [t.clone() for t in terms]))
        )
        return _Delivery(self.pool, inner, [values[:] for _, values in runs], deliver)

    def all_gather(self, whole, split, own=None):
        start, stop = split.span(self.mesh.shard_rank)
        if own is not None:
            whole[start:stop] = own
        private = self.pool.take(whole.numel(), whole.dtype).copy_(whole)
        _poison(whole[:start]), _poison(whole[stop:])
        return _Delivery(
            self.pool, super().all_gather(private, split), [whole[start:stop]], lambda: whole.copy_(private)
        )

    def _gather_into(self, shard, whole):
        private = self.pool.take(whole.numel(), whole.dtype)
        inner = super()._gather_into(shard, private)
        _poison(whole)
        whole[slice(*shard.span)] = private[slice(*shard.span)]  # this rank's own part is there at once
        return _Delivery(self.pool, inner, [], lambda: whole.copy_(private))

    def broadcast(self, values):
        private = values.clone()
        if self.mesh.rank:
            _poison(values)
        return _Delivery(self.pool, super().broadcast(private), [values], lambda: values.copy_(private))


class _Delivery(Work):
    wait_unless_peer_blocked = None

    def __init__(self, pool, inner, inputs, deliver):
        self.session, self.wait_unless_peer_blocked = inner.session, inner.wait_unless_peer_blocked
        self._work = pool, inner, [(tensor, _bytes(tensor).clone()) for tensor in inputs], deliver

    def wait(self, operation):
        if self._work is None:
            return
        pool, inner, inputs, deliver = self._work
        try:
            inner.wait(operation)
        finally:
            self.session.in_flight.discard(self)
        self._work = None
        for tensor, before in inputs:
            assert torch.equal(_bytes(tensor), before), f"a buffer changed while it was being sent, before {operation}"
        with torch.no_grad(), _compat.no_torch_function():
            deliver()
        _poison_free(pool)


def _bytes(flat):
    return flat.data.view(torch.uint8) if flat.numel() else flat.data


def _poison(flat):
    """All bits set is NaN in every floating dtype."""
    _bytes(flat).fill_(255)
    return flat


def _poison_free(pool):
    with pool._lock:
        for block, users_when_free, *_ in pool._blocks:
            if _compat.storage_users(block) <= users_when_free:
                block.fill_(255)
