"""python -m unchanged.host SIDE STAGE FOLDER CASE...: runs each case on ranks that it forks.

Importing the libraries takes longer than a case, so one process imports them for all.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

import torch

from unchanged import held_to_ddp, held_to_deepspeed  # noqa: F401 (they fill CASES)
from unchanged.jobs import CASES, Job, save

SECONDS = 120  # for one case
_Process = multiprocessing.get_context("fork").Process


def run_rank(name, job_arguments, folder, models, variables):
    os.setpgrp()  # so that its workers can be ended with it
    signal.alarm(SECONDS + 10)
    os.environ.update(variables)
    os.chdir(folder)
    with open("log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    job = Job(*job_arguments)
    try:
        torch.save(CASES[name].script(job, *map(str, models)), f"rank{job.rank}.pt")
    except BaseException:
        traceback.print_exc()
        raise SystemExit(1) from None


def saved_model(make, out):
    path = out / "models" / make.__name__
    if not path.exists():
        saver = _Process(target=save, args=(make, path))
        saver.start()
        saver.join()
    return path


def free_port():
    """Take it from below the ports that the kernel hands out, since any other process might get one of those first."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 20000 + secrets.randbelow(10000)))
            return probe.getsockname()[1]


def run_case(name, side, stage, out):
    """Leave each rank's result in the case's folder, beside its log, and `failed` if there is none."""
    folder = out / f"{side}-{stage}" / name
    folder.mkdir(parents=True)
    models = [saved_model(make, out) for make in CASES[name].models]
    size = CASES[name].ranks
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    ranks = []
    for rank in range(size):
        variables = {key: str(value) for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        ranks.append(_Process(target=run_rank, args=(name, (stage, side), folder, models, variables)))
        ranks[-1].start()

    deadline = time.monotonic() + SECONDS
    while any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
        if any(rank.exitcode for rank in ranks):
            deadline = min(deadline, time.monotonic() + 1)
        time.sleep(0.05)
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGKILL)
        rank.join()
    if any(code != 0 for code in codes):
        (folder / "failed").write_text(f"exit codes {codes}" if any(codes) else f"no end within {SECONDS} s")


def warm_up(side):
    names = ["torch._dynamo", "transformers.trainer", "transformers.models.llama.modeling_llama"]
    names += {"deepspeed": ["deepspeed"], "zeroshard": ["zeroshard.integrations.transformers"]}.get(side, [])
    for name in names:
        importlib.import_module(name)
    if side == "zeroshard":
        importlib.import_module("zeroshard.kernels").load()
    if side == "deepspeed":
        deepspeed = sys.modules["deepspeed"]
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes a minute to build, and gloo will do
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it is only slow
        cpuinfo = importlib.import_module("cpuinfo")
        cpuinfo.get_cpu_info = cpuinfo.get_cpu_info().copy  # each call takes a second
    gc.freeze()


if __name__ == "__main__":
    side, stage, out, *names = sys.argv[1:]
    warm_up(side)
    for name in names:
        run_case(name, side, int(stage), Path(out))
