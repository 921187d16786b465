"""A buffer of fp32 values that are stored in a compact format. See Note [Compact formats]."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from zeroshard.kernels.formats import Format, Noise
from zeroshard.layout.splits import BLOCK
from zeroshard.memory.buffer import Buffer, Kind, Placement, Tier, Tiers

# Each backward pass rounds the sum of gradients anew. So many leave it about 1% off, and later ones keep residues.
_PASSES_WITHOUT_RESIDUES = 4


class CompactBuffer:
    """It is used as a `Buffer` on disk is: `load` gives a copy. Its records lie in a plain buffer, on any tier.

    Each tensor in it starts a block. `ends` says where they end, and from there to the block's end it holds zeros.
    """

    dtype = torch.float32
    tensor = None
    aliases_unsharded = False
    fixed = False

    def __init__(self, tiers: Tiers, kind: Kind, numel: int, form: Format, ends: Iterable[int] = ()) -> None:
        self.tiers = tiers
        self.numel = numel
        self.format = form
        self.records = Buffer(tiers, kind, form.nbytes(numel), torch.uint8)
        # What rounding has left out of a long sum of gradients. Only the next pass of that sum reads it.
        self.residues = Buffer(tiers, kind, form.nbytes(numel), torch.uint8)
        self._ends = {*ends, numel}
        self._passes = 0
        self._edits = 0

    @property
    def tier(self) -> Tier | None:
        return self.records.tier

    @property
    def kind(self) -> Kind:
        return self.records.kind

    @property
    def nbytes(self) -> int:
        return self.records.nbytes

    def follow(self, placement: Placement, kind: Kind | None = None) -> None:
        self.records.follow(placement, kind)
        self.residues.follow(placement, kind)

    def is_on_accelerator(self) -> bool:
        return self.records.is_on_accelerator()

    def stay_unpinned(self) -> None:
        self.records.stay_unpinned()

    def allocate(self, blank: bool = False) -> None:
        self.records.allocate(blank)

    def free(self) -> None:
        self.records.free()
        self.residues.free()

    def count_pass(self, adds: bool, edits: int) -> bool:
        """Count a pass that sums gradients into this buffer, and return whether it is to keep `residues`.

        A sum begins with a pass that `adds` to nothing, or when the weights' count of `edits` has changed.
        """
        self._passes = self._passes + 1 if adds and edits == self._edits else 1
        self._edits = edits
        if self._passes == _PASSES_WITHOUT_RESIDUES + 1:
            self.residues.clear(0, self.residues.numel)
        return self._passes > _PASSES_WITHOUT_RESIDUES

    def bytes_of(self, start: int, stop: int) -> tuple[int, int]:
        """Where the records lie that hold elements [start, stop)."""
        return start // BLOCK * self.format.record_bytes, self.format.nbytes(stop)

    def load(
        self, start: int, stop: int, device: torch.device | None = None, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        """Elements [start, stop). They are decoded on `device`, or else where their records are."""
        records = self.records.load(*self.bytes_of(start, stop))
        records = records if device is None else records.to(device)
        values = records.new_empty(self.format.blocks_in(records) * BLOCK, dtype=dtype)
        self.tiers.compact_kernels(records.device).decode(self.format, records, values)
        return values.narrow(0, start % BLOCK, stop - start)

    def store(self, start: int, values: torch.Tensor, noise: Noise | None = None) -> None:
        """Round and store. The other elements of a block that this covers in part may be rounded again."""
        stop = start + values.numel()
        if self._passes > _PASSES_WITHOUT_RESIDUES and stop > start:
            self.residues.clear(*self.bytes_of(start, stop))
        kernels = self.tiers.compact_kernels(values.device)
        for first in range(start - start % BLOCK, stop if stop > start else 0, kernels.piece):
            last = min(first + kernels.piece, stop)
            parts = [values[max(first - start, 0) : last - start].float()]
            if first < start:
                parts.insert(0, self.load(first, start, values.device))
            if last % BLOCK and last not in self._ends:
                parts.append(self.load(last, min(last - last % BLOCK + BLOCK, self.numel), values.device))
            piece = torch.cat(parts) if len(parts) > 1 else parts[0]
            low, high = self.bytes_of(first, last)
            records = self.records.blank(low, high)
            if records.device != piece.device:
                records = torch.empty_like(records, device=piece.device)
            own_noise = None if noise is None else noise.after(first - start)
            self.records.store(low, kernels.encode(self.format, piece, records, own_noise))

    def read_ahead(self, start: int, stop: int) -> None:
        self.records.read_ahead(*self.bytes_of(start, stop))


AnyBuffer = Buffer | CompactBuffer
