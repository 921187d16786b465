"""Measures the memory that a model's steps take, for budget.py. See Note [The budget]."""

from __future__ import annotations

import itertools
import statistics
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from zeroshard import _compat
from zeroshard.comm.health import blocking_calls
from zeroshard.engine.engine import Engine
from zeroshard.engine.options.recompute import Block
from zeroshard.memory import meter
from zeroshard.memory.buffer import Tier, Tiers

# For each model that has made its choice: the bytes of its device which that takes, the shards included.
claims: weakref.WeakKeyDictionary[Tiers, int] = weakref.WeakKeyDictionary()
_running: weakref.WeakSet[Measurement] = weakref.WeakSet()


class Needs(NamedTuple):
    """What lean steps have taken, in bytes and without the shards. Each is the most of any step and any rank."""

    peak: int
    peak_in_backward: int
    at_start: int  # of the first forward pass after a backward pass
    holds_gradients: bool  # at that moment
    sizes: list[int]  # in elements: a pass's first input, the sum of those before one backward pass, and any unit's
    inputs: list[int]  # of each block
    saved: list[int]
    communicates: list[bool]

    @classmethod
    def none(cls, blocks: int) -> Needs:
        return cls(0, 0, 0, False, [0, 0, 0], [0] * blocks, [0] * blocks, [False] * blocks)

    def merge(self, other: Sequence[Any]) -> Needs:
        pairs: Iterable[tuple[Any, Any]] = zip(self, other, strict=True)
        return Needs._make(list(map(max, a, b)) if isinstance(a, list) else max(a, b) for a, b in pairs)


def beside_shards(tiers: Tiers, in_use: int) -> int:
    """Take from the bytes in use this model's shards, and those that other models have claimed."""
    counted = {tiers, *(each for each in claims if each.device == tiers.device)}
    return in_use - tiers.baseline - sum(each.held[Tier.DEVICE] for each in counted)


class GatherWaits:
    """Times, on the device, how long the units of one forward pass wait for their weights."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._units: list[list[torch.Event]] = []  # for each: when it is called, and when each bucket is there
        self.is_open = True

    def mark(self, begins_unit: bool) -> None:
        if self.is_open and (begins_unit or self._units):
            self._units += [[]] * begins_unit
            event = torch.Event(self._device, enable_timing=True)
            self._units[-1].append(torch.accelerator.current_stream(self._device.index).record_event(event))

    def share(self) -> float:
        """Return the usual unit's wait, as a share of its time. It blocks until the device has run them."""
        units = [events for events in self._units if len(events) > 1]
        if len(units) < 2:
            return 0.0
        units[-1][0].synchronize()
        pairs = itertools.pairwise(units)
        times = [(unit[0].elapsed_time(unit[-1]), unit[0].elapsed_time(following[0])) for unit, following in pairs]
        return statistics.median(waiting / in_all if in_all > 0 else 0.0 for waiting, in_all in times)


class Measurement:
    """Of one model on this rank, from one moment to the next step. It restarts torch's count of the device's peak."""

    def __init__(self, engine: Engine, blocks: Sequence[Block]) -> None:
        self.needs = Needs.none(len(blocks))
        self.has_seen_backward = False
        self.peak_with_shards = 0
        self._buckets = engine.buckets
        self._session = engine.context.session
        self._tiers = engine.context.tiers
        self._blocks = blocks
        self._calls: dict[Block, tuple[int, int]] = {}  # since the last backward pass: `inputs` and `saved`
        self._was_in_backward = False
        meter.restart_peak(self._tiers.device)
        self._tiers.observer = weakref.WeakMethod(self.observe)
        _running.add(self)

    def note(self, **found: Any) -> None:
        self.needs = self.needs.merge(Needs.none(len(self._blocks))._replace(**found))

    def observe(self, in_forward: bool) -> None:
        """Take the peak since the last bucket. That of the loss falls between the last in forward and the next."""
        device = self._tiers.device
        in_all = meter.peak(device)
        meter.restart_peak(device)
        for each in [each for each in _running if each._tiers.device == device]:  # they share that count
            peak = beside_shards(each._tiers, in_all)
            each.peak_with_shards = max(each.peak_with_shards, peak + each._tiers.held[Tier.DEVICE])
            is_in_backward = self._was_in_backward or each is not self
            each.note(peak=peak, peak_in_backward=peak if is_in_backward else 0)
        self._was_in_backward = not in_forward

    def on_backward(self, sizes: list[int]) -> None:
        """Close the account of the forward passes so far, whose inputs had these sizes."""
        calls = [self._calls.get(block, (0, 0)) for block in self._blocks]
        self.note(sizes=sizes, inputs=[each[0] for each in calls], saved=[each[1] for each in calls])
        self._calls = {}
        self.has_seen_backward = True

    # As a block's `Watcher`

    def before_call(self) -> object:
        return self._session.users_calls(), blocking_calls.totals()

    def after_call(self, block: Block, before: object, inputs: list[torch.Tensor], saved: list[torch.Tensor]) -> None:
        weights = {_compat.storage_id(bucket.unsharded) for bucket in self._buckets if bucket.unsharded is not None}
        earlier_inputs, earlier_saved = self._calls.get(block, (0, 0))
        self._calls[block] = earlier_inputs + _bytes_of(inputs, weights), earlier_saved + _bytes_of(saved, weights)
        if before != self.before_call():
            self.note(communicates=[each is block for each in self._blocks])


def _bytes_of(tensors: Iterable[torch.Tensor], left_out: set[int]) -> int:
    """Count the memory behind these tensors, once each."""
    plain = [tensor for tensor in map(_compat.local_of, tensors) if _compat.has_storage(tensor)]
    sizes = {_compat.storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in plain}
    return sum(nbytes for storage, nbytes in sizes.items() if storage not in left_out)
