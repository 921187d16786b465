"""Run tests/gpu on the simulated device. Further arguments go to pytest."""

import argparse
import os
import sys
from pathlib import Path

import pytest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=Path, default=Path(__file__).parents[1], help="the folder with gpu/")
    parser.add_argument("--ranks", type=int, default=2)
    args, rest = parser.parse_known_args()
    os.environ.update(ZEROSHARD_TEST_PATH="sim", ZEROSHARD_TEST_GPUS=str(args.ranks))
    return pytest.main([str(args.tests / "gpu"), *rest])


if __name__ == "__main__":
    sys.exit(main())
