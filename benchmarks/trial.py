"""One trial: one system trains one workload for a few steps. This is the part that runs in each rank."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import network
from benchmarks.memory import PeakMemory
from benchmarks.systems import SYSTEMS
from benchmarks.systems.loop import Setting
from benchmarks.workloads import WORKLOADS

# The first step makes the optimizer's state. In the second, DDP rebuilds its buckets and prefetching starts.
WARMUP_STEPS = 2


@dataclass(frozen=True)
class Trial:
    workload: str
    system: str
    device: str
    ranks: int
    threads: int
    steps: int
    sizes: dict[str, int]
    link_bits_per_second: float | None = None


@dataclass(frozen=True)
class Measurement:
    # Of every step, the warm-up too.
    losses: list[float]
    # Of the steps after the warm-up.
    step_seconds: list[float]
    peak_bytes: int


def join_group(trial: Trial, rank: int, folder: Path) -> torch.device:
    # The ranks meet through a file, because torch's TCP store listens on every interface.
    store = dist.FileStore(str(folder / "store"), trial.ranks)
    interface, local_rank, local_ranks = "lo", rank, trial.ranks
    if trial.link_bits_per_second is not None:
        network.become_host(rank, store, trial.link_bits_per_second)
        interface, local_ranks = network.INTERFACE, 1
        local_rank = rank if trial.device != "cpu" else 0  # DeepSpeed picks its GPU by it.
        os.environ["NCCL_IB_DISABLE"] = "1"
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(trial.ranks),
        LOCAL_RANK=str(local_rank),
        LOCAL_WORLD_SIZE=str(local_ranks),
        GLOO_SOCKET_IFNAME=interface,
        NCCL_SOCKET_IFNAME=interface,
    )
    torch.set_num_threads(trial.threads)
    device, backend = torch.device("cpu"), "gloo"
    if trial.device != "cpu":
        device = torch.device(trial.device, rank)
        torch.accelerator.set_device_index(rank)
        # FSDP2 takes the norm of offloaded gradients on the host.
        backend = f"cpu:gloo,{trial.device}:nccl" if WORKLOADS[trial.workload].offload else "nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=trial.ranks)
    return device


def measure(trial: Trial, rank: int, device: torch.device) -> Measurement:
    workload, system = WORKLOADS[trial.workload], SYSTEMS[trial.system]
    memory = PeakMemory(device)
    batches = workload.batches(trial.sizes, rank, device)
    setting = Setting(
        device, workload.precision, workload.passes, system.no_sync, workload.offload, workload.learning_rate
    )
    step = system.set_up(workload.model(trial.sizes, device), setting)
    memory.reset()
    dist.barrier()

    # No time between two stamps goes uncounted, so work that a system defers to its next step is paid for.
    losses, stamps = [], []
    for _ in range(WARMUP_STEPS + trial.steps):
        losses.append(step(batches).item())
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        stamps.append(time.perf_counter())
    seconds = [stamps[index] - stamps[index - 1] for index in range(WARMUP_STEPS, len(stamps))]
    return Measurement(losses, seconds, memory.read())
