"""What `zeroshard check` runs on each rank: the parts, one after another, each within its time limit."""

from __future__ import annotations

import collections
import dataclasses
import faulthandler
import gc
import json
import os
import platform
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

import zeroshard
from zeroshard.check.exchange import from_all_ranks
from zeroshard.check.parts import PARTS, Part, Place
from zeroshard.check.results import Journal, Outcome, Result
from zeroshard.comm import connect
from zeroshard.layout.sizes import format_bytes
from zeroshard.process import hardware

MACHINES = "machines.json"  # in the results' folder


def main(results: Path, checkpoints: Path, parts: Sequence[Part] = PARTS) -> None:
    # Every warning that the check can cause is of a slow path that it takes on purpose, or has a part of its own.
    warnings.simplefilter("ignore")
    torch.set_float32_matmul_precision("highest")
    gc.freeze()  # so that no `prepare` searches the objects of torch's modules
    journal = Journal(results, int(os.environ["RANK"]))
    is_hosts_first = os.environ["LOCAL_RANK"] == "0"
    with journal.stack.open("w") as stack:
        for part in parts:
            if is_hosts_first:
                print(f"zeroshard: checking {part.title}", file=sys.stderr, flush=True)
            journal.write(part.title, Result(Outcome.INTERRUPTED, "a rank ended within it", part.seconds))
            # This ends the process even if its thread is stuck in a call that holds Python's lock.
            faulthandler.dump_traceback_later(part.seconds, file=stack, exit=True)
            began = time.monotonic()
            try:
                device = _join(results if is_hosts_first else None)
                result = part.run(Place(device, checkpoints))
            except Exception as error:  # the ranks may now be at different lines, so no later part could be trusted
                cause = f"rank {os.environ['RANK']} raised {type(error).__name__}: {error}"
                journal.write(part.title, Result(Outcome.FAILED, cause, time.monotonic() - began))
                raise
            finally:
                faulthandler.cancel_dump_traceback_later()
            journal.write(part.title, dataclasses.replace(result, seconds=time.monotonic() - began))


def _join(results: Path | None) -> torch.device:
    """Start the process group as `prepare` does, if no earlier part has. With `results`, note what the ranks run on."""
    device = hardware.local_device()
    if dist.is_initialized():
        return device
    hardware.choose_device(device)
    connect.start_process_group(device)
    machines = collections.Counter(from_all_ranks(_describe(device)))
    if results is not None:
        (results / MACHINES).write_text(json.dumps(machines))
    return device


def _describe(device: torch.device) -> str:
    name = f"{platform.machine()} CPU"
    versions = {"zeroshard": zeroshard.__version__, "torch": torch.__version__, "Python": platform.python_version()}
    if hardware.is_accelerator(device):
        _, nbytes = torch.accelerator.get_memory_info(device)
        name = f"{torch.get_device_module(device).get_device_name()} ({format_bytes(nbytes)})"
    if device.type == "cuda":
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    listed = ", ".join(f"{library} {version}" for library, version in versions.items())
    return f"{name}; {listed}, {platform.system()} {platform.release()}"


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))  # type: ignore[arg-type]
