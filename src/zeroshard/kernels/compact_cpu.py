"""The compact formats on the host, by the kernels of compact_source.py."""

from __future__ import annotations

import functools

import numpy as np
import torch

from zeroshard import kernels
from zeroshard.kernels.adam import Settings, in_parallel, kernel_settings, threads_for
from zeroshard.kernels.compact import WITH_TORCH, Blocks, CompactKernels
from zeroshard.kernels.formats import Format, Noise
from zeroshard.layout.splits import BLOCK


def load() -> CompactKernels:
    """Return the CPU kernels, or torch's operations where those cannot be built."""
    code = kernels.load_compact()
    return WITH_TORCH if code is None else CpuKernels(code)


class CpuKernels(CompactKernels):
    """They take values in fp32. Those of another dtype are converted first."""

    def __init__(self, code: kernels.CompactCode) -> None:
        self._call = code.call

    def _encode(self, form: Format, values: torch.Tensor, records: torch.Tensor, noise: Noise | None) -> None:
        values = values.float()
        stride = 0 if noise is None else BLOCK  # of the indices, from one block to the next
        for start, stop, seed in (noise or Noise(0, 0)).runs(values.numel()):
            addresses = records.data_ptr() + form.nbytes(start), values.data_ptr() + start * values.itemsize
            self._call(f"encode_{form.name}", (stop - start) // BLOCK, *addresses, seed, stride)

    def _decode(self, form: Format, records: torch.Tensor, into: torch.Tensor) -> None:
        if into.dtype == torch.float32:
            self._call(f"decode_{form.name}", into.numel() // BLOCK, records.data_ptr(), into.data_ptr())
        else:
            into.copy_(self.decode(form, records))

    def encode_change(self, new: torch.Tensor, old: torch.Tensor, records: torch.Tensor) -> None:
        if old.dtype == torch.float32:
            self._call("encode_change", new.numel() // BLOCK, records.data_ptr(), new.data_ptr(), old.data_ptr())
        else:
            super().encode_change(new, old, records)

    def add_change(self, records: torch.Tensor, values: torch.Tensor) -> None:
        if values.dtype == torch.float32:
            self._call("add_change", values.numel() // BLOCK, records.data_ptr(), values.data_ptr())
        else:
            super().add_change(records, values)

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
        numbers = np.frombuffer(kernel_settings(settings, float(grad_factor)), np.float32)
        dtypes = torch.bfloat16, torch.float32  # of the copies that the kernel can write
        copies = [copy if copy is not None and copy.dtype == dtype else None for dtype in dtypes]
        count = blocks.count_of_blocks
        name = "adam_compact" if blocks.master_is_compact else "adam_fp32"

        def run(parts: int, part: int) -> None:
            first, last = count * part // parts, count * (part + 1) // parts
            addresses = [
                0 if each is None else each.data_ptr() + each.nbytes // count * first for each in (*blocks, *copies)
            ]
            self._call(name, last - first, *addresses, seed + first * BLOCK, numbers.ctypes.data)

        parts = threads_for(count * BLOCK, threads)
        in_parallel([functools.partial(run, parts, part) for part in range(parts)], threads)
        if all(each is None for each in copies):
            self._copy_weights(blocks, copy)
