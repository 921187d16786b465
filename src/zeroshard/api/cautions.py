"""What `prepare` warns of: a set-up that works, but is slower, larger or less exact than the user may think."""

from __future__ import annotations

import warnings

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard._compat import is_initialised, local_of, tree_map_only
from zeroshard.checkpoint.objects import Objects, why_not_storable
from zeroshard.config import COMPUTE_DTYPES, Config
from zeroshard.engine.setup.plan import ShardingPlan
from zeroshard.errors import ZeroshardWarning
from zeroshard.layout.sizes import format_bytes
from zeroshard.memory.buffer import HOST
from zeroshard.process import hardware
from zeroshard.tensor import parts
from zeroshard.tensor.sharded import ShardedTensor

_WORTH_A_WARNING = 1 << 16  # bytes
_warned_slow: set[tuple[torch.device, torch.dtype]] = set()


def warn(
    model: nn.Module, optimizer: Optimizer | None, config: Config, plan: ShardingPlan, device: torch.device
) -> None:
    _warn_if_slow(device, config.precision)
    _warn_if_without_masters(plan)
    _warn_if_left_whole(model, config, plan)
    _warn_if_left_on_the_cpu(device, config)
    if optimizer is not None and Objects(optimizer).is_foreign:
        _check_state_after_first_step(optimizer)


def _check_state_after_first_step(optimizer: Optimizer) -> None:
    """Only a step makes the state. If a checkpoint cannot hold it, the user must hear so before hours of training."""
    is_due = True

    def check(optimizer: Optimizer, args: object, kwargs: object) -> None:
        nonlocal is_due
        if is_due and (states := list(optimizer.state.values())):
            is_due = False  # torch cannot remove a hook while it runs them
            states = tree_map_only(torch.Tensor, local_of, Objects(optimizer).apart(states, ""))
            if cause := why_not_storable(states, ("optimizer.state",)):
                message = f"zeroshard.save() will refuse this optimizer. Save its state_dict() instead. {cause}"
                warnings.warn(message, ZeroshardWarning, stacklevel=3)

    if is_initialised(optimizer):
        optimizer.register_step_post_hook(check)


def _warn_if_slow(device: torch.device, precision: str) -> None:
    dtype = COMPUTE_DTYPES[precision]
    if dtype is not None and (device, dtype) not in _warned_slow and not hardware.computes_natively(device, dtype):
        _warned_slow.add((device, dtype))
        warnings.warn(
            f"This {device.type} device has no fast {precision} arithmetic, so training will be much slower than with "
            'precision="fp32".',
            ZeroshardWarning,
            stacklevel=4,
        )


def _warn_if_left_on_the_cpu(device: torch.device, config: Config) -> None:
    if device == HOST and config.device is None and (accelerator := hardware.accelerator_type()):
        warnings.warn(
            f"The model is on the CPU and will train there, though this machine has a {accelerator} device. "
            f'Pass device="{accelerator}" to move it there bucket by bucket, or device="cpu" to stay.',
            ZeroshardWarning,
            stacklevel=4,
        )


def _warn_if_left_whole(model: nn.Module, config: Config, plan: ShardingPlan) -> None:
    sizes = {}
    for name, param in model.named_parameters() if config.stage == 3 else ():
        found = parts.parts_of(param).values() or [local_of(param)]
        if param not in plan.ignored and not any(isinstance(part, ShardedTensor) for part in found):
            sizes[name] = param.numel() * param.element_size() if param.layout == torch.strided else 0
    if sum(sizes.values()) >= _WORTH_A_WARNING:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
        listed = ", ".join(f"{name} ({format_bytes(sizes[name])})" for name in largest)
        warnings.warn(
            f"Frozen parameters of {format_bytes(sum(sizes.values()))} are of a kind that cannot be sharded, and "
            f"stay whole on every rank: {listed}{', and others' * (len(sizes) > 3)}.",
            ZeroshardWarning,
            stacklevel=4,
        )


def _warn_if_without_masters(plan: ShardingPlan) -> None:
    for bucket in plan.buckets:
        first = bucket[0]
        if first.param.requires_grad and first.dtype.itemsize == 2:
            precision = "bf16" if first.dtype == torch.bfloat16 else "fp16"
            warnings.warn(
                f"{first.name} trains in {first.dtype} with no fp32 master, so small updates will be rounded away. "
                f'Pass precision="{precision}", or convert the model to fp32.',
                ZeroshardWarning,
                stacklevel=4,
            )
            return
