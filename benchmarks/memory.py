"""A rank's peak memory while it trains: resident memory on the CPU (Linux only), allocated memory on a GPU."""

import ctypes
import gc
import re
from pathlib import Path

import torch

_MAPPING = re.compile(
    r"^[0-9a-f]+-[0-9a-f]+ (.*)\n(?:.*\n)*?Rss: +(\d+) kB\n(?:.*\n)*?Anonymous: +(\d+) kB", re.MULTILINE
)
_LIBRARY = re.compile(r"\.so(\.\d+)*$")


class PeakMemory:
    """Create it after the imports, call `reset` after set-up, and `read` after training.

    Memory that ranks share counts in full for each of them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        _trim()
        self._imports = _status("VmRSS") - _library_code()

    def reset(self) -> None:
        _trim()
        if self._device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats(self._device)
        else:
            Path("/proc/self/clear_refs").write_text("5")

    def read(self) -> int:
        if self._device.type != "cpu":
            return torch.accelerator.max_memory_allocated(self._device)
        return _status("VmHWM") - _library_code() - self._imports


def _trim() -> None:
    """Hand freed memory back to the kernel, so that no system pays for what its set-up left in the heap."""
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _status(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def _library_code() -> int:
    """The resident pages of shared libraries. They belong to the imports, but become resident only when first run."""
    mappings = _MAPPING.findall(Path("/proc/self/smaps").read_text())
    return 1024 * sum(int(resident) - int(copied) for name, resident, copied in mappings if _LIBRARY.search(name))
