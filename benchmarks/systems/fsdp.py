"""FSDP2. Without resharding after forward it is the peer of stage 2, and with it of stage 3."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from benchmarks.systems.loop import Setting, Step, adamw, ordinary_loop

# Blocks smaller than this share their collectives with their neighbours.
MIN_GROUP_PARAMETERS = 500_000


def set_up(model: nn.Module, setting: Setting, *, reshard: bool) -> Step:
    mesh = init_device_mesh(setting.device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if setting.precision == "bf16" else None)
    offload = CPUOffloadPolicy() if setting.offload else OffloadPolicy()
    for group in _groups(model.blocks):
        fully_shard(group, mesh=mesh, mp_policy=policy, offload_policy=offload, reshard_after_forward=reshard)
    # Backward needs the root's parameters at once, so resharding them would save nothing.
    fully_shard(model, mesh=mesh, mp_policy=policy, offload_policy=offload, reshard_after_forward=False)

    @contextmanager
    def before_last_pass() -> Iterator[None]:
        model.set_requires_gradient_sync(not setting.no_sync)
        model.set_reshard_after_backward(reshard)
        yield
        model.set_requires_gradient_sync(True)
        model.set_reshard_after_backward(True)

    return ordinary_loop(model, adamw(model, setting), before_last_pass)


def _groups(blocks: nn.Sequential) -> Iterator[list[nn.Module]]:
    group: list[nn.Module] = []
    for block in blocks:
        group.append(block)
        if sum(parameter.numel() for member in group for parameter in member.parameters()) >= MIN_GROUP_PARAMETERS:
            yield group
            group = []
    if group:
        yield group
