"""Runs a trial in fresh processes, and merges what its ranks measured."""

import importlib
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from pathlib import Path
from statistics import fmean

from benchmarks.trial import Measurement, Trial, join_group, measure

TIME_LIMIT_SECONDS = 900
_PRELOAD = "benchmarks.preload"


class TrialFailed(Exception):
    pass


def configure(threads: int, deepspeed_device: str | None) -> None:
    """Set what libraries read when they are imported. Call it before the first trial."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ.pop("DS_ACCELERATOR", None)
    if deepspeed_device is not None:
        os.environ["DS_ACCELERATOR"] = deepspeed_device
    multiprocessing.set_forkserver_preload([_PRELOAD])


def run(trial: Trial) -> Measurement:
    # Some imports start CUDA, which a forked process then cannot use.
    context = multiprocessing.get_context("forkserver" if trial.device == "cpu" else "spawn")
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="zeroshard-benchmark-")))
        connections = []
        for rank in range(trial.ranks):
            ours, theirs = context.Pipe()
            connections.append(cleanup.enter_context(ours))
            process = context.Process(target=_rank, args=(trial, rank, folder, theirs))
            with theirs:
                process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
        return _merge(_collect(connections, folder))


def _collect(connections: list[Connection], folder: Path) -> list[Measurement]:
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    measurements: dict[int, Measurement] = {}
    while waiting := [connection for rank, connection in enumerate(connections) if rank not in measurements]:
        ready = wait(waiting, deadline - time.monotonic())
        if not ready:
            raise TrialFailed(f"no result within {TIME_LIMIT_SECONDS} seconds")
        rank = connections.index(ready[0])
        try:
            result = connections[rank].recv()
        except EOFError:
            result = f"it died, after printing:\n{(folder / f'{rank}.log').read_text(errors='replace')[-2000:]}"
        if isinstance(result, str):
            raise TrialFailed(f"rank {rank}: {result.strip()}")
        measurements[rank] = result
    return [measurements[rank] for rank in sorted(measurements)]


def _merge(ranks: list[Measurement]) -> Measurement:
    """The mean loss, the steps of the slowest rank, and the peak of the largest."""
    return Measurement(
        losses=[fmean(losses) for losses in zip(*(rank.losses for rank in ranks), strict=True)],
        step_seconds=max((rank.step_seconds for rank in ranks), key=sum),
        peak_bytes=max(rank.peak_bytes for rank in ranks),
    )


def _rank(trial: Trial, rank: int, folder: Path, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the ranks.
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    watcher = threading.Thread(target=_exit_with, args=(parent,))
    watcher.start()
    try:
        importlib.import_module(_PRELOAD)
        parent.send(measure(trial, rank, join_group(trial, rank, folder)))
    except Exception:
        parent.send(traceback.format_exc())
    # Stay, since the other ranks may still need this one.
    watcher.join()


def _exit_with(parent: Connection) -> None:
    parent.poll(None)
    os._exit(1)
