"""Adam's update of flat runs in one pass: by the CPU kernel, or else by torch's fused one."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from zeroshard import _compat
from zeroshard.kernels import Kernels

_PER_THREAD = 1 << 16  # elements: fewer are not worth waking a thread for


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    decoupled: bool
    step: float
    grad_factor: float  # still to be applied to the gradient


# A flat tensor, and the element at which a run starts in it. Making a view would cost more than a small run's update.
Place = tuple[torch.Tensor, int]


class Run(NamedTuple):
    """`numel` elements of a master, of its gradient and of both moments, all in fp32 and on one device."""

    numel: int
    master: Place
    grad: Place
    mean: Place
    square: Place
    unsharded: Place | None  # gets the new weights too, in its own dtype and on its own device
    settings: Settings


def update(runs: Sequence[Run], kernels: Kernels | None) -> None:
    """Update the runs in place. `kernels` are for runs on the host."""
    if kernels is None:
        _with_torch(runs)
    else:
        _with_kernel(runs, kernels)
    for run in runs:
        if run.unsharded is not None and (kernels is None or not _kernel_can_write(run.unsharded)):
            _view(run.unsharded, run.numel).copy_(_view(run.master, run.numel))


def _view(place: Place, numel: int) -> torch.Tensor:
    flat, start = place
    return flat.narrow(0, start, numel)


def _with_torch(runs: Sequence[Run]) -> None:
    """One launch for each distinct setting."""
    batches: dict[Settings, list[Run]] = {}
    for run in runs:
        batches.setdefault(run.settings, []).append(run)
    for settings, batch in batches.items():
        grads = [_view(run.grad, run.numel) for run in batch]
        if settings.grad_factor != 1:
            grads = list(torch._foreach_mul(grads, settings.grad_factor))
        step = torch.full((), settings.step, dtype=torch.float32, device=grads[0].device)
        fused = _compat.fused_adamw if settings.decoupled else _compat.fused_adam
        fused(
            [_view(run.master, run.numel) for run in batch],
            grads,
            [_view(run.mean, run.numel) for run in batch],
            [_view(run.square, run.numel) for run in batch],
            [],
            [step] * len(batch),
            lr=settings.lr,
            beta1=settings.beta1,
            beta2=settings.beta2,
            weight_decay=settings.decay,
            eps=settings.eps,
            amsgrad=False,
            maximize=False,
        )


def _with_kernel(runs: Sequence[Run], kernels: Kernels) -> None:
    table = np.array([_row(run) for run in runs], np.int64)
    settings = np.frombuffer(b"".join(_kernel_settings(run.settings) for run in runs), np.float32)
    threads = min(torch.get_num_threads(), sum(run.numel for run in runs) // _PER_THREAD)
    if threads <= 1:
        kernels.adam(table, settings)
        return
    executor = _executor(torch.get_num_threads() - 1)
    jobs = [executor.submit(kernels.adam, _share(table, thread, threads), settings) for thread in range(1, threads)]
    kernels.adam(_share(table, 0, threads), settings)
    for job in jobs:
        job.result()


def _row(run: Run) -> list[int]:
    """The run as the kernel takes it. See `Kernels.adam`."""
    addresses = [flat.data_ptr() + 4 * start for flat, start in (run.master, run.grad, run.mean, run.square)]
    bf16_address = 0
    if run.unsharded is not None and _kernel_can_write(run.unsharded):
        flat, start = run.unsharded
        bf16_address = flat.data_ptr() + 2 * start
    return [run.numel, *addresses, bf16_address]


def _kernel_can_write(unsharded: Place) -> bool:
    flat, _ = unsharded
    return flat.is_cpu and flat.dtype == torch.bfloat16


def _share(table: np.ndarray, thread: int, threads: int) -> np.ndarray:
    """One thread's part of every run."""
    numels, addresses, bf16_addresses = np.hsplit(table, [1, 5])
    starts = numels * thread // threads
    stops = numels * (thread + 1) // threads
    bf16_addresses = np.where(bf16_addresses == 0, 0, bf16_addresses + 2 * starts)
    return np.hstack([stops - starts, addresses + 4 * starts, bf16_addresses])


@functools.lru_cache(maxsize=64)
def _kernel_settings(settings: Settings) -> bytes:
    """The nine numbers that the kernel reads for a run."""
    l2 = 0.0 if settings.decoupled else settings.decay
    keep = 1 - settings.lr * settings.decay if settings.decoupled else 1.0
    step_size = settings.lr / (1 - settings.beta1**settings.step)
    inverse_root = 1 / math.sqrt(1 - settings.beta2**settings.step)
    moments = (1 - settings.beta1, settings.beta2, 1 - settings.beta2)
    numbers = (settings.grad_factor, l2, keep, *moments, step_size, inverse_root, settings.eps)
    return np.array(numbers, np.float32).tobytes()


@functools.lru_cache(maxsize=1)
def _executor(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="zeroshard-adam")
