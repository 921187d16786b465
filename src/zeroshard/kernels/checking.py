"""Holds the GPU kernels to torch's operations, on the GPU and with the Triton that a job has."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import torch

from zeroshard.kernels.adam import Settings
from zeroshard.kernels.compact import WITH_TORCH, Blocks, CompactKernels
from zeroshard.kernels.compact_gpu import TritonKernels
from zeroshard.kernels.formats import EVEN, SIGNED, SQUARES, WEIGHTS, Noise
from zeroshard.layout.splits import BLOCK

_BLOCKS = 301  # several programs of each kernel, and part of another
_NOISE = Noise(2**32 - 999, 0)
_NOISE_OF_A_BUCKET = Noise(7, BLOCK, (0, 3 * BLOCK, 70 * BLOCK, 71 * BLOCK))
_SETTINGS = Settings(1e-2, 0.9, 0.99, 1e-8, 0.1, decoupled=False, step=3, maximize=False)
# The share of a result's numbers that may differ. A last bit differs now and then, and tips a rounding.
_MOST_DIFFERING = 0.01


@functools.cache
def checked_kernels(device: torch.device, dtype: torch.dtype) -> TritonKernels | str:
    """Return the kernels for a model that computes in `dtype`, or the reason why they cannot be used.

    This compiles and loads every kernel that a step launches. It blocks, and draws from no generator of torch's.
    """
    try:
        kernels = TritonKernels(device)
        results = zip(_results(kernels, device, dtype), _results(WITH_TORCH, device, dtype), strict=True)
        for (name, seen), (_, expected) in results:
            if (~torch.isclose(seen, expected, rtol=1e-5, atol=0)).float().mean() > _MOST_DIFFERING:
                return f"the result of {name} differs from that of torch's operations"
    except Exception as error:  # Triton may be absent, lack a C compiler, or not know the GPU
        return f"{type(error).__name__}: {error}"
    return kernels


def _results(kernels: CompactKernels, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """Run each kernel on inputs that torch's operations have made."""
    drawn = torch.randn(4, _BLOCKS * BLOCK, generator=torch.Generator().manual_seed(0), device="cpu")
    first, second, third, fourth = rows = drawn.to(device, torch.float32)
    gradients = WITH_TORCH.encode(SIGNED, second)

    for form in (WEIGHTS, SIGNED, SQUARES, EVEN):
        yield f"encoding {form.name}", kernels.encode(form, first, noise=_NOISE)
        yield f"decoding {form.name}", kernels.decode(form, WITH_TORCH.encode(form, first))
    for form in (WEIGHTS, EVEN):
        into = torch.empty_like(first, dtype=dtype)
        yield f"decoding {form.name} to {dtype}", kernels.decode(form, WITH_TORCH.encode(form, first), into)
    yield f"encoding {dtype}", kernels.encode(SIGNED, first.to(dtype), noise=_NOISE_OF_A_BUCKET)

    weights, change = second.to(dtype, copy=True), WITH_TORCH.encode(EVEN, third)
    kernels.add_change(change, weights)
    yield "adding a change", weights
    kernels.encode_change(first, second.to(dtype), change)
    yield "encoding a change", change

    yield "the sum of records", kernels.sum_records(WITH_TORCH.encode(SIGNED, rows.view(-1)).view(2, -1))
    for terms, addends in itertools.product((rows[2:], rows[2:].to(dtype)), range(3)):
        records = gradients.clone()
        residues = WITH_TORCH.encode(SIGNED, first / 128) if addends == 2 else None
        yield "the norm of gradients", _sum_gradients(kernels, terms, records, addends > 0, residues)
        yield from (("the sum of gradients", each) for each in (records, residues) if each is not None)

    for master in (WITH_TORCH.encode(WEIGHTS, first), first.clone()):
        blocks = Blocks(master, gradients, WITH_TORCH.encode(SIGNED, third), WITH_TORCH.encode(SQUARES, fourth))
        kernels.adam(blocks, _SETTINGS, 0.5, _NOISE.seed)
        yield from (("Adam's update", each) for each in blocks)


def _sum_gradients(
    kernels: CompactKernels, terms: torch.Tensor, records: torch.Tensor, adds: bool, residues: torch.Tensor | None
) -> torch.Tensor:
    if isinstance(kernels, TritonKernels):
        return kernels.sum_gradients(terms, 0.5, records, adds, _NOISE, [terms.shape[1]], residues)
    total = terms.sum(0, dtype=torch.float32).mul_(0.5)
    if adds:
        total += kernels.read_sum(records, residues)
    kernels.round_sum(total.clone(), records, residues, _NOISE)
    return total.norm()
