"""A workload's results as Markdown."""

from collections.abc import Iterable

from benchmarks.summary import Comparison, Figures, Spread, Summary
from benchmarks.workloads import WORKLOADS

_FIGURES = ("system", "stage", "seconds a step", "times the floor", "peak MB", "bytes a parameter", "loss difference")
_COMPARISONS = ("system", "speed", "fastest peer", "memory", "leanest peer", "distance from the floor, of the peer's")


def markdown(summary: Summary) -> str:
    rounds = summary.rounds
    workload = WORKLOADS[rounds.workload]
    conditions = f"{rounds.parameters:,} parameters in {workload.precision}, {rounds.ranks} ranks"
    if rounds.link_bits_per_second is not None:
        conditions += f", a link of {rounds.link_bits_per_second / 1e6:,.0f} Mbit/s"
    parts = [
        f"## {rounds.workload}",
        f"{workload.description[0].upper()}{workload.description[1:]}; {conditions}.",
        _table(_FIGURES, (_figures_row(figures, rounds.parameters) for figures in summary.figures)),
    ]
    if summary.comparisons:
        parts.append(_table(_COMPARISONS, map(_comparison_row, summary.comparisons)))
    if summary.disagreeing:
        parts.append(
            f"**The losses of {', '.join(summary.disagreeing)} differ from those of {summary.loss_reference}.**"
        )
    elif summary.loss_reference is not None:
        parts.append(f"All losses agree with those of {summary.loss_reference}.")
    parts += [f"**{name} failed:** {reason.splitlines()[-1]}" for name, reason in rounds.failures.items()]
    return "\n\n".join(parts) + "\n"


def _figures_row(figures: Figures, parameters: int) -> tuple[str, ...]:
    return (
        figures.system,
        "" if figures.stage is None else str(figures.stage),
        _spread(figures.seconds, ".3f"),
        "" if figures.times_floor is None else _spread(figures.times_floor, ".2f"),
        _spread(figures.peak_bytes, ",.0f", unit=1e6),
        f"{figures.peak_bytes.median / parameters:.1f}",
        "" if figures.loss_difference is None else f"{figures.loss_difference:.1g}",
    )


def _comparison_row(comparison: Comparison) -> tuple[str, ...]:
    return (
        comparison.system,
        _spread(comparison.speed, ".2f", suffix="x"),
        comparison.fastest_peer,
        _spread(comparison.memory, ".2f", suffix="x"),
        comparison.leanest_peer,
        "" if comparison.distance_from_floor is None else f"{comparison.distance_from_floor:.0%}",
    )


def _spread(spread: Spread, style: str, *, unit: float = 1, suffix: str = "") -> str:
    middle, low, high = (format(value / unit, style) for value in (spread.median, spread.low, spread.high))
    return f"{middle}{suffix}" if low == high else f"{middle}{suffix} ({low} to {high})"


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    """Padded, so that it reads in a terminal too."""
    lines = [header, ("---",) * len(header), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
