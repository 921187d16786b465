"""How much memory this rank uses, and how much it could."""

from __future__ import annotations

import contextlib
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
    free, total = torch.accelerator.get_memory_info(device)
    usable = free + torch.accelerator.memory_reserved(device)
    if device.type == "cuda":
        usable = min(usable, int(total * torch.cuda.get_per_process_memory_fraction(device)))
    return usable - torch.accelerator.max_memory_allocated(device)


def capacity(device: torch.device) -> int:
    """What this rank may use: most of its accelerator, or its share of the host's free memory."""
    if device.type != "cpu":
        free, _ = torch.accelerator.get_memory_info(device)
        return int(0.9 * (free + torch.accelerator.memory_reserved(device)))
    try:
        fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    except OSError as error:
        raise ZeroshardError("This system does not say how much memory is free. Give memory_budget a size.") from error
    free = int(fields["MemAvailable"].split()[0]) * 1024
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()))
    return int(0.8 * free) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
