"""From the rounds to figures: medians, ratios to the best peer with their spread, and whether the losses agree."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from benchmarks.rounds import Rounds
from benchmarks.systems import FLOOR, OURS, SYSTEMS
from benchmarks.workloads import WORKLOADS

# The largest difference in any step's loss, as a share of the first loss. In bf16 each system rounds its own way.
LOSS_TOLERANCE = {"fp32": 2e-4, "bf16": 1e-2}


@dataclass(frozen=True)
class Spread:
    """One figure over the rounds."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        ordered = sorted(values)
        return cls(median(ordered), ordered[0], ordered[-1])


@dataclass(frozen=True)
class Figures:
    system: str
    stage: int | None
    seconds: Spread
    peak_bytes: Spread
    # The step's time as a multiple of the floor's.
    times_floor: Spread | None
    loss_difference: float | None


@dataclass(frozen=True)
class Comparison:
    """zeroshard against the best peers at its stage. The fastest need not be the leanest."""

    system: str
    fastest_peer: str
    speed: Spread
    leanest_peer: str
    memory: Spread
    # Its distance from the floor as a share of the fastest peer's, if that peer is slower than the floor at all.
    distance_from_floor: float | None


@dataclass(frozen=True)
class Summary:
    rounds: Rounds
    figures: list[Figures]
    comparisons: list[Comparison]
    loss_reference: str | None
    disagreeing: list[str]


def summarise(rounds: Rounds) -> Summary:
    trials = rounds.measurements
    seconds = {name: [median(trial.step_seconds) for trial in trials[name]] for name in trials}
    peaks = {name: [float(trial.peak_bytes) for trial in trials[name]] for name in trials}
    trained = sorted((name for name in trials if name != FLOOR), key=lambda name: SYSTEMS[name].library != "torch")
    reference = trained[0] if trained else None
    differences = {name: _loss_difference(rounds, name, trained[0]) for name in trained}
    figures = [
        Figures(
            system=name,
            stage=SYSTEMS[name].stage,
            seconds=Spread.of(seconds[name]),
            peak_bytes=Spread.of(peaks[name]),
            times_floor=_ratio(seconds[name], seconds[FLOOR]) if FLOOR in trials else None,
            loss_difference=differences.get(name),
        )
        for name in trials
    ]
    comparisons = [
        _compare(name, peers, seconds, peaks)
        for name in trials
        if SYSTEMS[name].library == OURS and (peers := _peers(name, trials))
    ]
    precisions = {name: "bf16" if SYSTEMS[name].rounds else WORKLOADS[rounds.workload].precision for name in trained}
    disagreeing = [name for name in trained if differences[name] > LOSS_TOLERANCE[precisions[name]]]
    return Summary(rounds, figures, comparisons, reference, disagreeing)


def _peers(name: str, systems: Iterable[str]) -> list[str]:
    """Those of its stage that use `no_sync` if it does."""
    ours = SYSTEMS[name]
    alike = [peer for peer in systems if (SYSTEMS[peer].stage, SYSTEMS[peer].no_sync) == (ours.stage, ours.no_sync)]
    return [peer for peer in alike if SYSTEMS[peer].library != OURS]


def _compare(name: str, peers: list[str], seconds: dict[str, list[float]], peaks: dict[str, list[float]]) -> Comparison:
    fastest = min(peers, key=lambda peer: median(seconds[peer]))
    leanest = min(peers, key=lambda peer: median(peaks[peer]))
    distance = None
    if FLOOR in seconds and (peer_distance := median(seconds[fastest]) - median(seconds[FLOOR])) > 0:
        distance = (median(seconds[name]) - median(seconds[FLOOR])) / peer_distance
    speed, memory = _ratio(seconds[fastest], seconds[name]), _ratio(peaks[name], peaks[leanest])
    return Comparison(name, fastest, speed, leanest, memory, distance)


def _ratio(numerators: list[float], denominators: list[float]) -> Spread:
    """Taken within each round, where both ran under the same conditions."""
    return Spread.of(above / below for above, below in zip(numerators, denominators, strict=True))


def _loss_difference(rounds: Rounds, name: str, reference: str) -> float:
    expected = rounds.measurements[reference][0].losses
    differences = [
        abs(loss - wanted) / expected[0]
        for trial in rounds.measurements[name]
        for loss, wanted in zip(trial.losses, expected, strict=True)
    ]
    return max(differences) if all(map(math.isfinite, differences)) else math.inf
