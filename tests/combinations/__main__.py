"""python -m combinations FIRST STOP, on the path that ZEROSHARD_TEST_PATH names. The status is 1 if any seed fails."""

import argparse
import math
import sys
import time

import torch
from support import paths
from support.ranks import end_kept_jobs

from combinations import runner


def parse():
    parser = argparse.ArgumentParser(prog="combinations", description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("stop", type=int, nargs="?", help="one past the last seed; by default only the first runs")
    parser.add_argument("--seconds", type=float, default=math.inf, help="begin no seed after so long")
    return parser.parse_args()


def report(seed, failure):
    """Print one line that a search for FAIL finds, then any traceback of a rank, and the plan."""
    lines = str(failure).strip().splitlines()
    is_traceback = "Traceback" in lines[0]
    print(f"FAIL {seed}: {lines[-1 if is_traceback else 0][:240]}")
    if is_traceback:
        print(*lines, sep="\n")
    print(*failure.__notes__, "", sep="\n", flush=True)


def main(options):
    paths.enter()
    torch.set_num_threads(1)
    stop = options.first + 1 if options.stop is None else options.stop
    start, passed, failed = time.monotonic(), 0, []
    try:
        for seed in range(options.first, stop):
            if time.monotonic() - start > options.seconds:
                break
            try:
                runner.check(seed)
                passed += 1
            except AssertionError as failure:
                failed.append(seed)
                report(seed, failure)
    finally:
        end_kept_jobs()
    print(f"{passed} passed and {len(failed)} failed, in {time.monotonic() - start:.0f} seconds.", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(parse()))
