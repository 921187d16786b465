"""Where the time of a prepared model's recent steps went, on this rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from torch import nn

from zeroshard.engine.engine import engine_of
from zeroshard.engine.timing import StepRecord
from zeroshard.layout.sizes import format_bytes

_SHOWN = 5  # steps
_TIMES = ("seconds", "forward", "backward", "update", "other", "waiting")
_HEADS = ("step", "total", *_TIMES[1:], "for", "sent", "copied", "ahead")


@dataclass(frozen=True)
class StepReport:
    """Up to twenty recent steps, oldest first. It prints as a table of the last five, and of the median of all."""

    rank: int
    steps: list[StepRecord]

    @property
    def slowest_rank(self) -> int | None:
        """The rank that was slowest in the steps that took the most time together. None before the first step."""
        seconds: dict[int, float] = {}
        for record in self.steps:
            seconds[record.slowest_rank] = seconds.get(record.slowest_rank, 0.0) + record.seconds
        return max(seconds, key=seconds.__getitem__, default=None)

    def as_dict(self) -> dict[str, float]:
        """Return flat numbers for a logger: each field's median over these steps. It is empty before the first."""
        if self.slowest_rank is None:
            return {}
        numbers: dict[str, float] = {"step": self.steps[-1].step, "slowest_rank": self.slowest_rank}
        for field in (*_TIMES, "bytes_sent", "bytes_copied", "ahead"):
            if values := [value for record in self.steps if (value := getattr(record, field)) is not None]:
                numbers[field] = median(values)
        return numbers

    def __str__(self) -> str:
        if not self.steps:
            return "The optimizer has not made a step yet."
        rows = [_HEADS, *(self._row(str(each.step), [each], each.slowest_rank) for each in self.steps[-_SHOWN:])]
        rows.append(self._row("median", self.steps, self.slowest_rank))
        table = [f"{first:<7}" + "".join(f"{cell:>10}" for cell in cells) for first, *cells in rows]
        return "\n".join([*table, f"Milliseconds on rank {self.rank}. The slowest was rank {self.slowest_rank}."])

    def _row(self, label: str, records: Sequence[StepRecord], slowest: int | None) -> tuple[str, ...]:
        def usual(field: str) -> float:
            return median(getattr(record, field) for record in records)

        times = [f"{1000 * usual(field):.1f}" for field in _TIMES]
        whom = "-" if slowest == self.rank else f"rank {slowest}"
        ahead = "-" if any(record.ahead is None for record in records) else f"{1000 * usual('ahead'):.1f}"
        return label, *times, whom, format_bytes(usual("bytes_sent")), format_bytes(usual("bytes_copied")), ahead


def step_report(model: nn.Module) -> StepReport:
    """Return this rank's time and traffic in a model's recent steps. It involves no other rank, and no device.

    Args:
        model: The prepared model, or a wrapper that holds no other.
    """
    engine = engine_of(model, "step_report()")
    session = engine.context.session
    return StepReport(session.world_ranks[session.rank], list(engine.timer.records))
