"""The compact formats on a GPU, by the kernels of triton_source.py. Triton comes with CUDA builds of torch."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from zeroshard.kernels.adam import Settings, kernel_numbers
from zeroshard.kernels.compact import Blocks, CompactKernels
from zeroshard.kernels.formats import SIGNED, Format, Noise
from zeroshard.layout.splits import BLOCK


class Tile(NamedTuple):
    """The share of a kernel's work that one program takes."""

    blocks: int
    warps: int


# Chosen from the compiler's counts of registers and instructions. On a GPU, `python -m benchmarks.kernels --tune` times
# these beside others.
TILES = {
    "encode": Tile(64, 4),
    "decode": Tile(64, 4),
    "encode_change": Tile(64, 4),
    "add_change": Tile(64, 4),
    "sum_records": Tile(64, 4),
    "sum_gradients": Tile(64, 4),
    "adam": Tile(32, 4),
}
OPTIONS = {"enable_fp_fusion": False}  # See Note [Triton kernels].
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class TritonKernels(CompactKernels):
    """Each is launched on the current stream. Making this imports Triton, and a kernel's first launch compiles it."""

    piece = 1 << 25  # for callers that have temporaries. So many elements make a launch's own cost small

    def __init__(self, device: torch.device) -> None:
        self._source = importlib.import_module("zeroshard.kernels.triton_source")
        self._device = device
        self._tables: dict[tuple[int, ...], torch.Tensor] = {}
        self._zero, self._one = torch.arange(2.0, dtype=torch.float32, device=device)

    def _launch(self, name: str, blocks: int, *arguments: torch.Tensor | float | str) -> None:
        tile = TILES[name]
        kernel = getattr(self._source, name)[(-(-blocks // tile.blocks),)]
        with torch.accelerator.device_index(self._device.index):  # Triton launches on the current one
            kernel(blocks, *arguments, tile.blocks, num_warps=tile.warps, **OPTIONS)

    def _passes(self, numel: int) -> Iterable[tuple[int, int]]:
        """All the whole blocks at once, and then any part of a block, which must be copied to complete it."""
        whole = numel - numel % BLOCK
        return [(start, stop) for start, stop in ((0, whole), (whole, numel)) if start < stop]

    def _encode(self, form: Format, values: torch.Tensor, records: torch.Tensor, noise: Noise | None) -> None:
        values = values if values.dtype in _DTYPES else values.float()
        seed, offset, starts = noise or Noise(0, 0, ())
        # Values within one tensor may begin anywhere in it. Those of a bucket begin a block.
        numbers = seed + offset % BLOCK, offset // BLOCK, self._table(tuple(starts)), len(starts)
        self._launch("encode", values.numel() // BLOCK, records, values, *numbers, form.name)

    def _table(self, starts: tuple[int, ...]) -> torch.Tensor:
        """Return the tensors' first blocks, on the device. The first use of each layout blocks for the copy."""
        if starts not in self._tables:
            blocks = [*(start // BLOCK for start in starts), 1 << 62]
            self._tables[starts] = torch.tensor(blocks, dtype=torch.int64, device=self._device)
        return self._tables[starts]

    def _decode(self, form: Format, records: torch.Tensor, into: torch.Tensor) -> None:
        self._launch("decode", into.numel() // BLOCK, records, into, form.name)

    def encode_change(self, new: torch.Tensor, old: torch.Tensor, records: torch.Tensor) -> None:
        self._launch("encode_change", new.numel() // BLOCK, records, new, old)

    def add_change(self, records: torch.Tensor, values: torch.Tensor) -> None:
        self._launch("add_change", values.numel() // BLOCK, records, values)

    def sum_records(self, rows: torch.Tensor) -> torch.Tensor:
        blocks = SIGNED.blocks_in(rows[0])
        total = rows.new_empty(blocks * BLOCK, dtype=torch.float32)
        self._launch("sum_records", blocks, rows.contiguous(), len(rows), total)
        return total

    def sum_gradients(
        self,
        terms: torch.Tensor,
        factor: float,
        records: torch.Tensor,
        adds: bool,
        noise: Noise,
        ends: Sequence[int],
        residues: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Round `factor` times the sum of the rows of `terms` into `signed` records, or add it to their values.

        `noise` says where each tensor begins, and `ends` where its padding does. Returns the norm of each one's part.
        `residues` are added too, and are then filled as by `round_sum`.
        """
        runs = noise.runs(terms.shape[1])
        elements_a_program = TILES["sum_gradients"].blocks * BLOCK
        programs = [-(-(stop - start) // elements_a_program) for start, stop, _ in runs]
        norms = terms.new_empty(sum(programs), dtype=torch.float32).split(programs)
        addends = int(adds) + (residues is not None)
        layout = len(terms), terms.stride(0) // BLOCK
        for (start, stop, seed), end, own_norms in zip(runs, ends, norms, strict=True):
            own = SIGNED.part(records, start, stop)
            tensors = own, own if residues is None else SIGNED.part(residues, start, stop), terms[:, start:stop]
            numbers = *layout, end - start, factor, seed
            self._launch("sum_gradients", (stop - start) // BLOCK, *tensors, *numbers, own_norms, addends)
        return torch.stack(torch._foreach_norm(norms))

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
        if isinstance(grad_factor, torch.Tensor):
            on_device, on_host = grad_factor.float(), 1.0
        else:
            on_device, on_host = self._one, grad_factor
        flags = self._zero if skip is None else skip, on_device
        numbers = map(float, kernel_numbers(settings, on_host))
        self._launch("adam", blocks.count_of_blocks, *blocks, seed, *flags, *numbers)
        self._copy_weights(blocks, copy)
