"""One reduction of one bucket: packing the gradients, and summing them into the shard."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from zeroshard.comm.transport import Flat, Run
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.slot import Slot
from zeroshard.memory.buffer import Tiers

_LARGE = 1 << 17  # elements: a gradient this large is sent from where autograd left it


class Packing:
    """A bucket's slots in runs: each large one alone, and neighbouring small ones together."""

    def __init__(self, bucket: Bucket, slots: Sequence[Slot]) -> None:
        self.bucket, self.slots = bucket, slots
        self.span = slice(slots[0].index, slots[-1].index + 1)  # among all the model's slots
        self.offsets = [slot.split.offset for slot in slots]
        self._groups: list[list[Slot]] = []
        for slot in slots:
            if not self._groups or max(slot.split.numel, self._groups[-1][-1].split.numel) >= _LARGE:
                self._groups.append([])
            self._groups[-1].append(slot)

    def runs(self, grads: Mapping[Slot, Flat], dtype: torch.dtype) -> list[Run]:
        """The flat gradients as runs of `dtype`, with zeros for the slots that have none."""
        return [(group[0].split.offset, self._pack(group, grads, dtype)) for group in self._groups]

    def _pack(self, group: list[Slot], grads: Mapping[Slot, Any], dtype: torch.dtype) -> Flat:
        if len(group) == 1 and (grad := grads.get(group[0])) is not None:
            return grad if grad.dtype == dtype else grad[:].to(dtype)
        start, last = group[0].split.offset, group[-1].split
        flat = self.bucket.home.tiers.pool.take(last.offset + last.numel - start, dtype)
        present = [slot for slot in group if slot in grads]
        if sum(slot.split.numel for slot in present) == flat.numel() and present:
            return torch.cat([grads[slot] for slot in present], out=flat)
        flat.zero_()
        if present:
            places = [flat.narrow(0, slot.split.offset - start, slot.split.numel) for slot in present]
            torch._foreach_copy_(places, [grads[slot] for slot in present])
        return flat


class Sum:
    """Writes the ranks' sum, times `factor`, to the gradient shards, on top of the gradients in `kept`.

    It runs in the background once every rank's terms are here; until then a rank may still be reading the old values.
    It also leaves each shard's sum of squares in `squares`, while the values are in the cache.
    """

    def __init__(self, packing: Packing, kept: set[Slot], factor: float, squares: torch.Tensor) -> None:
        self._packing, self._kept, self._factor, self._squares = packing, kept, factor, squares
        self._begun = False

    def __call__(self, offset: int, terms: Sequence[torch.Tensor]) -> None:
        if not self._begun:
            self._begin()
        bucket, numel, device, add = self._packing.bucket, terms[0].numel(), terms[0].device, bool(self._kept)
        start = offset - bucket.start
        total = (bucket.grad_buffer.load if add else bucket.grad_buffer.blank)(start, start + numel)
        if total.device != device:
            total = total.to(device) if add else torch.empty_like(total, device=device)
        offsets = self._packing.offsets
        first, last = bisect.bisect_right(offsets, offset) - 1, bisect.bisect_left(offsets, offset + numel)
        bounds = [0, *(later - offset for later in offsets[first + 1 : last]), numel]  # padding holds zeros
        index = self._packing.slots[first].index
        _combine(
            bucket.home.tiers, total, terms, self._factor, add, bounds, self._squares[index : index + last - first]
        )
        bucket.grad_buffer.store(start, total)

    def _begin(self) -> None:
        self._begun, slots = True, self._packing.slots
        self._squares[self._packing.span] = 0
        for slot in slots:
            if slot in self._kept:
                slot.grad.fold()
            elif self._kept:
                slot.grad.write(slot.grad.stored().zero_())
            slot.grad.factor = 1.0


def _combine(
    tiers: Tiers,
    total: torch.Tensor,
    terms: Sequence[torch.Tensor],
    factor: float,
    add: bool,
    bounds: list[int],
    squares: torch.Tensor,
) -> None:
    """total (+)= factor * sum(terms), and each of `squares` gains those of the part of it between two `bounds`."""
    dtype = terms[0].dtype
    if total.is_cpu and total.dtype == torch.float32 and dtype != torch.float16 and (fast := tiers.cpu_kernels()):
        sources = [term.data_ptr() for term in terms]
        return fast.combine(total.data_ptr(), sources, dtype == torch.bfloat16, factor, add, bounds, squares.data_ptr())
    wide = torch.promote_types(total.dtype, torch.float32)
    summed = total.copy_(terms[0]) if total.dtype == wide and not add else terms[0].to(wide, copy=len(terms) > 1)
    for term in terms[1:]:
        summed.add_(term)
    if add:
        total.add_(summed, alpha=factor)
    else:
        torch.mul(summed, factor, out=total)
    squares += torch.stack(torch._foreach_norm(total.tensor_split(bounds[1:-1]), 2, dtype=wide)).double().square_()
