"""A rank's process, started by `launch.py`."""

import multiprocessing
import os
import shutil
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from zeroshard import ZeroshardError
from zeroshard.comm.network import addresses
from zeroshard.demo.messages import Failed, Job
from zeroshard.demo.train import train


def main(rank: int, job: Job, outboxes: Sequence[Connection], folder: Path) -> None:
    watcher = threading.Thread(target=_leave_with_command, args=(folder,))
    watcher.start()
    os.dup2(2, 1)  # Standard output holds the result alone.
    _set_environment(job, rank)
    try:
        for message in train(job, rank, _join_group(job, rank, folder)):
            outboxes[rank].send(message)
    except BaseException as error:  # the watcher would keep this process alive, and the command waiting
        outboxes[rank].send(Failed(_describe(error)))
    # A rank that left by itself would break the others' connections, and their errors would hide its own.
    watcher.join()


def _set_environment(job: Job, rank: int) -> None:
    loopback = addresses.loopback().name
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE=str(job.ranks))
    if "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(min(max(cores // job.ranks, 1), 4))  # More only slow so small a model down.


def _join_group(job: Job, rank: int, folder: Path) -> torch.device:
    device = torch.device("cpu")
    if job.device != "cpu":
        device = torch.device(job.device, rank)
        torch.accelerator.set_device_index(rank)
    # The ranks meet through a file, because torch's TCP store listens on every interface.
    store = dist.FileStore(str(folder / "store"), job.ranks)
    dist.init_process_group(dist.get_default_backend_for_device(device), store=store, rank=rank, world_size=job.ranks)
    return device


def _describe(error: BaseException) -> str:
    if isinstance(error, ZeroshardError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def _leave_with_command(folder: Path) -> None:
    """Exit as soon as the command has ended, even by SIGKILL."""
    command = multiprocessing.parent_process()
    assert command is not None
    command.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
