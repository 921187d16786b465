"""`python -m benchmarks`. The status is 1 if a system fails, if losses disagree, or if nothing could be run."""

import signal
import sys

from benchmarks import launch, report
from benchmarks.options import missing_libraries, obstacle, parse, sizes_for, systems_for
from benchmarks.rounds import run_rounds
from benchmarks.summary import summarise
from benchmarks.systems import FLOOR, SYSTEMS
from benchmarks.table import markdown
from benchmarks.trial import Trial


def main() -> int:
    options = parse()
    obstacles = {name: reason for name in options.workloads if (reason := obstacle(name, options))}
    notes = [f"Skipped {name}: {reason}." for name, reason in obstacles.items()]
    notes += [f"Skipped {name}: it is not installed. Run `make {name}`." for name in missing_libraries(options.systems)]
    if options.tiny:
        notes.append("The models are far smaller than described, so the times and sizes mean nothing.")
    for note in notes:
        print(note, file=sys.stderr)

    plan = {name: systems_for(name, options.systems) for name in options.workloads if name not in obstacles}
    sizes = {name: sizes_for(name, options) for name in plan}
    libraries = {SYSTEMS[system].library for systems in plan.values() for system in systems}
    launch.configure(options.threads, options.device if "deepspeed" in libraries else None)
    run = report.describe_run(options.device, options.threads, libraries)
    summaries = []
    for workload, systems in plan.items():
        floor = Trial(workload, FLOOR, options.device, options.ranks, options.threads, options.steps, sizes[workload])
        summaries.append(summarise(run_rounds(floor, systems, options.rounds, options.link)))
        print(f"\n{markdown(summaries[-1])}", flush=True)
        # After each workload, so that a long run that is interrupted keeps what it has.
        report.write(options.out, run, notes, summaries)
    if summaries:
        print(f"The results are in {options.out}.")
    return int(not summaries or any(summary.disagreeing or summary.rounds.failures for summary in summaries))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
