"""Measuring the memory where this process trains: resident memory on the CPU, and all tensors on a device."""

from pathlib import Path

import torch

from support.paths import ON_DEVICE
from zeroshard.memory import raw


class _ResidentPeak:
    def __init__(self):
        raw.trim()
        Path("/proc/self/clear_refs").write_text("5")
        self._start = self._read("VmRSS")

    def growth(self):
        """The peak since this was made, above the memory in use then."""
        return self._read("VmHWM") - self._start

    @staticmethod
    def _read(field):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


class _DevicePeak:
    def __init__(self):
        torch.accelerator.reset_peak_memory_stats()
        self._start = torch.accelerator.memory_allocated()

    def growth(self):
        return torch.accelerator.max_memory_allocated() - self._start


PeakMemory = _DevicePeak if ON_DEVICE else _ResidentPeak
