"""What this machine computes on, and in which dtypes."""

import functools
import os
import threading

import torch

from zeroshard import _compat
from zeroshard.errors import ZeroshardError
from zeroshard.process import slurm

_chosen: dict[int, torch.device] = {}  # by process id, since a forked child must not touch its parent's device
_thread = threading.local()


def accelerator_type() -> str | None:
    """The kind of accelerator that ranks can train on here, such as "cuda"."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # torch.distributed cannot move MPS tensors
        return None
    return accelerator.type


def local_device() -> torch.device:
    """This rank's accelerator, or the CPU where there is none."""
    return find_device(accelerator_type() or "cpu")


def find_device(wanted: torch.device | str | int) -> torch.device:
    """The device that the `device` option names. Without an index, it is this rank's."""
    if not isinstance(wanted, int) and torch.device(wanted).type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        raise ZeroshardError(f"device={wanted!r}, but torch finds no accelerator on this machine. Drop the option.")
    device = torch.device(wanted)
    count = torch.accelerator.device_count()
    if device.type != accelerator.type or (device.index or 0) >= count:
        raise ZeroshardError(
            f"device={wanted!r}, but this machine has {count} of type {accelerator.type!r}. "
            f"Pass device={accelerator.type!r}, which gives each rank its own."
        )
    return torch.device(device.type, _local_index()) if device.index is None else device


def _local_index() -> int:
    """The current device. That is 0 until the user sets another, so then the launcher's LOCAL_RANK decides."""
    slurm.set_torchruns_variables()
    current = torch.accelerator.current_device_index()
    return current or int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()


def choose_device(device: torch.device) -> None:
    """Make an accelerator current on this thread, and on each thread of ours from its next `follow_device`."""
    if is_accelerator(device):
        torch.accelerator.set_device_index(device)
        _chosen[os.getpid()] = device


def follow_device() -> None:
    """Make this rank's accelerator current on a thread of ours. Each calls this whenever it wakes to do work.

    A new thread starts on device 0, and merely freeing an event there opens a CUDA context on that GPU. Any thread may
    free one, since any may run the garbage collector.
    """
    device = _chosen.get(os.getpid()) if _chosen else None
    if device is not None and device is not getattr(_thread, "device", None):
        _thread.device = device
        torch.accelerator.set_device_index(device)


def share_of_cores() -> int:
    """The threads for an update on the host, beside an accelerator. torchrun's OMP_NUM_THREADS=1 does not count."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or max(1, torch.accelerator.device_count())
    return max(1, min(allowed, cores // local_ranks), torch.get_num_threads())


@functools.cache
def is_accelerator(device: torch.device) -> bool:
    """Say whether the device has streams, and must be made the current one."""
    return device.type not in ("cpu", "meta", "mps")


@functools.cache
def computes_natively(device: torch.device | str, dtype: torch.dtype) -> bool:
    """Whether matrix products in `dtype` run about as fast as in fp32, or faster."""
    device = torch.device(device)
    if dtype.itemsize >= 4:
        return True
    if device.type == "cuda":
        return dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return True
    return _compat.cpu_computes_in(dtype)
