"""`zeroshard check`: test this machine or cluster against plain PyTorch, and print a verdict."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from zeroshard import ZeroshardError, configfile
from zeroshard.check import rank, results
from zeroshard.check.page import Page
from zeroshard.check.parts import PARTS
from zeroshard.cli import launch
from zeroshard.cli.launch_job import Job, run_job

_VARIABLES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_MODULE_", "PYTORCH_CUDA_ALLOC_", "PYTORCH_ALLOC_")
_GRACE = 5  # seconds after Ctrl-C, since there is nothing to save


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "check",
        help="test this machine or cluster against plain PyTorch",
        description="Train small models with each main option, compare them with plain PyTorch, and print a verdict. "
        "For several hosts, run this command on each of them. It sends nothing anywhere.",
    )
    launch.add_places(parser, "one an accelerator, or 2 on the CPU")
    parser.add_argument(
        "--folder",
        type=Path,
        help="where to save a checkpoint for a moment (default: with several hosts the current folder, else /tmp)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the page")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    job = _place(arguments)
    folder = arguments.folder or Path("." if job.hosts > 1 else tempfile.gettempdir())
    if not job.host_rank and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ZeroshardError(f"{folder.absolute()} is no folder that can be written to. Give another as --folder.")
    variables = {name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)}

    with tempfile.TemporaryDirectory(prefix="zeroshard-check-") as name:
        status = run_job(job, [rank.__name__, name, str(folder)], module=True, grace=_GRACE)
        journals = results.journals_in(Path(name))
        for journal in journals:  # where a rank was as its time ran out
            print(journal.stack.read_text(), end="", file=sys.stderr)
        found = results.merged(journals, [part.title for part in PARTS])
        described = Path(name, rank.MACHINES)
        machines = json.loads(described.read_text()) if described.exists() else {}

    page = Page(job.local_ranks * job.hosts, job.hosts, machines, variables, found, status)
    print(json.dumps(page.as_data()) if arguments.json else f"\n{page}")
    return int(not page.passed)


def _place(arguments: argparse.Namespace) -> Job:
    stated = launch.stated_places(arguments, configfile.Launch())
    gpus = torch.accelerator.device_count()
    if stated.ranks is None and not gpus and stated.hosts in (None, 1):
        stated = dataclasses.replace(stated, ranks=2)
    job = launch.place(stated)
    if 0 < gpus < job.local_ranks:
        raise ZeroshardError(
            f"{job.local_ranks} ranks on this host need a GPU each, and it has {gpus}. Use fewer --ranks, or set "
            'CUDA_VISIBLE_DEVICES="" to check the CPU.'
        )
    return job
