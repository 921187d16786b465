"""Copies between an accelerator and the host that overlap with compute."""

from __future__ import annotations

from collections.abc import Callable

import torch

from zeroshard.memory.buffer import Buffer, Kind, Placement, Tier
from zeroshard.memory.shard import Shard
from zeroshard.process import streams
from zeroshard.process.streams import SideStream


def updates_on_host(placement: Placement) -> bool:
    """Whether the host's memory holds an accelerator's masters, beside their gradients and moments."""
    return placement.get(Kind.MASTERS) is Tier.HOST and placement.get(Kind.PARAMETERS) is not Tier.DISK


def needs_staging(master: Shard) -> bool:
    """Say whether a bucket's masters differ from what travels."""
    return master.compute_dtype != master.buffer.dtype or not isinstance(master.buffer, Buffer)


class WeightCopies:
    """A bucket's masters are on the host. These are their copies in the compute dtype, which is all that travels.

    The update writes `staging` as it goes. At stage 3 the device keeps the shard too, unless `offload_params` is set.
    """

    def __init__(self, master: Shard, on_device: bool) -> None:
        self._staging = _new_copy(master, Tier.HOST) if needs_staging(master) else None  # so that a report counts it
        self.staging = None if self._staging is None else self._staging.tensor
        self.on_host = master.stored() if self.staging is None else self.staging
        self.device_buffer = _new_copy(master, Tier.DEVICE) if on_device else None
        self.wait_for_upload: Callable[[str], None] = lambda operation: None

    @property
    def on_device(self) -> torch.Tensor | None:
        return None if self.device_buffer is None else self.device_buffer.tensor

    @property
    def to_send(self) -> torch.Tensor:
        return self.on_host if self.on_device is None else self.on_device

    def cast(self, master: Shard) -> None:
        """Bring `staging` up to date with one of the bucket's masters, or with all of them."""
        if self.staging is not None:
            self.staging.narrow(0, master.start, master.numel).copy_(master.read())


def _new_copy(master: Shard, tier: Tier) -> Buffer:
    buffer = Buffer(master.buffer.tiers, Kind.PARAMETERS, master.numel, master.compute_dtype)
    buffer.move(tier)
    return buffer


class Downloads:
    """Copies gradient shards to the host on a stream of their own, one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = SideStream(device)
        self.last: torch.Event | None = None  # follows the latest copy, until the host has waited for it
        self._values: torch.Tensor | None = None  # held until the stream that made them has waited for their copy

    def start(self, into: torch.Tensor, values: torch.Tensor) -> None:
        """Copy what the current stream has made. That stream waits for the copy before this one, and the host never."""
        self.join()
        with self._stream.after(self._stream.mark_current()):
            into.copy_(values, non_blocking=True)
        self.last = self._stream.end()
        self._values = values

    def join(self) -> None:
        """Make the current stream wait for every copy so far."""
        streams.join(self.last)
        self._values = None

    def finish(self) -> None:
        """Block until the host may use what was copied."""
        streams.block_for(self.last)
        self.last = None
        self._values = None
