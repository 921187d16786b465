"""Stands in for zeroshard's Triton kernels. Each is one launch with the same arguments, computed by the CPU's kernels.

So the engine's use of them has values, counts and the race detector. tests/gpu/test_kernels.py checks the real ones.
"""

import functools
import itertools
import sys
import types

import numpy as np
import torch

from simdevice.build import native

BLOCK = 32
_NUMBERS = ", ".join(f"float number{index}" for index in range(9))
_ARGUMENTS = {
    "encode": "Tensor(a!) records, Tensor values, int seed, int offset, Tensor starts, int tensors, str form",
    "decode": "Tensor records, Tensor(a!) values, str form",
    "encode_change": "Tensor(a!) records, Tensor new, Tensor old",
    "add_change": "Tensor records, Tensor(a!) values",
    "sum_records": "Tensor records, int ranks, Tensor(a!) total",
    "sum_gradients": "Tensor(a!) records, Tensor(b!) residues, Tensor terms, int ranks, int blocks_a_rank, int numel, "
    "float factor, int seed, Tensor(c!) norms, int adds",
    "adam": "Tensor(a!) masters, Tensor grads, Tensor(b!) means, Tensor(c!) squares, int seed, Tensor skip, "
    f"Tensor grad_factor, {_NUMBERS}",
}
_library = torch.library.Library("simtriton", "DEF")


def register() -> None:
    source = types.ModuleType("zeroshard.kernels.triton_source")
    for name, arguments in _ARGUMENTS.items():
        _library.define(f"{name}(int blocks, {arguments}, int rows) -> ()")
        _library.impl(name, globals()[f"_{name}"], "CPU")
        native.register_kernel(f"simtriton::{name}", {"no_scalars"})
        setattr(source, name, _Kernel(getattr(torch.ops.simtriton, name)))
    sys.modules[source.__name__] = source


class _Kernel:
    """It is called as Triton's are: `kernel[grid](*arguments, **options)`."""

    def __init__(self, operator):
        self._operator = operator

    def __getitem__(self, grid):
        return functools.partial(self._launch, *grid)

    def _launch(self, programs, blocks, *arguments, **options):
        assert programs * arguments[-1] >= blocks, "the grid misses some blocks"
        if programs:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # no mode sees a launch of Triton's
                self._operator(blocks, *arguments)


def _call(name, blocks, *arguments):
    from zeroshard import kernels

    kernels.load_compact().call(name, blocks, *(a.data_ptr() if torch.is_tensor(a) else a for a in arguments))


def _decoded(blocks, records, form):
    _call(f"decode_{form}", blocks, records, values := torch.empty(blocks * BLOCK, dtype=torch.float32, device="cpu"))
    return values


def _encode(blocks, records, values, seed, offset, starts, tensors, form, rows):
    values, records = values.float().view(blocks, BLOCK), records.view(blocks, -1)
    if not tensors:
        _call(f"encode_{form}", blocks, records, values, 0, 0)
    for start, stop in itertools.pairwise((starts - offset).tolist()):
        if part := range(blocks)[max(start, 0) : max(stop, 0)]:
            own_seed = seed + (part.start - start) * BLOCK
            _call(f"encode_{form}", len(part), records[part.start], values[part.start], own_seed, BLOCK)


def _decode(blocks, records, values, form, rows):
    values.copy_(_decoded(blocks, records, form))


def _encode_change(blocks, records, new, old, rows):
    _call("encode_change", blocks, records, new, old.float())


def _add_change(blocks, records, values, rows):
    values.add_(_decoded(blocks, records, "even"))


def _sum_records(blocks, records, ranks, total, rows):
    total.copy_(functools.reduce(torch.add, _decoded(ranks * blocks, records, "signed").view(ranks, -1)))


def _sum_gradients(blocks, records, residues, terms, ranks, blocks_a_rank, numel, factor, seed, norms, adds, rows):
    terms = terms.as_strided((ranks, blocks * BLOCK), (blocks_a_rank * BLOCK, 1))
    total = functools.reduce(torch.add, terms.float()) * factor
    if adds:
        total += sum(_decoded(blocks, each, "signed") for each in (records, residues)[:adds])
    total[max(numel, 0) :] = 0
    norms.copy_(torch.stack([tile.norm() for tile in total.split(rows * BLOCK)]))
    _call("encode_signed", blocks, records, total, seed, BLOCK)
    if adds == 2:
        _call("encode_signed", blocks, residues, total - _decoded(blocks, records, "signed"), seed, BLOCK)


def _adam(blocks, masters, grads, means, squares, seed, skip, grad_factor, *numbers_and_rows):
    if not skip:
        numbers = np.array(numbers_and_rows[:-1], np.float32)
        numbers[0] *= grad_factor.item()
        name = "adam_compact" if masters.dtype == torch.uint8 else "adam_fp32"
        _call(name, blocks, masters, grads, means, squares, 0, 0, seed, numbers.ctypes.data)
