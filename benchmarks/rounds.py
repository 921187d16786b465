"""Interleaves the systems on one workload, so that a machine whose speed drifts favours none of them."""

import sys
from dataclasses import dataclass, field, replace
from statistics import median

from benchmarks import launch
from benchmarks.systems import FLOOR
from benchmarks.trial import Measurement, Trial
from benchmarks.workloads import WORKLOADS
from zeroshard.layout.sizes import format_bytes


@dataclass
class Rounds:
    workload: str
    parameters: int
    ranks: int
    link_bits_per_second: float | None
    # One measurement a round, for each system that never failed.
    measurements: dict[str, list[Measurement]]
    failures: dict[str, str] = field(default_factory=dict)


def run_rounds(floor: Trial, systems: list[str], count: int, link_megabits: int | None = None) -> Rounds:
    """Run `count` rounds of the systems, each under the conditions of the floor's trial."""
    workload = WORKLOADS[floor.workload]
    parameters = workload.parameters(floor.sizes)
    if workload.slow_link:
        floor = replace(floor, ranks=2)
        rate = 1e6 * link_megabits if link_megabits else _rate_that_matches_compute(floor, parameters)
        floor = replace(floor, link_bits_per_second=rate)
    rounds = Rounds(floor.workload, parameters, floor.ranks, floor.link_bits_per_second, {name: [] for name in systems})
    for number in range(count):
        first = number * len(systems) // count
        for system in systems[first:] + systems[:first]:
            if system not in rounds.failures:
                outcome = _add_trial(rounds, replace(floor, system=system))
                print(f"{floor.workload}, round {number + 1} of {count}, {system}: {outcome}", file=sys.stderr)
    return rounds


def _add_trial(rounds: Rounds, trial: Trial) -> str:
    try:
        measurement = launch.run(trial)
    except launch.TrialFailed as failure:
        rounds.failures[trial.system] = str(failure)
        del rounds.measurements[trial.system]
        return f"failed on {failure}"
    rounds.measurements[trial.system].append(measurement)
    return f"{median(measurement.step_seconds):.3f} s, {format_bytes(measurement.peak_bytes)}"


def _rate_that_matches_compute(trial: Trial, parameters: int) -> float:
    """In an all-reduce between two ranks, each sends as many bytes as the fp32 gradients take."""
    return 32 * parameters / median(launch.run(replace(trial, system=FLOOR)).step_seconds)
