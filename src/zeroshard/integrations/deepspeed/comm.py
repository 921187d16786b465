"""`deepspeed.comm`: torch.distributed, and two functions more."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import frameworks
from zeroshard.integrations.deepspeed import _absent
from zeroshard.process import hardware

_TORCHS = """ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all all_to_all_single
    barrier broadcast broadcast_object_list destroy_process_group gather get_global_rank get_rank get_world_size irecv
    is_available is_initialized isend monitored_barrier new_group recv reduce reduce_scatter reduce_scatter_tensor
    scatter send"""
_MPI = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}
__all__ = ["get_local_rank", "init_distributed"]
__all__ += _TORCHS.split()


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start the process group, unless there is one. Any backend but gloo stands for the device's own."""
    found = {"RANK": rank, "WORLD_SIZE": world_size, "MASTER_PORT": distributed_port or -1}
    for name, value in found.items():
        if value >= 0:
            os.environ.setdefault(name, str(value))
    for name, mpis_name in _MPI.items() if auto_mpi_discovery else ():
        if mpis_name in os.environ:
            os.environ.setdefault(name, os.environ[mpis_name])
    device = hardware.local_device()
    if hardware.is_accelerator(device):
        torch.accelerator.set_device_index(device)
    if dist.is_initialized():
        return
    if init_method not in (None, "env://") or (dist_backend == "gloo" and device.type != "cpu"):
        backend = dist_backend if dist_backend == "gloo" else dist.get_default_backend_for_device(device)
        rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        dist.init_process_group(backend, init_method, timeout, world_size, rank)
    else:
        frameworks.start_process_group(device, group_timeout=timeout)


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def __getattr__(name: str) -> Any:
    return getattr(dist, name) if name in __all__ else _absent.refuse(f"deepspeed.comm.{name}")
