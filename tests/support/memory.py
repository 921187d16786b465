"""Measuring this process's resident memory."""

from pathlib import Path

from zeroshard.memory import raw


class PeakMemory:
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
