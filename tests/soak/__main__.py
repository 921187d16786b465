"""python -m soak [--healthy N] [--faulty N] [--seed S] [--paths ...]. The status is 1 if any job fails."""

import argparse
import collections
import gc
import json
import os
import subprocess
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

from support import paths


def parse():
    parser = argparse.ArgumentParser(prog="soak")
    parser.add_argument("--healthy", type=int, default=500, help="jobs, over all the paths")
    parser.add_argument("--faulty", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first job; each further one takes the next")
    parser.add_argument("--paths", nargs="+", choices=paths.PATHS, default=["cpu", "cpu-hosts", "sim"])
    parser.add_argument("--at-once", type=int, default=os.cpu_count() + 1, help="jobs on each path, which load the CPU")
    parser.add_argument("--out", type=Path, default=Path("build/soak"), help="for the logs of jobs that fail")
    parser.add_argument("--only", choices=paths.PATHS, help=argparse.SUPPRESS)
    return parser.parse_args()


def on_one_path(options):
    """Each job gets a forked process, which forks its ranks. It prints a line for each."""
    paths.enter()
    import torch
    import torch._dynamo

    from soak import job, plans
    from zeroshard import kernels

    torch.set_num_threads(1)
    # Each rank would otherwise spend longer on these than on its steps.
    kernels.load()
    gc.freeze()

    def run(seed, faulty):
        plan = plans.draw(seed, faulty)
        try:
            result, ok = job.run(plan), True
        except job.Verdict as verdict:
            result, ok = verdict.args[0], False
            (options.out / f"{options.only}-{plan.fault or 'healthy'}-{seed}.log").write_text(verdict.args[1])
        os.write(1, json.dumps([options.only, seed, plan.fault or "healthy", result, ok]).encode() + b"\n")

    running = []
    for number in range(options.paths.index(options.only), max(options.healthy, options.faulty), len(options.paths)):
        for faulty, count in enumerate((options.healthy, options.faulty)):
            if number < count:
                while len(running := [process for process in running if process.is_alive()]) >= options.at_once:
                    wait([process.sentinel for process in running], 0.2)
                running.append(job.FORK.Process(target=run, args=(options.seed + number, bool(faulty))))
                running[-1].start()
    for process in running:
        process.join()


def main(options):
    options.out.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    reading, writing = os.pipe()
    command = [sys.executable, "-m", "soak", *sys.argv[1:], "--only"]
    runners = [
        subprocess.Popen([*command, path], stdout=writing, env=os.environ | {"ZEROSHARD_TEST_PATH": path})
        for path in options.paths
    ]
    os.close(writing)
    tally, passed = collections.Counter(), 0
    for line in os.fdopen(reading):
        path, seed, kind, result, ok = json.loads(line)
        tally[kind, result] += 1
        passed += ok
        if not ok:
            print(f"FAIL {path}, {kind}, seed {seed}: {result}. See {options.out}.", flush=True)
        if tally.total() % 50 == 0:
            print(f"{tally.total()} jobs in {time.monotonic() - start:.0f} seconds", flush=True)
    for runner in runners:
        runner.wait()
    print("\n| struck by | ended | jobs |\n| --- | --- | --- |")
    for (kind, result), count in sorted(tally.items()):
        print(f"| {'nothing' if kind == 'healthy' else kind} | {result} | {count} |")
    total = options.healthy + options.faulty
    print(f"\n{passed} of {total} jobs passed, in {time.monotonic() - start:.0f} seconds.")
    return passed != total


if __name__ == "__main__":
    arguments = parse()
    sys.exit(on_one_path(arguments) if arguments.only else main(arguments))
