"""Adam's update of flat runs in one pass: by the CPU kernel, or else by torch's fused one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import torch

from zeroshard import _compat
from zeroshard.kernels import Kernels
from zeroshard.process import hardware

_PER_THREAD = 1 << 16  # elements: fewer are not worth waking a thread for


class Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    decoupled: bool
    step: float
    maximize: bool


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
    grad_factor: torch.Tensor | float  # still to be applied to the gradient. Only `FusedUpdate` takes a tensor


class FusedUpdate:
    """One step's launches of torch's fused kernel on an accelerator. Nothing here makes the host wait.

    The kernel changes nothing if `skip`, a number on the device, is 1.
    """

    def __init__(self, skip: torch.Tensor | None) -> None:
        self.skip = skip
        self._steps: dict[float, torch.Tensor] = {}
        self._scales: dict[object, _Scale] = {}

    def run(self, runs: Sequence[Run]) -> list[torch.Tensor | float]:
        """Update the runs, with one launch for each distinct setting. Returns their gradients' factors from now on."""
        device = runs[0].master[0].device
        keys: list[object] = [
            run.grad_factor if isinstance(run.grad_factor, float) else (id(run.grad_factor),) for run in runs
        ]
        batches: dict[tuple[Settings, object], list[Run]] = {}
        for run, key in zip(runs, keys, strict=True):
            batches.setdefault((run.settings, key), []).append(run)
        for (settings, key), batch in batches.items():
            if settings.step not in self._steps:
                self._steps[settings.step] = torch.full((), settings.step, dtype=torch.float32, device=device)
            if key not in self._scales:
                self._scales[key] = self._scale(batch[0].grad_factor, device)
            grads = [_view(run.grad, run.numel) for run in batch]
            _fused(batch, grads, self._steps[settings.step], self._scales[key].divisor, self.skip)
        return [self._scales[key].after for key in keys]

    def _scale(self, factor: torch.Tensor | float, device: torch.device) -> _Scale:
        """The kernel divides each gradient by `grad_scale`, and stores the quotient, unless it skips the step."""
        if isinstance(factor, float):
            if factor == 1:
                return _Scale(factor, None, 1.0)
            factor = torch.full((), factor, dtype=torch.float32, device=device)
        after = 1.0 if self.skip is None else torch.where(self.skip.bool(), factor, 1.0)
        return _Scale(factor, factor.float().reciprocal(), after)


class _Scale(NamedTuple):
    before: torch.Tensor | float  # held, so that no other tensor gets its id
    divisor: torch.Tensor | None
    after: torch.Tensor | float


def update(runs: Sequence[Run], kernels: Kernels | None, threads: int) -> None:
    """Update the runs in place, and leave their gradients as they are. `kernels` are for runs on the host."""
    if kernels is None:
        _with_torch(runs)
    else:
        rows = np.array([_row(run) for run in runs], np.int64)
        update_rows(rows, [(run.settings, float(run.grad_factor)) for run in runs], kernels, threads)
    for run in runs:
        if run.unsharded is not None and (kernels is None or not _kernel_can_write(run.unsharded)):
            _view(run.unsharded, run.numel).copy_(_view(run.master, run.numel))


def _view(place: Place, numel: int) -> torch.Tensor:
    flat, start = place
    return flat if numel == flat.numel() else flat.narrow(0, start, numel)


def _with_torch(runs: Sequence[Run]) -> None:
    """One launch for each distinct setting."""
    batches: dict[tuple[Settings, float], list[Run]] = {}
    for run in runs:
        batches.setdefault((run.settings, float(run.grad_factor)), []).append(run)
    for (settings, factor), batch in batches.items():
        grads = [_view(run.grad, run.numel) for run in batch]
        if factor != 1:
            grads = list(torch._foreach_mul(grads, factor))
        _fused(batch, grads, torch.full((), settings.step, dtype=torch.float32, device=grads[0].device), None, None)


def _fused(
    batch: Sequence[Run],
    grads: list[torch.Tensor],
    step: torch.Tensor,
    grad_scale: torch.Tensor | None,
    skip: torch.Tensor | None,
) -> None:
    settings = batch[0].settings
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
        maximize=settings.maximize,
        grad_scale=grad_scale,
        found_inf=skip,
    )


def rows_for(runs: Sequence[Run]) -> np.ndarray | None:
    """The runs' sizes and addresses, for `update_rows`. None if the kernel alone cannot do all that `update` does."""
    if not all(run.unsharded is None or _kernel_can_write(run.unsharded) for run in runs):
        return None
    return np.array([_row(run) for run in runs], np.int64)


def update_rows(table: np.ndarray, rest: Sequence[tuple[Settings, float]], kernels: Kernels, most_threads: int) -> None:
    """Update runs on the host. `rest` has the settings of each, and its gradient's factor."""
    settings = np.frombuffer(b"".join(itertools.starmap(kernel_settings, rest)), np.float32)
    threads = threads_for(int(table[:, 0].sum()), most_threads)
    tables = [table] if threads == 1 else [_share(table, thread, threads) for thread in range(threads)]
    in_parallel([functools.partial(kernels.adam, each, settings) for each in tables], most_threads)


def threads_for(numel: int, most: int) -> int:
    return max(1, min(most, numel // _PER_THREAD))


def in_parallel(jobs: Sequence[Callable[[], None]], most_threads: int) -> None:
    """The first runs on this thread."""
    others = [_executor(most_threads - 1).submit(job) for job in jobs[1:]]
    try:
        jobs[0]()
    finally:
        wait(others)  # they write to memory that the caller may free
    for other in others:
        other.result()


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
def kernel_settings(settings: Settings, grad_factor: float) -> bytes:
    return np.array(kernel_numbers(settings, grad_factor), np.float32).tobytes()


def kernel_numbers(settings: Settings, grad_factor: float) -> tuple[float, ...]:
    """The nine numbers that the kernel reads for a run."""
    l2 = 0.0 if settings.decoupled else settings.decay
    keep = 1 - settings.lr * settings.decay if settings.decoupled else 1.0
    step_size = settings.lr / (1 - settings.beta1**settings.step)
    inverse_root = 1 / math.sqrt(1 - settings.beta2**settings.step)
    moments = (1 - settings.beta1, settings.beta2, 1 - settings.beta2)
    factor = -grad_factor if settings.maximize else grad_factor
    return factor, l2, keep, *moments, step_size, inverse_root, settings.eps


@functools.lru_cache(maxsize=1)
def _executor(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="zeroshard-adam", initializer=hardware.follow_device)
