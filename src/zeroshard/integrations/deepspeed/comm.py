"""`deepspeed.comm`: torch.distributed, and two functions more."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import hardware
from zeroshard.comm import connect
from zeroshard.integrations.deepspeed import _absent

_TORCHS = """ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all all_to_all_single
    barrier broadcast broadcast_object_list destroy_process_group gather get_global_rank get_rank get_world_size irecv
    is_available is_initialized isend monitored_barrier new_group recv reduce reduce_scatter reduce_scatter_tensor
    scatter send"""
__all__ = ["get_local_rank", "init_distributed"]
__all__ += _TORCHS.split()


def init_distributed(*args: Any, **kwargs: Any) -> None:
    """Start the process group, unless there is one, with the backend that suits the device."""
    device = hardware.local_device()
    if hardware.is_accelerator(device):
        torch.accelerator.set_device_index(device)
    connect.start_process_group(device)


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def __getattr__(name: str) -> Any:
    return getattr(dist, name) if name in __all__ else _absent.refuse(f"deepspeed.comm.{name}")
