"""Runs functions on forked ranks, each with a simulated device of its own."""

import faulthandler
import functools
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait

import torch
import torch._dynamo
import torch.distributed as dist

import simdevice


class Failed(Exception):
    """A rank raised, died, hung or raced. `log` holds what the ranks printed, with their stacks if they hung."""

    log = ""


def on_ranks(size: int, function: Callable, *args, **options) -> list:
    """Every rank's result. The caller must not have run a backward pass: autograd's threads do not survive a fork."""
    (outcome,) = in_turn(size, [functools.partial(function, *args)], **options)
    if isinstance(outcome, Failed):
        raise outcome
    return outcome


def in_turn(size: int, tasks: Sequence, backend: str = "nccl", seconds: float = 60) -> Iterator[list | Failed]:
    """For each task, every rank's result or the failure. The ranks are kept from task to task, until one fails."""
    context, done = multiprocessing.get_context("fork"), 0
    gc.freeze()  # so that a rank's collector does not copy all of the parent's pages
    while done < len(tasks):
        processes, pipes = [], []
        sys.stdout.flush()
        with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "a+") as log:
            try:
                for rank in range(size):
                    ours, theirs = context.Pipe()
                    arguments = theirs, rank, size, backend, folder, log.fileno(), tasks
                    processes.append(context.Process(target=_rank, args=arguments))
                    processes[-1].start()
                    theirs.close()
                    pipes.append(ours)
                while done < len(tasks):
                    for pipe in pipes:
                        pipe.send(done)
                    done += 1
                    yield _results(pipes, processes, seconds)
            except Failed as failure:
                log.seek(0)
                failure.log = log.read()
                yield failure
            finally:
                for process in processes:
                    process.kill()
                    process.join()


def _results(pipes: list, processes: list, seconds: float) -> list:
    results, deadline = {}, time.monotonic() + seconds
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for process in filter(lambda process: process.is_alive(), processes):
                os.kill(process.pid, signal.SIGUSR1)
                time.sleep(0.5)
            raise Failed(f"ranks {[pipes.index(pipe) for pipe in waiting]} hung for {seconds} s")
        for pipe in ready:
            try:
                ok, results[pipe] = pipe.recv()
            except (EOFError, ConnectionError):
                raise Failed(f"rank {pipes.index(pipe)} died") from None
            if not ok:
                raise Failed(f"rank {pipes.index(pipe)}: {results[pipe]}")
    return [results[pipe] for pipe in pipes]


def _rank(pipe, rank: int, size: int, backend: str, folder: str, log: int, tasks: Sequence[Callable]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)
    torch.set_num_threads(1)
    simdevice.local_device()
    dist.init_process_group(backend, store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    while True:  # until the parent ends it
        task = tasks[pipe.recv()]
        try:
            result = task()
            races = simdevice.races()
            pipe.send((False, "RACE: " + "\nRACE: ".join(races)) if races else (True, result))
        except BaseException as error:
            traceback.print_exc()
            print(*(f"RACE: {race}" for race in simdevice.races()), sep="\n", file=sys.stderr, flush=True)
            pipe.send((False, f"{type(error).__name__}: {error}"))
