"""Runs the demo's ranks under `torch.multiprocessing`, and relays what they say."""

import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar

import torch.multiprocessing

from zeroshard import ZeroshardError
from zeroshard.demo import rank
from zeroshard.demo.messages import Failed, Finished, Job, Step, Stopped

Result = TypeVar("Result")
Message = Step | Finished | Stopped
# A forked rank need not import torch again. It cannot use a GPU if the command has touched one: see `in_a_child`.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def in_a_child(function: Callable[[], Result]) -> Result:
    """Call a function in a process of its own. The command must ask about the accelerator in this way only."""
    with _ctrl_c_blocked(), ProcessPoolExecutor(1, multiprocessing.get_context(_START_METHOD)) as pool:
        return pool.submit(function).result()


@contextmanager
def launch(job: Job) -> Iterator[Iterator[tuple[int, Step | Finished]]]:
    """Run the job, and give each message with its rank. Leaving the context ends every rank."""
    with ExitStack() as cleanup:
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        cleanup.callback(signal.signal, signal.SIGTERM, previous)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="zeroshard-demo-")))
        inboxes, outboxes = zip(*(Pipe(duplex=False) for _ in range(job.ranks)), strict=True)
        cleanup.callback(_kill_children, sparing=multiprocessing.active_children())
        with _ctrl_c_blocked():
            started = torch.multiprocessing.start_processes(
                rank.main, (job, outboxes, folder), job.ranks, join=False, start_method=_START_METHOD
            )
        yield _stopping_at_a_signal(job, started.processes, _relay(started.processes, inboxes), cleanup)


def _stopping_at_a_signal(
    job: Job, ranks: Sequence[BaseProcess], messages: Iterator[tuple[int, Message]], cleanup: ExitStack
) -> Iterator[tuple[int, Step | Finished]]:
    """Once a job with --save is training, the first signal asks the ranks to save and stop. A second ends it."""
    caught: list[int] = []

    def pass_on(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) > 1:
            sys.exit(128 + number)
        assert ranks[0].pid is not None
        os.kill(ranks[0].pid, signal.SIGUSR1)

    is_listening = False
    for number, message in messages:
        if isinstance(message, Stopped):
            advice = f"Go on with --resume {job.save}"
            print(f"\nzeroshard: stopped and saved after {message.steps} steps. {advice}", file=sys.stderr)
            sys.exit(128 + (caught[0] if caught else signal.SIGTERM))
        if job.save and not is_listening:
            is_listening = True
            for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                cleanup.callback(signal.signal, stop, signal.signal(stop, pass_on))
        yield number, message


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """Processes started here inherit the block, so Ctrl-C reaches the command alone, and no rank prints a traceback."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _kill_children(sparing: Sequence[BaseProcess]) -> None:
    """A signal may come before `start_processes` has returned the ranks that it started, so they are looked up."""
    children = [child for child in multiprocessing.active_children() if child not in sparing]
    for child in children:
        child.kill()
    for child in children:
        child.join()


def _relay(processes: Sequence[BaseProcess], inboxes: Sequence[Connection]) -> Iterator[tuple[int, Message]]:
    sentinels = [process.sentinel for process in processes]
    running = set(range(len(processes)))
    while running:
        ready = wait([*sentinels, *inboxes])
        _raise_for_a_death(processes, timeout=0)
        for number, inbox in enumerate(inboxes):
            if inbox not in ready:
                continue
            message = inbox.recv()
            if isinstance(message, Failed):
                _raise_for_a_death(processes, timeout=0.1)  # when a rank dies, the others report a broken connection
                raise ZeroshardError(f"Rank {number} failed: {message.reason}")
            if isinstance(message, Finished):
                running.remove(number)
            yield number, message


def _raise_for_a_death(processes: Sequence[BaseProcess], timeout: float) -> None:
    """No rank exits by itself, so any that has is a failure."""
    ended = wait([process.sentinel for process in processes], timeout)
    for number, process in enumerate(processes):
        if process.sentinel in ended:
            process.join()
            status = process.exitcode or 0
            cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            raise ZeroshardError(f"Rank {number} {cause}.")
