"""A rank's process: `python -m zeroshard.demo.rank RANK DESCRIPTOR FOLDER`, started by `launch.py`."""

import os
import shutil
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from zeroshard import ZeroshardError
from zeroshard.demo.messages import Failed, Job
from zeroshard.demo.train import train


def main(rank: int, command: Connection, folder: Path) -> None:
    try:
        job: Job = command.recv()
    except (EOFError, OSError):
        _leave(folder)
    watcher = threading.Thread(target=_leave_with_command, args=(command, folder))
    watcher.start()
    try:
        for message in train(job, rank, _join_group(job, rank, folder)):
            command.send(message)
    except Exception as error:
        try:
            command.send(Failed(_describe(error)))
        except OSError:
            _leave(folder)
    # A rank that left by itself would break the others' connections, and their errors would hide its own.
    watcher.join()


def _join_group(job: Job, rank: int, folder: Path) -> torch.device:
    device = torch.device("cpu")
    if job.device != "cpu":
        device = torch.device(job.device, rank)
        torch.accelerator.set_device_index(rank)
    # The ranks meet through a file, because torch's TCP store listens on every interface.
    store = dist.FileStore(str(folder / "store"), job.ranks)
    dist.init_process_group(dist.get_default_backend_for_device(device), store=store, rank=rank, world_size=job.ranks)
    return device


def _describe(error: Exception) -> str:
    if isinstance(error, ZeroshardError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def _leave_with_command(command: Connection, folder: Path) -> None:
    """The command sends nothing after the job, so the connection stirs only when it ends, even by SIGKILL."""
    command.poll(None)
    _leave(folder)


def _leave(folder: Path) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), Connection(int(sys.argv[2])), Path(sys.argv[3]))
