"""At stage 3, where the shard ranks share a host: unsharding a bucket by mapping it, with no copy and no message."""

from __future__ import annotations

import contextlib
import mmap
import operator
import os
import weakref

import torch

from zeroshard.comm import shm
from zeroshard.comm.connect import Connection
from zeroshard.comm.control.votes import union
from zeroshard.comm.health.advice import PREPARING
from zeroshard.comm.mesh import Mesh
from zeroshard.memory import raw
from zeroshard.memory.pool import Pool
from zeroshard.memory.shard import Shard

_PIECE = 1 << 20  # elements mapped at a time to be cast


class MappedMasters:
    """One nameless file in memory holds a model's masters, bucket after bucket. Each rank writes only its own shards.

    The others' shards are read in place. That is safe because no rank changes one except after an agreement with the
    reader. See Note [Agreements].
    """

    def __init__(self, connection: Connection, mesh: Mesh, descriptor: int) -> None:
        self._connection = connection
        self._mesh = mesh
        self._descriptor = descriptor
        self._starts: dict[int, int] = {}  # each bucket's first byte, by its serial
        self._end = 0
        weakref.finalize(self, os.close, descriptor).atexit = False

    def allocate(self, serial: int, length: int, dtype: torch.dtype) -> torch.Tensor:
        """Allocate a bucket, and return this rank's shard. Every rank calls this, in the same order."""
        nbytes = length * dtype.itemsize
        self._starts[serial] = self._end
        own_start = self._end + self._mesh.shard_rank * nbytes
        self._end += -(-nbytes * self._mesh.shard_size // mmap.PAGESIZE) * mmap.PAGESIZE
        os.posix_fallocate(self._descriptor, own_start, nbytes)
        return raw.mapped(self._descriptor, own_start, nbytes, self).view(dtype).data

    @torch.inference_mode(False)
    def unshard(self, master: Shard, pool: Pool) -> torch.Tensor:
        """The whole bucket, in its compute dtype. An edit of it reaches no master.

        One rank alone may call this. Once in each version it blocks, until the other ranks have finished writing.
        """
        numel = master.split.numel
        self._connection.server.catch_up(self._mesh.shard_ranks)
        # This counts as much as the other ranks read here.
        self._connection.p2p.bytes_sent += (numel - master.numel) * master.compute_dtype.itemsize
        if master.compute_dtype == master.buffer.dtype:
            return self._map(master, 0, numel)

        unsharded = pool.take(numel, master.compute_dtype)
        own_start, own_stop = master.span
        unsharded[own_start:own_stop] = master.read()
        for low, high in [(0, own_start), (own_stop, numel)]:
            for start in range(low, high, _PIECE):
                stop = min(start + _PIECE, high)
                unsharded[start:stop] = self._map(master, start, stop)
        return unsharded

    def _map(self, master: Shard, start: int, stop: int) -> torch.Tensor:
        dtype = master.buffer.dtype
        offset = self._starts[master.key.serial] + start * dtype.itemsize
        nbytes = (stop - start) * dtype.itemsize
        return raw.mapped(self._descriptor, offset, nbytes, self, private=True).view(dtype).data


def map_masters(connection: Connection, mesh: Mesh) -> MappedMasters | None:
    """None unless all the shard ranks can open a file of their first rank's. Every rank calls this, and it blocks."""
    if mesh.shard_size == 1:
        return None
    session = connection.session
    channel = connection.p2p.shm
    first = mesh.shard_ranks[0]
    peers = [rank for rank in mesh.shard_ranks if rank != mesh.rank]
    on_one_host = shm.wanted() and channel is not None and all(peer in channel.inboxes for peer in peers)

    descriptor = None
    paths = {}  # of the files, by the rank that made each
    if on_one_host and mesh.rank == first:
        with contextlib.suppress(OSError):
            descriptor = os.memfd_create("zeroshard")
            paths[str(first)] = f"/proc/{os.getpid()}/fd/{descriptor}"
    path = session.agree(PREPARING, paths, operator.or_).get(str(first))
    if on_one_host and mesh.rank != first and path is not None:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDWR)

    mapped = None if descriptor is None else MappedMasters(connection, mesh, descriptor)
    sets_without = session.agree(PREPARING, [first] if mapped is None else [], union)
    return None if first in sets_without else mapped
