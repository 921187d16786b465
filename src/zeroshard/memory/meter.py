"""How much memory this rank uses, and how much it could."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import os
from pathlib import Path

import torch

from zeroshard.errors import ZeroshardError


def in_use(device: torch.device) -> int:
    """On an accelerator, the bytes of all tensors; on the CPU, the process's resident memory. 0 where unknown."""
    if device.type != "cpu":
        return torch.accelerator.memory_allocated(device)
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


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
        free, _ = torch.accelerator.get_memory_info(device)
        return int(0.9 * (free + torch.accelerator.memory_reserved(device)))
    return int(0.8 * min(_host_memory())) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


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
