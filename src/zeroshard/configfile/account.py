"""What becomes of each key of a file."""

from __future__ import annotations

import dataclasses
import enum
from collections import Counter
from dataclasses import dataclass
from typing import Any

from zeroshard.errors import ZeroshardError


class Verdict(enum.StrEnum):
    APPLIED = "applied"
    NOT_NEEDED = "not needed"
    REFUSED = "refused"


@dataclass(frozen=True)
class Entry:
    """One key. `line` is None for a key whose absence means something."""

    key: str
    value: str
    verdict: Verdict
    reason: str
    file: str
    line: int | None

    @property
    def where(self) -> str:
        return self.file if self.line is None else f"{self.file}, line {self.line}"


@dataclass(frozen=True)
class Account:
    """Prints as a table."""

    entries: tuple[Entry, ...]

    @property
    def refused(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries if entry.verdict is Verdict.REFUSED)

    def check(self) -> None:
        """Raise if any key is refused, naming them all: one round of edits should be enough."""
        if self.refused:
            lines = (f"{e.where}: `{e.key}` = {e.value} is refused: {sentence(e.reason)}" for e in self.refused)
            raise ZeroshardError("\n".join(lines))

    def as_data(self) -> list[dict[str, Any]]:
        """The entries, ready for `json.dumps`."""
        return [dataclasses.asdict(entry) | {"verdict": entry.verdict.value} for entry in self.entries]

    def __str__(self) -> str:
        lines = []
        for file in dict.fromkeys(entry.file for entry in self.entries):
            entries = [entry for entry in self.entries if entry.file == file]
            width = min(max(len(f"{entry.key} = {entry.value}") for entry in entries), 56)
            lines.append(file)
            for entry in entries:
                setting = f"{entry.key} = {entry.value}"
                lines.append(f"{entry.line or '':>5}  {entry.verdict:<10}  {setting:<{width}}  {entry.reason}")
        counts = Counter(entry.verdict for entry in self.entries)
        return "\n".join([*lines, ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict)])


def sentence(reason: str) -> str:
    return reason if reason.endswith((".", "?")) else f"{reason}."
