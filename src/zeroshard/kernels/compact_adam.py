"""Adam's update of compact state: by the CPU kernel in one pass, or else by torch's operations."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import torch

from zeroshard.kernels import CompactKernels, adam
from zeroshard.kernels.adam import Settings
from zeroshard.kernels.formats import SIGNED, SQUARES, WEIGHTS, as_int32, mix
from zeroshard.layout import BLOCK


class Blocks(NamedTuple):
    """The same whole blocks of one parameter's shards, on one device. All are records, but a master may be fp32."""

    master: torch.Tensor
    grad: torch.Tensor
    mean: torch.Tensor
    square: torch.Tensor

    @property
    def count_of_blocks(self) -> int:
        return self.grad.numel() // SIGNED.record_bytes

    @property
    def master_is_compact(self) -> bool:
        return self.master.dtype == torch.uint8


def update_with_kernel(
    blocks: Blocks,
    copy: torch.Tensor | None,
    settings: Settings,
    grad_factor: float,
    seed: int,
    kernels: CompactKernels,
    threads: int,
) -> None:
    """`copy` gets the new weights too. The noise of the first element is the hash of `seed`."""
    numbers = np.frombuffer(adam.kernel_settings(settings, grad_factor), np.float32)
    copies = [copy if copy is not None and copy.dtype == dtype else None for dtype in (torch.bfloat16, torch.float32)]
    count = blocks.count_of_blocks
    name = "adam_compact" if blocks.master_is_compact else "adam_fp32"

    def run(parts: int, part: int) -> None:
        first, last = count * part // parts, count * (part + 1) // parts
        addresses = [
            0 if each is None else each.data_ptr() + each.nbytes // count * first for each in (*blocks, *copies)
        ]
        kernels.call(name, last - first, *addresses, seed + first * BLOCK, numbers.ctypes.data)

    parts = adam.threads_for(count * BLOCK, threads)
    adam.in_parallel([functools.partial(run, parts, part) for part in range(parts)], threads)
    if copy is not None and all(each is None for each in copies):
        copy.copy_(WEIGHTS.decode(blocks.master, kernels) if blocks.master_is_compact else blocks.master)


def update_with_torch(
    blocks: Blocks,
    copy: torch.Tensor | None,
    settings: Settings,
    grad_factor: torch.Tensor | float,
    seed: int,
    skip: torch.Tensor | None,
) -> None:
    """The same. It changes nothing if `skip`, a number on the device, is 1. It never makes the host wait."""
    factor, l2, keep, fresh1, beta2, fresh2, step_size, inverse_root, eps = adam.kernel_numbers(settings, 1.0)
    count = blocks.count_of_blocks
    stored = [each.view(count, -1) for each in (blocks.master, blocks.mean, blocks.square)]
    master, mean, square = stored if skip is None else map(torch.empty_like, stored)
    indices = torch.arange(count * BLOCK, dtype=torch.int32, device=master.device)
    noise = mix(indices.add_(as_int32(seed))).view(count, BLOCK)

    weight = WEIGHTS.read(stored[0]) if blocks.master_is_compact else stored[0].clone()
    grad = SIGNED.read(blocks.grad.view(count, -1)).mul_(factor * grad_factor)
    if l2:
        grad.add_(weight, alpha=l2)
    first = SIGNED.read(stored[1]).lerp_(grad, fresh1)
    second = SQUARES.read(stored[2]).mul_(beta2).addcmul_(grad, grad, value=fresh2)
    SIGNED.write(mean, first, noise)
    SQUARES.write(square, second, noise)
    weight.mul_(keep).addcdiv_(first, second.sqrt_().mul_(inverse_root).add_(eps), value=-step_size)
    if blocks.master_is_compact:
        WEIGHTS.write(master, weight, noise)
    else:
        master.copy_(weight)

    if skip is not None:
        for old, new in zip(stored, (master, mean, square), strict=True):
            torch.where(skip.bool(), old, new, out=old)
    if copy is not None:
        copy.copy_((WEIGHTS.read(stored[0]) if blocks.master_is_compact else stored[0]).view(-1))
