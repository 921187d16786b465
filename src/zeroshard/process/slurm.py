"""Where this process is in a job that Slurm's `srun` has started."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

import torch.distributed as dist

_PORTS = range(20000, 29500)  # below torchrun's, and below those that the kernel gives out


class Step(NamedTuple):
    """One `srun`, which Slurm calls a job step."""

    tasks: int
    task: int
    local_tasks: int
    local_task: int
    hosts: int
    host_rank: int
    address: str  # the first host's name
    port: int  # the same on every host, and seldom that of another job on the first


def current_step() -> Step | None:
    """Return None outside `srun`. A batch script's own process has a count of tasks too, but is none of them."""
    environment = os.environ
    if "SLURM_STEP_NUM_TASKS" not in environment:
        return None
    host_rank = int(environment["SLURM_NODEID"])
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # such as "8(x3),4"
    tasks_by_host = [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))]
    first_names = re.sub(r"\[(\d+)[^]]*]", r"\1", environment["SLURM_STEP_NODELIST"])  # such as "gpu[08-11,14],big1"
    number = 97 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    return Step(
        tasks=int(environment["SLURM_STEP_NUM_TASKS"]),
        task=int(environment["SLURM_PROCID"]),
        local_tasks=tasks_by_host[host_rank],
        local_task=int(environment["SLURM_LOCALID"]),
        hosts=len(tasks_by_host),
        host_rank=host_rank,
        address=first_names.partition(",")[0],
        port=_PORTS[number % len(_PORTS)],
    )


def set_torchruns_variables() -> None:
    """Make each of srun's tasks a rank, unless a launcher or the script has numbered the ranks already."""
    if "RANK" in os.environ or dist.is_initialized():
        return
    step = current_step()
    if step is None or step.tasks == 1 or int(os.environ.get("WORLD_SIZE", step.tasks)) != step.tasks:
        return
    variables = {
        "RANK": step.task,
        "WORLD_SIZE": step.tasks,
        "LOCAL_RANK": step.local_task,
        "LOCAL_WORLD_SIZE": step.local_tasks,
        "MASTER_ADDR": step.address,
        "MASTER_PORT": step.port,
    }
    for name, value in variables.items():
        os.environ.setdefault(name, str(value))
