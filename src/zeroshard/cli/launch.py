"""`zeroshard launch`: run a script on torchrun, with ranks and hosts from the arguments or a config file."""

from __future__ import annotations

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from zeroshard import configfile
from zeroshard.cli import settings
from zeroshard.cli.launch_job import GRACE, Job, run_job
from zeroshard.comm.network.addresses import LOOPBACK
from zeroshard.errors import ZeroshardError
from zeroshard.process import slurm

_SHARED_PORT = 29500  # torchrun's
# The options of other launchers, with ours for each.
_OTHERS = {
    **dict.fromkeys(("nproc_per_node", "num_processes", "num_gpus"), "--ranks, which counts those of all hosts"),
    **dict.fromkeys(("nnodes", "num_machines", "num_nodes"), "--hosts"),
    **dict.fromkeys(("node_rank", "machine_rank"), "--host-rank"),
    **dict.fromkeys(("master_addr", "main_process_ip"), "--address"),
    **dict.fromkeys(("master_port", "main_process_port"), "--port"),
    "config_file": "--config",
}


class _OfAnotherLauncher(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        raise ZeroshardError(
            f"{option} is another launcher's option. Use {_OTHERS[self.dest]}, or keep that launcher: "
            "zeroshard run torchrun ..."
        )


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "launch",
        help="start a job, on torchrun",
        description="Run a script once for each rank. For several hosts, run this command on each of them.",
        usage="%(prog)s [options] script.py [arguments ...]",
        allow_abbrev=False,  # Otherwise an argument of the script could be refused as an ambiguous one of ours.
    )
    add_places(parser, "one an accelerator")
    settings.add_arguments(parser, ", handed on to prepare")
    parser.add_argument(
        "--drop-in", action="store_true", help="shard a script for stock Trainer, Accelerate or DeepSpeed, unchanged"
    )
    parser.add_argument(
        "--grace",
        type=float,
        default=GRACE,
        metavar="SECONDS",
        help="the ranks' time to save and exit after SIGTERM or Ctrl-C (default: %(default)s)",
    )
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    for name in _OTHERS:
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
        parser.add_argument(*spellings, action=_OfAnotherLauncher, help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    parser.set_defaults(run=run)


def add_places(parser: argparse.ArgumentParser, default_ranks: str) -> None:
    """Add the options that say where a job runs."""
    parser.add_argument("--ranks", type=int, metavar="N", help=f"ranks over all hosts (default: {default_ranks})")
    parser.add_argument("--hosts", type=int, metavar="N", help="the number of hosts (default: srun's, or 1)")
    parser.add_argument("--host-rank", type=int, metavar="I", help="this host's number, from 0")
    parser.add_argument("--address", help="where the other hosts reach host 0")
    parser.add_argument("--port", type=int, help=f"(default: a free one on one host, else {_SHARED_PORT})")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ZeroshardError("There is no script to run. Name one: zeroshard launch --ranks 2 train.py")
    if not arguments.module and not Path(command[0]).exists():
        raise ZeroshardError(f"There is no script {command[0]}. Check the path, or add -m to run a module.")

    if not 0 <= arguments.grace < 1e8:
        raise ZeroshardError(f"--grace {arguments.grace:g} is no time to wait. Give a number of seconds from 0 up.")

    file = settings.hand_on(arguments)
    launch = configfile.Launch() if file is None else file.launch
    if launch.cpu or launch.devices is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = "" if launch.cpu else str(launch.devices)
    job = place(stated_places(arguments, launch))
    return run_job(job, command, module=arguments.module, grace=arguments.grace, drop_in=arguments.drop_in)


def stated_places(arguments: argparse.Namespace, in_file: configfile.Launch) -> configfile.Launch:
    """The options override srun's variables, and those override the file, which cannot know this job's hosts."""
    launch = in_file
    step = slurm.current_step()
    if step is not None and step.tasks > 1 and arguments.hosts in (None, step.hosts):
        if step.tasks > step.hosts and arguments.hosts != 1:
            raise ZeroshardError(
                f"srun has started {step.tasks} tasks on {step.hosts} host(s), and each would launch ranks of its own. "
                "Give srun --ntasks-per-node=1. For jobs that are meant to be separate, pass --hosts 1."
            )
        if arguments.hosts is None and in_file.hosts not in (None, step.hosts):
            raise ZeroshardError(
                f"The config file has num_machines: {in_file.hosts}, but srun has {step.hosts} hosts. Change the file, "
                "or pass --hosts and --ranks."
            )
        if step.hosts > 1:
            port = in_file.port or step.port
            launch = dataclasses.replace(
                launch, hosts=step.hosts, host_rank=step.host_rank, address=step.address, port=port, rendezvous=None
            )
    given = {name: getattr(arguments, name) for name in ("ranks", "hosts", "host_rank", "address", "port")}
    return dataclasses.replace(launch, **{name: value for name, value in given.items() if value is not None})


def place(launch: configfile.Launch) -> Job:
    """This host's part of the job, with the defaults filled in."""
    hosts = 1 if launch.hosts is None else launch.hosts
    ranks = hosts * max(torch.accelerator.device_count(), 1) if launch.ranks is None else launch.ranks
    if hosts < 1 or ranks < 1:
        raise ZeroshardError(f"A job cannot have {ranks} ranks on {hosts} hosts. Give --ranks and --hosts from 1 up.")
    if ranks % hosts:
        raise ZeroshardError(f"{ranks} ranks do not divide among {hosts} hosts. --ranks counts those of all hosts.")
    if not 0 <= (launch.port or 0) <= 65535:
        raise ZeroshardError(f"There is no port {launch.port}. Give --port from 1 to 65535.")
    if not 0 <= (launch.host_rank or 0) < hosts:
        raise ZeroshardError(
            f"Host {launch.host_rank} is not among {hosts} hosts. Give --host-rank from 0 to {hosts - 1}."
        )
    if hosts == 1:
        # A copied file often names an address on its author's network. One host needs none.
        return Job(ranks, 1, 0 if launch.port else None, LOOPBACK, launch.port or 0)
    if launch.address is None:
        raise ZeroshardError(
            f"{hosts} hosts need an address to meet at. Give host 0's as --address or main_process_ip."
        )
    if launch.host_rank is None and launch.rendezvous != "c10d":
        raise ZeroshardError(f"Each of the {hosts} hosts needs its own number. Give --host-rank, or machine_rank.")
    host_rank = None if launch.rendezvous == "c10d" else launch.host_rank
    return Job(ranks // hosts, hosts, host_rank, launch.address.strip("[]"), launch.port or _SHARED_PORT)
