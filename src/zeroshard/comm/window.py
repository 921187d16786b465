"""At stage 3, where a row of ranks shares a host: gathering a bucket by mapping it, with no copy and no message."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref

import torch

from zeroshard.comm import nearby
from zeroshard.comm.joining import Link
from zeroshard.comm.session import PREPARING
from zeroshard.comm.shard import Shard
from zeroshard.comm.transport import Mesh
from zeroshard.memory import raw
from zeroshard.memory.pool import Pool

_PIECE = 1 << 20  # elements mapped at a time to be cast


class Window:
    """One nameless file in memory holds a model's masters, bucket after bucket. Each rank writes only its own shards.

    The others' shards are read in place. That is safe because no rank changes one except after a meeting with the
    reader. See Note [Meetings].
    """

    def __init__(self, link: Link, mesh: Mesh, descriptor: int) -> None:
        self._link, self._mesh, self._descriptor, self._end = link, mesh, descriptor, 0
        weakref.finalize(self, os.close, descriptor).atexit = False

    def add(self, length: int, dtype: torch.dtype) -> tuple[int, torch.Tensor]:
        """Make room for a bucket, on every rank in the same order. Returns where it starts, and this rank's shard."""
        start, nbytes = self._end, length * dtype.itemsize
        self._end += -(-nbytes * self._mesh.shards // mmap.PAGESIZE) * mmap.PAGESIZE
        os.posix_fallocate(self._descriptor, start + self._mesh.position * nbytes, nbytes)
        return start, raw.mapped(self._descriptor, start + self._mesh.position * nbytes, nbytes).view(dtype).data

    @torch.inference_mode(False)
    def gather(self, start: int, shard: Shard, pool: Pool) -> torch.Tensor:
        """The whole bucket that `shard` is part of, in its compute dtype. An edit of it reaches no master."""
        numel, dtype, wire = shard.split.numel, shard.buffer.dtype, self._link.wire
        self._link.server.catch_up(self._mesh.row)
        wire.bytes_sent += (numel - shard.numel) * shard.compute_dtype.itemsize  # as much as the others read here

        def view(first: int, last: int) -> torch.Tensor:
            offset, nbytes = start + first * dtype.itemsize, (last - first) * dtype.itemsize
            return raw.mapped(self._descriptor, offset, nbytes, private=True).view(dtype).data

        if shard.compute_dtype == dtype:
            return view(0, numel)
        whole = pool.take(numel, shard.compute_dtype)
        whole[slice(*shard.span)] = shard.read()
        for low, high in (0, shard.span[0]), (shard.span[1], numel):
            for first in range(low, high, _PIECE):
                last = min(first + _PIECE, high)
                whole[first:last] = view(first, last)
        return whole


def open_window(link: Link, mesh: Mesh) -> Window | None:
    """Every rank calls this. A row gets a window if all its ranks can open its first rank's file."""
    session, near, first = link.session, link.wire.nearby, mesh.row[0]
    if session.watch is None or mesh.shards == 1:
        return None
    able = nearby.wanted() and near is not None and all(peer in near.inboxes for peer in mesh.row if peer != mesh.rank)
    descriptor = None
    with contextlib.suppress(OSError):
        descriptor = os.memfd_create("zeroshard") if able and mesh.rank == first else None
    offer = {} if descriptor is None else {str(first): f"/proc/{os.getpid()}/fd/{descriptor}"}
    path = session.meet(PREPARING, offer, dict.__or__).get(str(first))
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDWR) if able and path and mesh.rank != first else descriptor
    unable = session.meet(PREPARING, [first] * (descriptor is None), lambda ours, theirs: sorted({*ours, *theirs}))
    window = None if descriptor is None else Window(link, mesh, descriptor)
    return None if first in unable else window
