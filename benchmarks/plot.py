"""The results as a picture: for each workload, step time beside peak memory."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.summary import Spread, Summary
from benchmarks.systems import FLOOR, OURS, SYSTEMS

_OUR_COLOUR, _PEER_COLOUR, _FLOOR_COLOUR = "#1f6feb", "#aab2bd", "#444444"


def save_plot(summaries: list[Summary], path: Path) -> None:
    heights = [1.0 + 0.26 * len(summary.figures) for summary in summaries]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    grid = figure.subplots(len(summaries), 2, squeeze=False, sharey="row", height_ratios=heights)
    for summary, (time_axes, memory_axes) in zip(summaries, grid, strict=True):
        _bars(time_axes, {row.system: row.seconds for row in summary.figures}, unit=1e-3)
        _bars(memory_axes, {row.system: row.peak_bytes for row in summary.figures}, unit=1e6)
        time_axes.set_title(f"{summary.rounds.workload}: milliseconds a step", loc="left")
        memory_axes.set_title("peak MB a rank", loc="left")
        time_axes.invert_yaxis()
    figure.savefig(path, dpi=120)


def _bars(axes: Axes, spreads: dict[str, Spread], unit: float) -> None:
    position, previous_stage, positions = 0.0, None, []
    for name, spread in spreads.items():
        system = SYSTEMS[name]
        position += 1 if system.stage == previous_stage else 1.5
        previous_stage = system.stage
        positions.append(position)
        middle, low, high = spread.median / unit, spread.low / unit, spread.high / unit
        colour = _FLOOR_COLOUR if name == FLOOR else _OUR_COLOUR if system.library == OURS else _PEER_COLOUR
        axes.barh(position, middle, color=colour, xerr=[[middle - low], [high - middle]], error_kw={"linewidth": 1})
        axes.annotate(f"{middle:,.0f}", (high, position), xytext=(4, 0), textcoords="offset points", va="center")
        if name == FLOOR:
            axes.axvline(middle, color=_FLOOR_COLOUR, linestyle=":", linewidth=1)
    axes.set_yticks(positions, list(spreads))
    axes.tick_params(left=False)
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
