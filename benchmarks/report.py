"""Writes the results, with the hardware and the command that gave them."""

import dataclasses
import json
import platform
import re
import shlex
import sys
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.plot import save_plot
from benchmarks.summary import Summary
from benchmarks.table import markdown


def describe_run(device: str, threads: int, libraries: set[str]) -> dict[str, str]:
    return {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "hardware": torch.cuda.get_device_name() if device == "cuda" else _processor(),
        "threads a rank": str(threads),
        "versions": ", ".join(f"{library} {metadata.version(library)}" for library in sorted(libraries)),
    }


def write(folder: Path, run: dict[str, str], notes: list[str], summaries: list[Summary]) -> None:
    workloads = {summary.rounds.workload: dataclasses.asdict(summary) for summary in summaries}
    (folder / "results.json").write_text(json.dumps({"run": run, "notes": notes, "workloads": workloads}, indent=1))
    facts = [f"- {name}: `{value}`" for name, value in run.items()] + [f"- {note}" for note in notes]
    legend = "Each figure is the median over the rounds, with the lowest and the highest in brackets."
    (folder / "results.md").write_text("\n".join(["# Results\n", *facts, f"\n{legend}\n", *map(markdown, summaries)]))
    if measured := [summary for summary in summaries if summary.figures]:
        save_plot(measured, folder / "results.png")


def _processor() -> str:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return name[1] if name else platform.machine()
