"""One host's part of a job: torchrun's agent, the signals that it is sent, and its exit status."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch.distributed import DistError, TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from zeroshard.cli import launch_failures, launch_rank
from zeroshard.comm.network import addresses, store
from zeroshard.errors import ZeroshardError
from zeroshard.integrations.startup import zeroshard_drop_in

GRACE = 600  # seconds
_TIME_TO_MEET = datetime.timedelta(minutes=10)  # torchrun's
_NOTICES = (signal.SIGUSR1, signal.SIGUSR2)  # schedulers send them to ask for a checkpoint
_STOPS = (signal.SIGTERM, signal.SIGINT)


@dataclasses.dataclass(frozen=True)
class Job:
    local_ranks: int
    hosts: int
    host_rank: int | None  # None to number the hosts as they meet
    address: str
    port: int  # 0 for a free one

    @property
    def endpoint(self) -> str:
        return store.endpoint(self.address, self.port)


class _Stopping:
    """Passes a signal to stop on to the ranks, and gives them time. torchrun would kill them after 30 seconds."""

    def __init__(self, folder: Path, grace: float) -> None:
        self.signal: signal.Signals | None = None
        self._folder = folder
        self._grace = grace
        self._ranks: list[int] = []

    def begin(self, number: int, _: object) -> None:
        self._ranks += _pass_on(number, self._folder)
        if not self._ranks:
            raise SignalException("No rank is running.", signal.Signals(number))
        if self.signal is None:
            self.signal = signal.Signals(number)
            signal.signal(signal.SIGALRM, self._time_is_up)
            signal.setitimer(signal.ITIMER_REAL, max(self._grace, 0.001))

    def _time_is_up(self, *_: object) -> None:
        assert self.signal is not None
        print(f"zeroshard: ranks still ran {self._grace:g} seconds after the signal. See --grace.", file=sys.stderr)
        self._kill(signal.SIGKILL)
        raise SignalException("The ranks' time is up.", self.signal)

    def end(self) -> None:
        """End what the ranks have left behind, such as their data loaders' workers."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._kill(signal.SIGTERM)

    def _kill(self, number: int) -> None:
        for rank in self._ranks:
            with contextlib.suppress(OSError):
                os.killpg(rank, number)


def run_job(
    job: Job,
    command: Sequence[str],
    *,
    module: bool,
    grace: float = GRACE,
    drop_in: bool = False,
    local_rank: str = "default",
) -> int:
    """Run the ranks to their end, and return the status that the shell should see.

    With `drop_in`, `local_rank` says how a script gets --local_rank: as its "default", as an "argument", or "never".
    """
    if job.local_ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # As torchrun does: each rank would otherwise take every core.
    if drop_in:
        os.environ.update(zeroshard_drop_in.environment())
    if "LOGLEVEL" not in os.environ:  # torchrun's own switch. Unasked, its log would bury the rank's error.
        logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="zeroshard-launch-") as name:
        folder = Path(name)
        for notice in _NOTICES:
            signal.signal(notice, lambda number, _: _pass_on(number, folder))
        stopping = _Stopping(folder, grace)
        for stop in _STOPS:
            signal.signal(stop, stopping.begin)
        # By its path and not with -m, which would import torch before the script could set its environment.
        kind = "module" if module else "script"
        arguments = ["-u", launch_rank.__file__, name, kind, local_rank if drop_in else "never", *command]
        try:
            with _meeting(job) as met:
                # Otherwise gloo would listen on the address of the host's name, and NCCL on anything but loopback.
                addresses.listen_on(addresses.towards(met.address), nccl=job.hosts == 1)
                elastic_launch(_torchrun_config(met, folder), sys.executable)(*arguments)
        except ChildFailedError as error:
            failures = launch_failures.collect(error.failures, folder)
            if stopping.signal is None or not all(each.is_due_to(stopping.signal) for each in failures):
                print(launch_failures.describe(failures), file=sys.stderr)
                return failures[0].status
        except SignalException as error:
            stopping.signal = error.sigval
        except (DistError, RendezvousError, TimeoutError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ZeroshardError(
                f"The job could not meet at {job.endpoint}: {cause}. Check that the port is free, and that every host "
                "runs the same command with its own --host-rank."
            ) from None
        finally:
            stopping.end()
    if stopping.signal is None:
        return 0
    print(f"zeroshard: stopped by {stopping.signal.name}", file=sys.stderr)
    return 128 + stopping.signal


@contextlib.contextmanager
def _meeting(job: Job) -> Iterator[Job]:
    """On host 0, serve the job's store, which torchrun then shares. It gives the job with its number and port settled.

    Hosts without numbers do not use torchrun's rendezvous, which starts a second store on every interface. The one that
    can take the address and the port is host 0.
    """
    job = dataclasses.replace(job, address=addresses.for_store(job.address))
    served = None
    if not job.host_rank:
        try:
            served = store.serve(job.address, job.port)
            job = dataclasses.replace(job, host_rank=0, port=served.port)
        except OSError as error:
            if job.host_rank == 0 or job.hosts == 1:
                raise ZeroshardError(
                    f"The job could not meet at {job.endpoint}: {error.strerror}. Host 0 listens there, so it needs a "
                    "free --port, and with several hosts an --address of its own."
                ) from None
            job = dataclasses.replace(job, host_rank=_next_number(job))
    yield job
    del served  # only now, since the server ends with it


def _next_number(job: Job) -> int:
    number = TCPStore(job.address, job.port, timeout=_TIME_TO_MEET).add("zeroshard/hosts", 1)
    if number >= job.hosts:
        raise ZeroshardError(f"All {job.hosts} hosts have met at {job.endpoint} already. Give each job its own --port.")
    return number


def _torchrun_config(job: Job, folder: Path) -> LaunchConfig:
    return LaunchConfig(
        min_nodes=job.hosts,
        max_nodes=job.hosts,
        nproc_per_node=job.local_ranks,
        run_id=folder.name if job.hosts == 1 else "zeroshard",
        role="default",
        rdzv_backend="static",
        rdzv_endpoint=job.endpoint,
        rdzv_configs={"rank": job.host_rank},
        local_addr=job.address if job.address == addresses.LOOPBACK else None,
        max_restarts=0,
        signals_to_handle="SIGHUP,SIGQUIT",
        monitor_interval=launch_failures.POLL_SECONDS,
        logs_specs=DefaultLogsSpecs(log_dir=str(folder / "torchrun")),
    )


def _pass_on(number: int, folder: Path) -> list[int]:
    """Returns the processes of the ranks that are running."""
    ranks = [int(marker.stem) for marker in folder.glob(f"*{launch_rank.RUNNING}")]
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank, number)
    return ranks
