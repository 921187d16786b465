"""A bucket's gradients as a few long runs, so that a transport moves small tensors together and copies no large one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from zeroshard.kernels.compact import WITH_TORCH, CompactKernels
from zeroshard.kernels.formats import Noise, seed_from
from zeroshard.layout.splits import Split
from zeroshard.memory.pool import Pool

_LARGE = 1 << 17  # elements: a gradient this large is sent from where autograd left it


class Flat(Protocol):
    """A flat tensor, or something that makes slices of one. Ask it for no more at a time than is needed."""

    @property
    def dtype(self) -> torch.dtype: ...

    def numel(self) -> int: ...

    def __getitem__(self, part: slice, /) -> torch.Tensor: ...


class Run(NamedTuple):
    """Flat values, and where they start in their bucket."""

    offset: int
    values: Flat


class Packing:
    """How one bucket's gradients form runs: each large one alone, and neighbouring small ones together."""

    def __init__(
        self, splits: Sequence[Split], is_compressed: bool = False, kernels: CompactKernels = WITH_TORCH
    ) -> None:
        self.is_compressed = is_compressed  # whether they travel between the shard ranks in 8 bits
        self.kernels = kernels  # that round them on an accelerator
        self.seed = 0  # of that rounding. Each pass has its own
        self.length = splits[0].length  # of a rank's shard of the bucket
        self.splits = splits
        self._groups: list[list[int]] = []
        for index, split in enumerate(splits):
            if index == 0 or max(split.numel, splits[index - 1].numel) >= _LARGE:
                self._groups.append([])
            self._groups[-1].append(index)
        self._without_gaps = {  # the first index of each such group
            group[0]
            for group in self._groups
            if all(splits[index].offset + splits[index].numel == splits[index + 1].offset for index in group[:-1])
        }

    def noise(self, sender: int) -> Noise:
        """What rounds the bucket's gradients on this rank of the mesh. Each has its own, so that errors average out."""
        return Noise(seed_from(self.seed, sender), 0, [split.offset for split in self.splits])

    def pack(self, grads: Sequence[Flat | None], dtype: torch.dtype, pool: Pool) -> list[Run]:
        """One flat gradient for each of the bucket's parameters, as runs of `dtype`. None stands for zeros."""
        return [Run(self.splits[group[0]].offset, self._pack(group, grads, dtype, pool)) for group in self._groups]

    def _pack(self, group: list[int], grads: Sequence[Flat | None], dtype: torch.dtype, pool: Pool) -> Flat:
        only = grads[group[0]] if len(group) == 1 else None
        if only is not None:
            return only if only.dtype == dtype else only[:].to(dtype)

        start = self.splits[group[0]].offset
        last = self.splits[group[-1]]
        flat = pool.take(last.offset + last.numel - start, dtype)
        # Small gradients are plain tensors.
        present: list[torch.Tensor] = [grad for grad in grads[group[0] : group[-1] + 1] if grad is not None]  # type: ignore[misc]
        if len(present) == len(group) and group[0] in self._without_gaps:
            return torch.cat(present, out=flat)
        splits = [self.splits[index] for index in group if grads[index] is not None]
        flat.zero_()
        if present:
            places = [flat.narrow(0, split.offset - start, split.numel) for split in splits]
            torch._foreach_copy_(places, present)
        return flat


def spans(runs: Sequence[Run], start: int, stop: int) -> list[tuple[int, int]]:
    """Where the parts of the runs that lie within [start, stop) begin and end."""
    bounds = ((max(run.offset, start), min(run.offset + run.values.numel(), stop)) for run in runs)
    return [(low, high) for low, high in bounds if low < high]


def overlaps(runs: Sequence[Run], start: int, stop: int) -> dict[int, torch.Tensor]:
    """The parts of the runs that lie within [start, stop), by where they start in the bucket."""
    parts = {}
    for offset, values in runs:
        low = max(offset, start)
        if low < min(offset + values.numel(), stop):
            parts[low] = values[low - offset : stop - offset]
    return parts
