"""Keeps a rank within `memory_budget`, by measuring what else it needs and giving the rest to shards."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

from zeroshard.errors import ZeroshardWarning
from zeroshard.layout.sizes import format_bytes
from zeroshard.memory import meter, pinned, raw
from zeroshard.memory.buffer import HOST, Buffer, Kind, Placement, Tier, Tiers

_MARGIN = 0.9  # memory is only sampled, so aim below the budget
# Most useful first. A step reads parameters three times and writes them once; the rest, once each.
_USEFULNESS = (Kind.PARAMETERS, Kind.GRADIENTS, Kind.MASTERS, Kind.STATE)


@dataclass(eq=False)
class Budget(Tiers):
    """For the CPU, a frozen model, or one that is being built. Each rank moves its own shards, one at a time."""

    limit: int = 0
    in_flight: int = 0  # what backward and the update need beyond forward
    reserve: int = 0  # the most that all but the shards have needed

    def __post_init__(self) -> None:
        self._last = 0  # what all but the shards took at the last sample in forward
        self._growth = 0  # between the last two such samples
        self._peak = 0
        self._highest = 0  # the process's peak of resident memory, at the last sample
        self._warned = False

    def place(self, buffer: Buffer) -> Tier:
        nbytes = buffer.nbytes
        if self.held[Tier.DEVICE] + nbytes <= self._allowance() and self._usage() + nbytes <= _MARGIN * self.limit:
            return Tier.DEVICE
        return self._slower(nbytes)

    def observe(self, in_forward: bool) -> None:
        """Measure, and move shards away at once if this pass needs more than any before it."""
        super().observe(in_forward)
        usage = self._usage()
        other = usage - self.held[Tier.DEVICE]
        if in_forward:
            self._growth = max(self._growth, other - self._last) if self._last else 0
        self._last = other if in_forward else 0
        self._peak = max(self._peak, other + (self.in_flight + self._growth if in_forward else self.in_flight // 2))
        self.reserve = max(self.reserve, self._peak)
        if self.held[Tier.DEVICE] > self._allowance():
            self._demote(in_forward)
        if usage > self.limit and not self._warned:
            raw.trim()
            self._warn_if_over(self._usage())
        if self.device == HOST:  # the logits may have come and gone between two samples
            earlier, self._highest = self._highest, meter.highest_resident()
            if 0 < earlier < self._highest:
                self._warn_if_over(self._highest - self.baseline)

    def rebalance(self) -> None:
        """Within a step, when nobody reads: replace the guess by the measurement, and bring back what fits."""
        self.observe(in_forward=False)
        self.reserve = self._peak
        spare = self._allowance() - self.held[Tier.DEVICE]
        if self.held[Tier.HOST] or self.held[Tier.DISK]:
            for buffer in self._by_usefulness():
                if buffer.tier is not Tier.DEVICE and buffer.nbytes <= spare:
                    buffer.move(Tier.DEVICE)
                    spare -= buffer.nbytes
            pinned.release_dropped()
            raw.trim()

    def headroom(self) -> int:
        return min(super().headroom(), self.limit - max(self._usage(), self.held[Tier.DEVICE] + self._peak))

    def free_bytes(self, ranks: int) -> int:
        return min(super().free_bytes(ranks), int(_MARGIN * self.limit) - self._usage() - self.in_flight)

    def _usage(self) -> int:
        return max(meter.in_use(self.device) - self.baseline, self.held[Tier.DEVICE])

    def _allowance(self) -> int:
        return max(0, int(_MARGIN * self.limit) - self.reserve)

    def _slower(self, nbytes: int) -> Tier:
        if self.device != HOST and (self.disk is None or self.held[Tier.HOST] + nbytes <= self.host_bytes):
            return Tier.HOST
        return Tier.DISK if self.disk else Tier.DEVICE

    def _by_usefulness(self) -> list[Buffer]:
        movable = [buffer for buffer in self.buffers if buffer.tier and buffer.placed and not buffer.fixed]
        return sorted(movable, key=lambda buffer: (_USEFULNESS.index(buffer.kind), buffer.number))

    def _demote(self, gradients_are_still: bool) -> None:
        if self._slower(0) is Tier.DEVICE:
            return  # there is nowhere to go
        before = self.held[Tier.DEVICE]
        for buffer in reversed(self._by_usefulness()):
            if self.held[Tier.DEVICE] <= self._allowance():
                break
            if buffer.tier is Tier.DEVICE and (gradients_are_still or buffer.kind is not Kind.GRADIENTS):
                buffer.move(self._slower(buffer.nbytes))
        if self.held[Tier.DEVICE] < before:
            raw.trim()

    def _warn_if_over(self, usage: int) -> None:
        if not self._warned and usage > self.limit / _MARGIN:
            self._warned = True
            fix = 'use a smaller batch or recompute="auto"' if self.disk or self.device != HOST else "set offload_dir"
            warnings.warn(
                f"This rank uses {format_bytes(usage)}, over its memory_budget of {format_bytes(self.limit)}, and has "
                f"no shards left to move. Raise the budget, or {fix}.",
                ZeroshardWarning,
                stacklevel=2,
            )


@dataclass(eq=False)
class AcceleratorBudget(Budget):
    """For a model that trains on an accelerator. Its shards move by whole buckets, as engine/options/budget.py says."""

    starts_lean: bool = True
    _promised: int = 0  # of the host's bytes
    _last_placement: Placement = field(default_factory=dict)

    def new_placement(self, nbytes: int) -> Placement:
        self._last_placement = {}
        if self.starts_lean and self._promised + nbytes <= self.host_bytes:
            self._promised += nbytes
            self._last_placement = dict.fromkeys(Kind, Tier.HOST)
        elif self.starts_lean and self.disk is not None:
            self._last_placement = dict.fromkeys(Kind, Tier.DISK)
        return self._last_placement

    def place(self, buffer: Buffer) -> Tier:
        if buffer.placement is None:  # the last bucket is the last to come to the device
            buffer.follow(self._last_placement)
            return self._last_placement.get(buffer.kind, Tier.DEVICE)
        return buffer.placement.get(buffer.kind, Tier.DEVICE)

    def observe(self, in_forward: bool) -> None:
        Tiers.observe(self, in_forward)

    def expect(self, nbytes: int) -> None:
        self.reserve = self._peak = nbytes

    def rebalance(self) -> None:
        pass
