"""What the check's ranks write down as they go, and how the command reads it back.

Each rank has a file of its own, so what it has found outlasts a crash or a hang.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


class Outcome(enum.StrEnum):
    """In the order of what the page shows, if the ranks of a host disagree: the last wins."""

    NOT_RUN = "not run"
    SKIPPED = "skipped"
    PASSED = "passed"
    INTERRUPTED = "cut short"
    OUT_OF_TIME = "TIMED OUT"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    detail: str = ""
    seconds: float = 0.0


class Journal:
    """One rank's files: its results by the part's title, and its stack if it runs out of time."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.stack = folder / f"{rank}.stack"
        self._rank = rank
        self._results = folder / f"{rank}.results"

    def write(self, title: str, result: Result) -> None:
        with self._results.open("a") as file:
            print(json.dumps([title, time.time(), *dataclasses.astuple(result)]), file=file)

    def read(self) -> dict[str, tuple[float, Result]]:
        """Return the last result of each part, with its time of day."""
        found = {}
        for title, when, outcome, detail, seconds in map(json.loads, self._results.read_text().splitlines()):
            result = Result(Outcome(outcome), detail, seconds)
            if result.outcome is Outcome.INTERRUPTED and self.stack.read_text():
                result = Result(Outcome.OUT_OF_TIME, f"rank {self._rank} had not ended it", seconds)
            found[title] = when, result
        return found


def journals_in(folder: Path) -> list[Journal]:
    return [Journal(folder, rank) for rank in sorted(int(path.stem) for path in folder.glob("*.results"))]


def merged(journals: Sequence[Journal], titles: Sequence[str]) -> dict[str, Result]:
    """Return each part's worst result on any of these ranks. Of several errors the first is the others' cause."""
    read = [journal.read() for journal in journals]
    worst = {}
    for title in titles:
        in_time = sorted((found[title] for found in read if title in found), key=operator.itemgetter(0))
        results = [result for _, result in in_time] or [Result(Outcome.NOT_RUN)]
        worst[title] = max(results, key=lambda result: list(Outcome).index(result.outcome))
    return worst
