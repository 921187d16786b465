"""The command line, and which of the chosen workloads and systems this machine can run."""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import card, network
from benchmarks.systems import FLOOR, NO_SYNC_VARIANTS, SYSTEMS
from benchmarks.trial import WARMUP_STEPS
from benchmarks.workloads import WORKLOADS
from zeroshard.process.hardware import accelerator_type, computes_natively


def parse() -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the benchmark measures memory through /proc, so it runs on Linux only")
    if unknown := [name for name in options.workloads if name not in (*WORKLOADS, "all")]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)} or all")
    options.workloads = list(WORKLOADS if "all" in options.workloads else dict.fromkeys(options.workloads))
    options.device = options.device or accelerator_type() or "cpu"
    gpus = torch.accelerator.device_count() if options.device == accelerator_type() else 0
    options.ranks = options.ranks or (2 if options.device == "cpu" else max(gpus, 1))
    if options.device != "cpu" and options.ranks > gpus:
        parser.error(f"each rank needs a GPU, and this machine has {gpus}")
    options.threads = options.threads or max(len(os.sched_getaffinity(0)) // options.ranks, 1)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.out}: {error.strerror}")
    return options


def _parser() -> argparse.ArgumentParser:
    workloads = "\n".join(f"  {name:<14}{each.description}, {each.precision}" for name, each in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Step time and peak memory of zeroshard beside its peers.",
        epilog=f"workloads:\n{workloads}\n\nsystems:\n  " + "\n  ".join(SYSTEMS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", default=["gpt", "gpt-bf16"], metavar="WORKLOAD", help="or all (default: gpt gpt-bf16)")
    add(
        "--systems",
        nargs="+",
        choices=SYSTEMS,
        metavar="SYSTEM",
        help="default: all but +compact and +compress; the floor always runs",
    )
    add("--rounds", type=_count, default=3, help="runs of each system, in fresh processes (default: %(default)s)")
    add("--steps", type=_count, default=5, help=f"timed steps a run, after {WARMUP_STEPS} more (default: %(default)s)")
    add("--device", choices=("cpu", accelerator_type() or "cuda"), help="default: the accelerator, if there is one")
    add("--ranks", type=_count, help="default: one for each GPU, or 2 on the CPU")
    add("--threads", type=_count, help="of each rank (default: its share of the cores)")
    add("--link", type=_count, metavar="MBIT/S", help="slow-link's rate (default: an all-reduce takes one floor)")
    add(
        "--tiny", action="store_true", help="shrink the models, to check that everything runs; the figures mean nothing"
    )
    add("--out", type=Path, default=Path("build/benchmarks"), help="folder for the results (default: %(default)s)")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def systems_for(workload: str, chosen: list[str] | None) -> list[str]:
    """The floor, then the installed systems by stage."""
    if chosen is None:
        chosen = [name for name in SYSTEMS if name not in NO_SYNC_VARIANTS or WORKLOADS[workload].passes > 1]
        chosen = [name for name in chosen if not SYSTEMS[name].rounds]
    names = [name for name in SYSTEMS if name in (FLOOR, *chosen) and find_spec(SYSTEMS[name].library)]
    if WORKLOADS[workload].offload:
        names = [name for name in names if SYSTEMS[name].offloads]
    return sorted(names, key=lambda name: SYSTEMS[name].stage or 0)


def missing_libraries(chosen: list[str] | None) -> set[str]:
    return {SYSTEMS[name].library for name in chosen or SYSTEMS if find_spec(SYSTEMS[name].library) is None}


def sizes_for(name: str, options: argparse.Namespace) -> dict[str, int]:
    workload = WORKLOADS[name]
    if options.tiny:
        return workload.tiny_sizes
    if workload.fills_the_card:
        return workload.sizes | {"depth": card.depth_that_fills(workload, options.ranks)}
    return workload.sizes


def obstacle(name: str, options: argparse.Namespace) -> str | None:
    """Why the workload cannot be measured here, if it cannot."""
    workload = WORKLOADS[name]
    if workload.fills_the_card and options.device == "cpu":
        return "it needs an accelerator"
    emulated = workload.precision == "bf16" and not computes_natively(torch.device(options.device), torch.bfloat16)
    if emulated and not options.tiny:
        return "this hardware has no bf16 arithmetic, and emulating it hides every overhead"
    if workload.slow_link:
        return "two hosts need two ranks" if options.ranks < 2 else network.obstacle()
    return None
