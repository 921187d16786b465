"""Starts the demo's ranks, relays what they say, and sees that none outlives the command."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait

from zeroshard import ZeroshardError
from zeroshard.demo.messages import Failed, Finished, Job, Step


@dataclass(frozen=True)
class _Rank:
    number: int
    process: subprocess.Popen[bytes]
    connection: Connection

    def receive(self) -> Step | Finished | Failed | None:
        """The next message, or None if the process has died."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            return None

    def cause_of_death(self) -> str:
        status = self.process.wait()
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


@contextmanager
def launch(job: Job) -> Iterator[Iterator[tuple[int, Step | Finished]]]:
    """Run the job, and give each message with its rank. Leaving the context ends every rank."""
    with ExitStack() as cleanup:
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        cleanup.callback(signal.signal, signal.SIGTERM, previous)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="zeroshard-demo-"))
        ranks = []
        with _ctrl_c_blocked():
            for number in range(job.ranks):
                ranks.append(_start(job, number, folder))
                cleanup.callback(ranks[-1].stop)
        for rank in ranks:
            with suppress(OSError):  # The relay reports a rank that has already died.
                rank.connection.send(job)
        yield _relay(ranks)


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """Processes started here inherit the block, so Ctrl-C reaches the command alone, and no rank prints a traceback."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _start(job: Job, number: int, folder: str) -> _Rank:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "zeroshard.demo.rank", str(number), str(theirs.fileno()), folder],
            env=_environment(job, number),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,  # Standard output holds the result alone.
        )
    return _Rank(number, process, ours)


def _environment(job: Job, number: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        # More threads than this only slow so small a model down.
        "OMP_NUM_THREADS": str(min(max(cores // job.ranks, 1), 4)),
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(number)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.ranks)),
    }


def _relay(ranks: list[_Rank]) -> Iterator[tuple[int, Step | Finished]]:
    running = list(ranks)
    while running:
        ready = wait([rank.connection for rank in running])
        for rank in [rank for rank in running if rank.connection in ready]:
            message = rank.receive()
            if message is None or isinstance(message, Failed):
                raise _first_cause(ranks, rank, message)
            if isinstance(message, Finished):
                running.remove(rank)
            yield rank.number, message


def _first_cause(ranks: list[_Rank], failed: _Rank, message: Failed | None) -> ZeroshardError:
    """When a rank dies, the others report a broken connection. The death is the news."""
    if message is None:
        return ZeroshardError(f"Rank {failed.number} {failed.cause_of_death()}.")
    for rank in ranks:
        while rank.connection.poll(0.05):
            if rank.receive() is None:
                return _first_cause(ranks, rank, None)
    return ZeroshardError(f"Rank {failed.number} failed: {message.reason}")
