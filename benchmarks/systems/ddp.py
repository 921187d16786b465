"""DistributedDataParallel, alone or with torch's ZeroRedundancyOptimizer."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.systems.loop import ADAMW, Setting, Step, adamw, ordinary_loop, trainable


def set_up(model: nn.Module, setting: Setting, *, shard_optimizer: bool) -> Step:
    bf16 = setting.precision == "bf16"
    wrapper = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    if bf16 and setting.device.type == "cuda":  # torch offers the hook on NCCL only.
        wrapper.register_comm_hook(None, bf16_compress_hook)
    if shard_optimizer:
        # One broadcast for each rank's parameters, in place of one for each parameter.
        optimizer = ZeroRedundancyOptimizer(
            trainable(model), torch.optim.AdamW, parameters_as_bucket_view=True, lr=setting.learning_rate, **ADAMW
        )
    else:
        optimizer = adamw(model, setting)
    autocast = partial(torch.autocast, setting.device.type, torch.bfloat16) if bf16 else nullcontext
    return ordinary_loop(wrapper, optimizer, wrapper.no_sync if setting.no_sync else nullcontext, autocast)
