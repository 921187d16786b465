"""A flat run of parameters that is sharded, gathered and reduced as one."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from zeroshard import _compat
from zeroshard.comm.server import READING
from zeroshard.comm.session import Pending
from zeroshard.comm.shard import Shard
from zeroshard.layout import Split, lay_out
from zeroshard.memory.buffer import HOST, Buffer, Kind, Tier
from zeroshard.tensor.backing import Home


class Bucket:
    """Holds this rank's masters and gradients, and `copy`: all the parameters, whole, in the compute dtype.

    A `resident` bucket (stages 0 to 2) always has its copy. Otherwise it is fetched for use and then evicted.
    It never refers to a parameter, since a cycle through a tensor's gradient is one that Python cannot collect.
    """

    def __init__(
        self, name: str, home: Home, numels: Sequence[int], dtype: torch.dtype, compute: torch.dtype, resident: bool
    ) -> None:
        self.name, self.home, self.dtype, self.compute, self.resident = name, home, dtype, compute, resident
        self.splits = lay_out(numels, home.mesh.shards)
        self.length = self.splits[0].length
        self.numel = self.length * home.mesh.shards
        self.start = home.mesh.position * self.length
        self.nbytes = self.numel * compute.itemsize
        self.copy: torch.Tensor | None = home.tiers.pool.keep(self.numel, compute) if resident else None
        self.pins = 0  # units that are using the copy
        self.on_loan = False  # whether modules hold views of the copy
        self.replayed = False  # whether it was last lent within backward, to a checkpoint's replay
        self._arriving: Pending | None = None

        kind = Kind.MASTERS if resident else Kind.PARAMETERS
        self.separate = not (resident and dtype == compute and home.tiers.default.get(kind) in (None, Tier.DEVICE))
        if home.window is not None:
            self._place_in_window, own = home.window.add(self.length, dtype)
            self.master_buffer = Buffer.over(home.tiers, kind, own, fixed=True)
        elif self.separate:
            self.master_buffer = Buffer(home.tiers, kind, self.length, dtype)
        else:
            self.master_buffer = Buffer.over(home.tiers, kind, self.own_copy, borrowed=True)
        self.grad_buffer = Buffer(home.tiers, Kind.GRADIENTS, self.length, dtype)
        self._shelve()

    def _shelve(self) -> None:
        serial, position = self.home.session.serial(), self.home.mesh.position
        shards: list[Shard] = []

        def shard(split: Split, buffer: Buffer) -> Shard:
            start = min(max(split.offset - self.start, 0), self.length)
            shards.append(Shard((serial, len(shards)), split, position, buffer, start))
            return shards[-1]

        self.master = shard(Split(0, self.numel, self.length), self.master_buffer)
        self.master.compute_dtype = self.compute
        self.masters = [shard(split, self.master_buffer) for split in self.splits]
        self.grads = [shard(split, self.grad_buffer) for split in self.splits]
        if self.home.mesh.shards > 1:
            self.home.server.publish(serial, shards, self)

    @property
    def own_copy(self) -> torch.Tensor:
        assert self.copy is not None
        return self.copy[self.start : self.start + self.length]

    def fill(self, values: torch.Tensor) -> None:
        """Take the initial values of the whole bucket."""
        self.master_buffer.store(0, values[self.start : self.start + self.length])
        if self.copy is not None:
            self.copy.copy_(values)

    def prefetch(self) -> None:
        if self.home.window is None:  # through a window there is nothing to wait for
            self._fetch()

    def _fetch(self) -> None:
        if self.copy is not None:
            return
        if self.home.mesh.shards == 1:
            self.copy = self.master.read().to(self.home.device, self.compute)
            return
        with _compat.span("gather", self.name):
            if self.home.window is not None:
                self.copy = self.home.window.gather(self._place_in_window, self.master, self.home.tiers.pool)
                return
            copy = self.home.tiers.pool.take(self.numel, self.compute)
            self._arriving, self.copy = self.home.transport.fetch(self.master, copy), copy

    def values(self) -> torch.Tensor:
        self._fetch()
        self._await()
        assert self.copy is not None
        return self.copy

    def evict(self) -> None:
        if not (self.resident or self.pins or self.on_loan):
            self._await()
            self.copy = None

    def _await(self) -> None:
        arriving, self._arriving = self._arriving, None
        if arriving is not None:
            try:
                with _compat.span("wait", self.name):
                    arriving.wait(f"the gathering of {self.name}")
            except BaseException:
                self._arriving = arriving
                raise

    def announce(self) -> None:
        """The masters have changed on every rank, and so has this rank's part of a resident copy."""
        if not self.resident:
            self.evict()
            if self.copy is not None:
                self.refresh(self.master)
        elif self.home.mesh.shards > 1:
            with _compat.span("share", self.name):
                self._await()
                self._arriving = self.home.transport.share(self.values(), self.master.split).tracked()

    # The Copies protocol

    def current(self, shard: Shard) -> torch.Tensor | None:
        if self.copy is None or self.compute != self.dtype:
            return None
        return self.values()[shard.split.offset :][: shard.split.numel]

    def refresh(self, shard: Shard) -> None:
        self.evict()
        if self.copy is not None:
            part = self.values()[shard.split.offset :][: shard.split.numel]
            fresh = torch.empty(part.numel(), dtype=self.dtype, device=HOST)
            self.home.server.read(shard, self.home.mesh.row, 0, fresh).wait(READING)
            # Where the masters are part of the copy, they are current already, and another rank may be reading them.
            low, high = shard.span if self.master_buffer.borrowed else (0, 0)
            part[:low].copy_(fresh[:low])
            part[high:].copy_(fresh[high:])

    def refresh_all(self) -> None:
        if self.resident and self.separate:
            self.own_copy.copy_(self.master.read())
        self.announce()
