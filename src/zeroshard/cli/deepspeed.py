"""The `deepspeed` command under `zeroshard run`: the everyday options of DeepSpeed's launcher, on ours."""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any

from zeroshard import configfile
from zeroshard.cli import launch
from zeroshard.cli.launch_job import run_job
from zeroshard.cli.main import main
from zeroshard.errors import ZeroshardError

Slots = dict[str, list[int]]  # the devices of each host
_HOSTFILE = "/job/hostfile"  # DeepSpeed's default
_NO_REMOTE_SHELL = "Run the command on each host, with --no_ssh, --node_rank and --master_addr"
_REFUSED = {
    **dict.fromkeys(("launcher_args", "ssh_port", "venv_script"), f"no remote shell is started. {_NO_REMOTE_SHELL}"),
    **dict.fromkeys(("bind_cores_to_rank", "bind_core_list"), "ranks are not bound to cores. Use numactl or taskset"),
    **dict.fromkeys(("elastic_training", "min_elastic_nodes", "max_elastic_nodes"), "use `zeroshard run torchrun`"),
    "no_python": "use `zeroshard run torchrun --no-python`",
    "enable_each_rank_log": "use `zeroshard run torchrun --log-dir FOLDER --redirects 3`",
    "autotuning": "there is nothing to tune. Drop it",
    "save_pid": "the command's own process is the launcher's. Drop it",
}


class _Refused(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        raise ZeroshardError(f"`deepspeed {option}` is not supported: {_REFUSED[self.dest]}.")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="deepspeed", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--num_gpus", "--num_accelerators", type=int, default=-1, help="ranks on each host")
    add("--num_nodes", type=int, default=-1)
    add("-H", "--hostfile", help="lines such as `node0 slots=8`")
    add("-i", "--include", default="", help="such as localhost:0,1 or node0@node1:0,2")
    add("-e", "--exclude", default="")
    add("--master_addr", default="")
    add("--master_port", type=int)
    add("--no_ssh", action="store_true", help="needed with several hosts, on each of which the command is run")
    add("--node_rank", type=int, default=-1)
    add("--module", action="store_true")
    add("--no_local_rank", action="store_true")
    # These matter only to a remote shell, or to the log of DeepSpeed's own launcher.
    add("--launcher", "--log_level", help=argparse.SUPPRESS)
    add("--no_ssh_check", "--force_multi", "-q", "--quiet", action="store_true", help=argparse.SUPPRESS)
    for name in _REFUSED:
        add(f"--{name}", nargs="?", action=_Refused, help=argparse.SUPPRESS)
    add("script")
    add("arguments", nargs=argparse.REMAINDER)
    parser.set_defaults(run=run)
    return parser


def run(options: argparse.Namespace) -> int:
    if not options.module and not Path(options.script).exists():
        raise ZeroshardError(f"There is no script {options.script}. Check the path, or add --module.")
    if (options.include or options.exclude) and (options.num_gpus > 0 or options.num_nodes > 0):
        raise ZeroshardError("--include and --exclude cannot be combined with --num_gpus or --num_nodes. Drop one.")
    slots = _chosen(_available(options), options)
    hosts = list(slots)
    if len(hosts) > 1 and not (options.no_ssh and options.node_rank >= 0):
        raise ZeroshardError(f"The job has {len(hosts)} hosts, and no remote shell is started. {_NO_REMOTE_SHELL}.")
    if len({len(devices) for devices in slots.values()}) > 1:
        raise ZeroshardError("The hosts have different numbers of slots. Give them equally many, as with --num_gpus.")
    host_rank = options.node_rank if len(hosts) > 1 else 0
    ranks = sum(map(len, slots.values()))
    address = options.master_addr or hosts[0]
    job = launch.place(
        configfile.Launch(ranks=ranks, hosts=len(hosts), host_rank=host_rank, address=address, port=options.master_port)
    )
    if options.include or options.exclude:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, slots[hosts[host_rank]]))
    local_rank = "never" if options.no_local_rank else "argument"
    command = [options.script, *options.arguments]
    return run_job(job, command, module=options.module, drop_in=True, local_rank=local_rank)


def _available(options: argparse.Namespace) -> Slots:
    """The hostfile's slots, or else this host's accelerators."""
    path = Path(options.hostfile or _HOSTFILE)
    if not path.is_file():
        if options.num_nodes > 1:
            raise ZeroshardError(f"--num_nodes {options.num_nodes} needs a hostfile, and there is no {path}.")
        return {"localhost": list(range(launch.place(configfile.Launch()).local_ranks))}
    slots: Slots = {}
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        text = line.partition("#")[0].strip()
        found = re.fullmatch(r"(\S+)\s+slots\s*=\s*(\d{1,4})", text)
        if text and (found is None or found[1] in slots):
            raise ZeroshardError(
                f"{path}, line {number} is not a new host with its slots. Write it as `node0 slots=8`."
            )
        if found:
            slots[found[1]] = list(range(int(found[2])))
    return slots


def _chosen(available: Slots, options: argparse.Namespace) -> Slots:
    if options.include:
        named = _parse_filter(options.include, available)
        slots = {host: named[host] or available[host] for host in available if host in named}
    else:
        named = _parse_filter(options.exclude, available)
        slots = {
            host: [slot for slot in own if host not in named or (named[host] and slot not in named[host])]
            for host, own in available.items()
        }
    if options.num_gpus > 0:
        slots = {host: list(range(options.num_gpus)) for host in slots}
    chosen = [(host, own) for host, own in slots.items() if own][: options.num_nodes if options.num_nodes > 0 else None]
    if not chosen:
        raise ZeroshardError("No slot is left to run on. Check the hostfile, and --exclude.")
    return dict(chosen)


def _parse_filter(text: str, available: Slots) -> Slots:
    """A host without devices stands for all of them."""
    named: Slots = {}
    for entry in filter(None, text.split("@")):
        host, _, devices = entry.partition(":")
        if host not in available or not re.fullmatch(r"(\d+(,\d+)*)?", devices):
            raise ZeroshardError(f"`{entry}` names no devices of {', '.join(available)}. Write it as localhost:0,1.")
        named[host] = sorted({*named.get(host, ()), *map(int, filter(None, devices.split(",")))})
    return named


if __name__ == "__main__":
    sys.exit(main(parser=build_parser()))
