"""Everything that computes on the compact formats, in torch's operations.

These run on any device, and define the results. compact_cpu.py and compact_gpu.py fuse each into one pass.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from zeroshard.kernels.adam import Settings, kernel_numbers
from zeroshard.kernels.formats import EVEN, GOLDEN, SIGNED, SQUARES, WEIGHTS, Format, Noise, as_int32, mix
from zeroshard.layout.splits import BLOCK


class Blocks(NamedTuple):
    """The same whole blocks of one parameter's shards, on one device. All are records, but a master may be fp32."""

    master: torch.Tensor
    grad: torch.Tensor
    mean: torch.Tensor
    square: torch.Tensor

    @property
    def count_of_blocks(self) -> int:
        return SIGNED.blocks_in(self.grad)

    @property
    def master_is_compact(self) -> bool:
        return self.master.dtype == torch.uint8


class CompactKernels:
    """Records and values are flat and on one device, and hold whole blocks. A steady step never waits for it."""

    piece = 1 << 21
    """The most elements to take at a time, which bounds the temporaries."""

    def pieces(self, numel: int) -> Iterable[tuple[int, int]]:
        """Cut so many elements into (start, stop)."""
        return ((start, min(start + self.piece, numel)) for start in range(0, numel, self.piece))

    def _passes(self, numel: int) -> Iterable[tuple[int, int]]:
        """What `_encode` and `_decode` take at a time."""
        return self.pieces(numel)

    def encode(
        self, form: Format, values: torch.Tensor, records: torch.Tensor | None = None, noise: Noise | None = None
    ) -> torch.Tensor:
        """Fill `records`, or new ones, and return them. Zeros complete the last block.

        Without `noise` the values alone decide, which will do for those that are rounded only once.
        """
        values = values.contiguous()
        if records is None:
            records = values.new_empty(form.nbytes(values.numel()), dtype=torch.uint8)
        for start, stop in self._passes(values.numel()):
            piece = values[start:stop]
            if stop % BLOCK:
                piece = torch.nn.functional.pad(piece, (0, -stop % BLOCK))
            self._encode(form, piece, form.part(records, start, stop), None if noise is None else noise.after(start))
        return records

    def _encode(self, form: Format, values: torch.Tensor, records: torch.Tensor, noise: Noise | None) -> None:
        blocks = values.float().view(-1, BLOCK)
        words = blocks.view(torch.int32) + _indices(values, noise)
        form.write(records.view(-1, form.record_bytes), blocks, mix(words))

    def decode(self, form: Format, records: torch.Tensor, into: torch.Tensor | None = None) -> torch.Tensor:
        """Return the values: in fp32, or `into` a tensor of fp32 or of 16 bits."""
        numel = form.blocks_in(records) * BLOCK
        if into is None:
            into = records.new_empty(numel, dtype=torch.float32)
        for start, stop in self._passes(numel):
            self._decode(form, form.part(records, start, stop), into[start:stop])
        return into

    def _decode(self, form: Format, records: torch.Tensor, into: torch.Tensor) -> None:
        into.copy_(form.read(records.view(-1, form.record_bytes)).view(-1))

    def encode_change(self, new: torch.Tensor, old: torch.Tensor, records: torch.Tensor) -> None:
        """Fill `even` records with how fp32 values differ from `old` ones. One that is not finite counts as zero."""
        self.encode(EVEN, new - old.nan_to_num(0.0, 0.0, 0.0), records)

    def add_change(self, records: torch.Tensor, values: torch.Tensor) -> None:
        """Add what `encode_change` gave to `values`."""
        for start, stop in self.pieces(values.numel()):
            values[start:stop].add_(self.decode(EVEN, EVEN.part(records, start, stop)))

    def read_sum(self, records: torch.Tensor, residues: torch.Tensor | None) -> torch.Tensor:
        """Return the sum of gradients that `round_sum` has stored."""
        total = self.decode(SIGNED, records)
        return total if residues is None else total.add_(self.decode(SIGNED, residues))

    def round_sum(
        self, total: torch.Tensor, records: torch.Tensor, residues: torch.Tensor | None, noise: Noise
    ) -> None:
        """Round a sum of gradients into `signed` records, and what that leaves out into any `residues`.

        This overwrites `total`.
        """
        self.encode(SIGNED, total, records, noise)
        if residues is not None:
            self.encode(SIGNED, total.sub_(self.decode(SIGNED, records)), residues, noise)

    def sum_records(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the sum in fp32 of a row of `signed` records for each rank."""
        width = SIGNED.nbytes(max(BLOCK, self.piece // len(rows)))
        decoded = (self.decode(SIGNED, part.reshape(-1)) for part in rows.split(width, 1))
        return torch.cat([values.view(len(rows), -1).sum(0) for values in decoded])

    def adam(
        self,
        blocks: Blocks,
        settings: Settings,
        grad_factor: torch.Tensor | float,
        seed: int,
        skip: torch.Tensor | None = None,
        copy: torch.Tensor | None = None,
        threads: int = 1,
    ) -> None:
        """Update the master and the moments in place. The noise of each element comes from `seed` plus its index.

        Nothing changes if `skip`, a number on an accelerator, is 1. `copy`, on the host, gets the new weights too.
        """
        factor, l2, keep, fresh1, beta2, fresh2, step_size, inverse_root, eps = kernel_numbers(settings, 1.0)
        count = blocks.count_of_blocks
        stored = [each.view(count, -1) for each in (blocks.master, blocks.mean, blocks.square)]
        master, mean, square = stored if skip is None else map(torch.empty_like, stored)
        indices = torch.arange(count * BLOCK, dtype=torch.int32, device=master.device).view(count, BLOCK)
        noise = mix(indices.add_(as_int32(seed)))

        weight = WEIGHTS.read(stored[0]) if blocks.master_is_compact else stored[0].clone()
        grad = SIGNED.read(blocks.grad.view(count, -1)).mul_(factor * grad_factor)
        if l2:
            grad.add_(weight, alpha=l2)
        first = SIGNED.read(stored[1]).lerp_(grad, fresh1)
        second = SQUARES.read(stored[2]).mul_(beta2).addcmul_(grad, grad, value=fresh2)
        SIGNED.write(mean, first, noise)
        SQUARES.write(square, second, indices.mul_(as_int32(GOLDEN)))
        weight.mul_(keep).addcdiv_(first, second.sqrt_().mul_(inverse_root).add_(eps), value=-step_size)
        if blocks.master_is_compact:
            WEIGHTS.write(master, weight, noise)
        else:
            master.copy_(weight)

        if skip is not None:
            for old, new in zip(stored, (master, mean, square), strict=True):
                torch.where(skip.bool(), old, new, out=old)
        self._copy_weights(blocks, copy)

    def _copy_weights(self, blocks: Blocks, copy: torch.Tensor | None) -> None:
        if copy is not None:
            copy.copy_(self.decode(WEIGHTS, blocks.master) if blocks.master_is_compact else blocks.master)


WITH_TORCH = CompactKernels()


def _indices(values: torch.Tensor, noise: Noise | None) -> torch.Tensor:
    """By block: the seed plus each value's index in its tensor. Without noise, its index in its block."""
    if noise is None:
        return torch.arange(BLOCK, dtype=torch.int32, device=values.device)
    indices = torch.arange(values.numel(), dtype=torch.int32, device=values.device)
    runs = noise.runs(values.numel())
    shifts = [as_int32(seed - start) for start, _, seed in runs]
    torch._foreach_add_([indices[start:stop] for start, stop, _ in runs], shifts)
    return indices.view(-1, BLOCK)
