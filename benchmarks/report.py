"""Writes the results, with the hardware and the command that gave them."""

import dataclasses
import json
import platform
import re
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.summary import Summary
from benchmarks.table import markdown


def describe_run(device: str, threads: int, libraries: set[str]) -> dict[str, str]:
    return {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "hardware": _processor() if device == "cpu" else torch.get_device_module(device).get_device_name(),
        "threads a rank": str(threads),
        "versions": ", ".join(f"{library} {_version(library)}" for library in sorted(libraries)),
    }


def write(folder: Path, run: dict[str, str], notes: list[str], summaries: list[Summary]) -> None:
    workloads = {summary.rounds.workload: dataclasses.asdict(summary) for summary in summaries}
    (folder / "results.json").write_text(json.dumps({"run": run, "notes": notes, "workloads": workloads}, indent=1))
    facts = [f"- {name}: `{value}`" for name, value in run.items()] + [f"- {note}" for note in notes]
    legend = "Each figure is the median over the rounds, with the lowest and the highest in brackets."
    (folder / "results.md").write_text("\n".join(["# Results\n", *facts, f"\n{legend}\n", *map(markdown, summaries)]))
    measured = [summary for summary in summaries if summary.figures]
    if measured and find_spec("matplotlib"):
        from benchmarks.plot import save_plot

        save_plot(measured, folder / "results.png")


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "from its source"


def _processor() -> str:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return name[1] if name else platform.machine()
