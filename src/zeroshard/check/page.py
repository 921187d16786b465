"""The check's verdict, as one page of text or as data."""

from __future__ import annotations

import dataclasses
import textwrap
from dataclasses import dataclass
from typing import Any

from zeroshard.check.parts import PARTS
from zeroshard.check.results import Outcome, Result

_WIDTH = 120
_HELD = (Outcome.PASSED, Outcome.SKIPPED)


@dataclass(frozen=True)
class Page:
    ranks: int
    hosts: int
    machines: dict[str, int]  # how many ranks have each device and set of versions
    variables: dict[str, str]
    results: dict[str, Result]
    status: int  # the job's

    @property
    def passed(self) -> bool:
        return self.status == 0 and all(result.outcome in _HELD for result in self.results.values())

    def as_data(self) -> dict[str, Any]:
        return {"passed": self.passed} | dataclasses.asdict(self)

    def __str__(self) -> str:
        lines = [f"zeroshard check, on {self.ranks} rank(s) and {self.hosts} host(s)"]
        lines += [f"{count} x {machine}" for machine, count in self.machines.items()]
        lines += [f"{name}={value}" for name, value in self.variables.items()]
        lines.append("")
        for title, result in self.results.items():
            detail = textwrap.shorten(result.detail, 600)
            lines.append(f"{title:<27}{result.outcome:<10}{result.seconds:>4.0f} s  {detail}".rstrip())
        lines.append("")
        for advice, titles in self._failures().items():
            lines += textwrap.wrap(f"{'; '.join(titles)}: {advice}", _WIDTH)
        lines.append(self._verdict())
        return "\n".join(lines)

    def _failures(self) -> dict[str, list[str]]:
        failures: dict[str, list[str]] = {}
        for part in PARTS:
            if self.results[part.title].outcome not in (*_HELD, Outcome.NOT_RUN):
                failures.setdefault(part.advice, []).append(part.title)
        return failures

    def _verdict(self) -> str:
        if not self.passed:
            return "The check has FAILED." + " The error that ended it is above this page." * bool(self.status)
        if self.ranks == 1:
            return "The check has passed, on one rank. Run it on several to check sharding and the network."
        return "The check has passed."
