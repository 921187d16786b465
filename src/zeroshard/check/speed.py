"""Times a step at stage 3 beside FSDP2's, on the same model and in the same job."""

from __future__ import annotations

import gc
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import zeroshard
from zeroshard.check.exchange import largest_of_all_ranks
from zeroshard.check.results import Outcome, Result
from zeroshard.demo.model import BYTE_VALUES, GPT
from zeroshard.process import hardware

_WARM_UP, _STEPS = 5, 5
_DEPTH = 8


def time_beside_fsdp2(device: torch.device) -> Result:
    """Both compute in bf16 where a GPU can, sum gradients in fp32, clip, and use the fused AdamW."""
    width, rows, length = _sizes_for(device)
    in_bf16 = hardware.is_accelerator(device) and hardware.computes_natively(device, torch.bfloat16)
    seconds = []
    for shard in (_with_fsdp2, _with_zeroshard):
        with device:
            model = GPT(width=width, depth=_DEPTH, heads=width // 64, context=length)
        parameters = sum(param.numel() for param in model.parameters())
        shard(model, device, in_bf16)
        seconds.append(_seconds_a_step(model, torch.randint(BYTE_VALUES, (rows, length), device=device)))
        del model
        gc.collect()
    theirs, ours = seconds
    model_size = f"{parameters / 1e6:.0f}M parameters, {rows * length} tokens a rank, {'bf16' if in_bf16 else 'fp32'}"
    return Result(Outcome.PASSED, f"{1000 * ours:.0f} ms, {ours / theirs:.2f} of FSDP2's ({model_size})")


def _sizes_for(device: torch.device) -> tuple[int, int, int]:
    """Return the model's width, and a batch's rows and length: enough to keep a GPU busy, and to fit on one."""
    if device.type != "cuda":
        return 128, 1, 32
    free, _ = torch.accelerator.get_memory_info(device)
    lacks_room, _ = largest_of_all_ranks(free < 24e9)
    return (768, 2, 1024) if lacks_room else (2048, 4, 2048)


def _with_fsdp2(model: GPT, device: torch.device, in_bf16: bool) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if in_bf16 else None, torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def _with_zeroshard(model: GPT, device: torch.device, in_bf16: bool) -> None:
    zeroshard.prepare(model, config=zeroshard.Config(stage=3, precision="bf16" if in_bf16 else "fp32", device=device))


def _seconds_a_step(model: nn.Module, tokens: torch.Tensor) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    seconds = []
    for _ in range(_WARM_UP + _STEPS):
        began = time.perf_counter()
        loss = F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - began)
    return largest_of_all_ranks(statistics.median(seconds[_WARM_UP:]))[0]
