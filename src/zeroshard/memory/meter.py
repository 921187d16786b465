"""How much memory this rank uses, and how much it could."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import os
import resource
from pathlib import Path

import torch

from zeroshard.errors import ZeroshardError
from zeroshard.process.hardware import is_accelerator

_highest_at_restart = 0


def in_use(device: torch.device) -> int:
    """On an accelerator, the bytes of all tensors; on the CPU, the process's resident memory. 0 where unknown."""
    if device.type != "cpu":
        return torch.accelerator.memory_allocated(device)
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def highest_resident() -> int:
    """The most resident memory that this process has had. 0 where unknown."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if in_use(torch.device("cpu")) else 0


def restart_peak(device: torch.device) -> None:
    """Have `peak` count from now. On an accelerator this resets torch's own count."""
    global _highest_at_restart
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
    else:
        _highest_at_restart = highest_resident()


def peak(device: torch.device) -> int:
    """The most that has been `in_use` since `restart_peak`. On the CPU only a new record is seen."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    highest = highest_resident()
    return highest if highest > _highest_at_restart else in_use(device)


def within_reach(device: torch.device, limit: int) -> int:
    """The bytes of a budget that a choice may take. The rest is for gaps between tensors, and for errors."""
    if device.type == "cpu":
        return int(0.9 * limit)
    return int(min(0.98 * limit, 0.95 * _usable(device)))


def gaps_beyond(device: torch.device, limit: int) -> int:
    """How far below `limit` to stay, so that the device also has room for what CUDA's allocator may waste.

    A few lasting tensors can cut up a cached block, such as that of the logits, which then serves no large tensor.
    """
    if device.type != "cuda":
        return 0
    segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == device.index]
    cached = [each["total_size"] for each in segments if each["allocated_size"] < each["total_size"] / 2]
    if any(each["is_expandable"] for each in segments):
        return 0
    return max(0, int(limit + 1.5 * max(cached, default=0) - 0.97 * _usable(device)))


def is_roomy(device: torch.device) -> bool:
    """Whether this is an accelerator of which tensors leave a good part free."""
    return is_accelerator(device) and in_use(device) < 0.7 * torch.accelerator.get_memory_info(device)[1]


def host_room() -> float:
    """This rank's share of the host's memory that is still free. It is infinite where unknown."""
    try:
        available, limit = _host_memory()
    except ZeroshardError:
        return math.inf
    return min(available / local_ranks(), limit / local_ranks() - in_use(torch.device("cpu")))


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def headroom(device: torch.device) -> int:
    """The bytes of an accelerator that have stayed free even at this process's peak."""
    return _usable(device) - torch.accelerator.max_memory_allocated(device)


def free(device: torch.device, ranks: int) -> int:
    """The bytes that this rank could take now, if so many ranks share the host. 0 where unknown."""
    if device.type != "cpu":
        return _usable(device) - in_use(device)
    try:
        available, limit = _host_memory()
    except ZeroshardError:
        return 0
    return int(min(available / ranks, limit / ranks - in_use(device)))


def _usable(device: torch.device) -> int:
    free, total = torch.accelerator.get_memory_info(device)
    usable = free + torch.accelerator.memory_reserved(device)
    if device.type == "cuda":
        usable = min(usable, int(total * torch.cuda.get_per_process_memory_fraction(device)))
    return usable


def capacity(device: torch.device) -> int:
    """What this rank may use: most of its accelerator, or its share of the host's free memory."""
    if device.type != "cpu":
        return int(0.9 * _usable(device))
    return int(0.8 * min(_host_memory())) // local_ranks()


def _host_memory() -> tuple[float, float]:
    """The bytes that are available, and the container's limit."""
    try:
        available = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split(maxsplit=1)[0]
    except OSError as error:
        raise ZeroshardError("This system does not say how much memory is free. Give memory_budget a size.") from error
    return int(available) * 1024, _containers_limit()


@functools.cache
def _containers_limit() -> float:
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            return int(Path(limit).read_text())
    return math.inf
