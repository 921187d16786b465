"""Which rank failed first, and how to say so."""

from __future__ import annotations

import json
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from zeroshard.cli import launch_rank

POLL_SECONDS = 0.1
# What a rank sees when another has gone. It can come first by the clock, if that other closed its group in a `finally`.
_ECHO = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe.*peer|remote process exited|rank \d+ has (died|exited)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Failure:
    rank: int
    status: int
    time: float
    ending: str
    text: str = ""
    summary: str = ""
    stopped: bool = False  # by torchrun, because another rank failed

    def is_due_to(self, number: int) -> bool:
        """Whether this is only how a rank ends when all are sent that signal."""
        is_ctrl_c = number == signal.SIGINT and "KeyboardInterrupt" in self.summary
        return self.stopped or self.status == 128 + number or is_ctrl_c or bool(_ECHO.search(self.summary))


def collect(ended: Mapping[int, ProcessFailure], folder: Path) -> list[Failure]:
    """This host's failures, the cause first."""
    failures = [_failure(rank, process, folder) for rank, process in ended.items()]
    return sorted(failures, key=lambda f: (f.stopped, bool(_ECHO.search(f.summary)), f.time, f.rank))


def _failure(rank: int, process: ProcessFailure, folder: Path) -> Failure:
    try:
        record = json.loads((folder / f"{process.pid}{launch_rank.FAILED}").read_text())
    except (OSError, ValueError):
        pass
    else:
        return Failure(rank=rank, ending=f"exited with status {record['status']}", **record)
    # It died without a word. torchrun noted the whole second in which it saw that, so take the earliest time that fits.
    time = process.timestamp - 2 * POLL_SECONDS
    if process.exitcode > 0:
        return Failure(rank, process.exitcode, time, f"exited with status {process.exitcode}")
    number = -process.exitcode
    if number == signal.SIGABRT:  # gloo and NCCL abort on another rank's failure, so here take the latest.
        time = process.timestamp + 1
    hint = ", which the system sends when memory runs out" if process.signal_name() == "SIGKILL" else ""
    ending = f"was killed by {process.signal_name()}{hint}"
    return Failure(rank, 128 + number, time, ending, stopped=number == signal.SIGTERM)


def describe(failures: Sequence[Failure]) -> str:
    """One line for each other kind of error, and then the first in full, where the eye lands."""
    first = failures[0]
    later: dict[str, list[int]] = {}
    for failure in failures[1:]:
        if not failure.stopped and not _ECHO.search(failure.summary):
            later.setdefault(_headline(failure), []).append(failure.rank)
    alike = later.pop(_headline(first), [])
    lines = [f"zeroshard: later, on {_ranks(ranks)}: {headline[:300]}" for headline, ranks in later.items()]
    also = f" (so did {_ranks(alike)})" if alike else ""
    lines.append(f"zeroshard: rank {first.rank} failed first: it {first.ending}{also}{':' if first.text else '.'}")
    return "\n".join([*lines, first.text]).rstrip()


def _headline(failure: Failure) -> str:
    return failure.summary.strip().partition("\n")[0] or f"it {failure.ending}"


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"
