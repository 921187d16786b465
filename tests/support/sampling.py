"""Picks a sample of the collected tests by a seed, so that runs stay short and still reach every test in time."""

import collections
import hashlib
import math
import os
import shlex
import subprocess

from support.paths import TESTS


def seed():
    """Return ZEROSHARD_TEST_SEED, or else the commit. Each commit then has a sample of its own."""
    if "ZEROSHARD_TEST_SEED" not in os.environ:
        commit = subprocess.getstatusoutput(f"git -C {shlex.quote(str(TESTS))} rev-parse --short HEAD")
        os.environ["ZEROSHARD_TEST_SEED"] = "0" if commit[0] else commit[1]
    return os.environ["ZEROSHARD_TEST_SEED"]


def some_cases(items, share):
    """Keep that share of the cases of each test function, and at least one."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    kept = {item for group in cases.values() for item in some_tests(group, share)}
    return [item for item in items if item in kept]


def some_tests(items, share):
    """Keep that share of the tests, rounded up, in their order."""
    drawn = sorted(items, key=lambda item: hashlib.sha256(f"{seed()} {item.nodeid}".encode()).digest())
    kept = set(drawn[: math.ceil(share * len(items))])
    return [item for item in items if item in kept]
