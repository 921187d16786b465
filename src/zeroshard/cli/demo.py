"""`zeroshard demo`: train a small GPT on ranks that the command starts itself."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import torch

from zeroshard import ZeroshardError
from zeroshard.checkpoint import manifest
from zeroshard.demo import report
from zeroshard.demo.launch import in_a_child, launch
from zeroshard.demo.messages import Job
from zeroshard.demo.text import BATCH_SIZE, builtin_text, read_text
from zeroshard.process.hardware import accelerator_type, computes_natively


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    summary = "train a small byte-level GPT, sharded over ranks on this machine"
    parser = subparsers.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--steps", type=_count, default=300, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--stage", type=int, choices=range(4), default=3, help="ZeRO stage (default: %(default)s)")
    parser.add_argument("--ranks", type=_count, help="processes (default: one for each GPU, or 2 on the CPU)")
    parser.add_argument(
        "--precision", choices=("fp32", "bf16", "fp16"), help="default: bf16 if the hardware computes in it, else fp32"
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="text to learn (default: Python's own reference)")
    parser.add_argument(
        "--save", type=Path, metavar="FOLDER", help="write a checkpoint as it goes, at the end, and on Ctrl-C"
    )
    parser.add_argument("--resume", type=Path, metavar="FOLDER", help="go on from a checkpoint, up to --steps in all")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    job = _job(arguments)
    if not arguments.json:
        print(report.heading(job), flush=True)
    with launch(job) as messages:
        result = report.collect(job, messages, show_progress=not arguments.json)
    output = json.dumps(dataclasses.asdict(result)) if arguments.json else report.describe(result)
    # The sample may hold characters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, errors="replace").decode(encoding))
    return 0


def _job(arguments: argparse.Namespace) -> Job:
    text = builtin_text() if arguments.text is None else read_text(arguments.text)
    if arguments.resume:
        manifest.read(arguments.resume)  # A wrong path is told at once, before any rank starts.
    device, gpus, computes_in_bf16 = in_a_child(_hardware)
    ranks = arguments.ranks or min(gpus, BATCH_SIZE) or 2
    if ranks > BATCH_SIZE:
        raise ZeroshardError(f"--ranks {ranks} is too many for a batch of {BATCH_SIZE}. Use at most {BATCH_SIZE}.")
    if 0 < gpus < ranks:
        raise ZeroshardError(
            f"--ranks {ranks} needs a GPU for each rank, and this machine has {gpus}. "
            'Use fewer ranks, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    precision = arguments.precision or ("bf16" if computes_in_bf16 else "fp32")
    return Job(text, arguments.steps, arguments.stage, ranks, precision, device, arguments.save, arguments.resume)


def _hardware() -> tuple[str, int, bool]:
    """The type of device to train on, the number of GPUs, and whether that device has fast bf16."""
    accelerator = accelerator_type()
    gpus = torch.accelerator.device_count() if accelerator else 0
    device = torch.device(accelerator or "cpu")
    return device.type, gpus, computes_natively(device, torch.bfloat16)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
