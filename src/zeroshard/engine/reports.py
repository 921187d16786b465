"""What ranks tell each other at the end of backward. See Note [Order of reductions]."""

from __future__ import annotations

from typing import NamedTuple

from zeroshard.comm.control.votes import if_alike
from zeroshard.tensor.digest import DigestVote

_BINARY_DIGITS = bytes.maketrans(b"\0\1", b"01")
_FLAGS = bytes.maketrans(b"01", b"\0\1")


class BucketReport(NamedTuple):
    finished_at: float  # when its last gradient came, as a share of the pass
    needs_fp32: bool  # whether a gradient came in the master's dtype, as one summed under no_sync() does
    has_unsent: bool  # whether some of its gradients have not been sent


class Report(NamedTuple):
    """What a rank says of one model at the end of backward. A mask has a bit for each parameter, in hexadecimal."""

    used: str  # the mask of those that got a gradient
    had_grad: str | None  # the mask of those that had one before; None once two ranks differ
    buckets: dict[str, BucketReport]  # for those that were used, by index
    used_at: dict[str, str]  # only with experts in lists: `used` of the ranks that hold the same, by the first of them

    def merge(self, other: Report) -> Report:
        buckets = dict(self.buckets)
        for index, theirs in other.buckets.items():
            ours = buckets.get(index, theirs)
            buckets[index] = BucketReport(
                max(ours.finished_at, theirs.finished_at),
                ours.needs_fp32 or theirs.needs_fp32,
                ours.has_unsent or theirs.has_unsent,
            )
        used_at = self.used_at | {key: _either(mask, self.used_at.get(key, "0")) for key, mask in other.used_at.items()}
        return Report(_either(self.used, other.used), if_alike(self.had_grad, other.had_grad), buckets, used_at)


class Reports(NamedTuple):
    """The vote at the end of backward: a report for each model that the pass reached, by the model's serial."""

    by_model: dict[str, Report]
    numbers: list[float] | None  # a digest of those that edits have used on the device; None once two ranks differ

    def merge(self, other: Reports) -> Reports:
        merged = self.parsed()
        for serial, report in other.parsed().items():
            merged[serial] = merged[serial].merge(report) if serial in merged else report
        return Reports(merged, DigestVote(self.numbers).merge(DigestVote(other.numbers)).numbers)

    def parsed(self) -> dict[str, Report]:
        """Rebuild the reports, which have travelled as JSON."""
        return {
            serial: Report(used, had_grad, {index: BucketReport(*each) for index, each in buckets.items()}, used_at)
            for serial, (used, had_grad, buckets, used_at) in self.by_model.items()
        }


def _either(ours: str, theirs: str) -> str:
    return f"{int(ours, 16) | int(theirs, 16):x}"


def as_mask(flags: bytes | bytearray) -> str:
    """Write flags in hexadecimal, with the first flag as the lowest bit."""
    highest_first = flags.translate(_BINARY_DIGITS)[::-1]
    return f"{int(highest_first or b'0', 2):x}"


def as_flags(mask: str) -> bytes:
    """Read the flags of a mask, less any zeros at the end."""
    return f"{int(mask, 16):b}".encode().translate(_FLAGS)[::-1]
