"""Whether a step must be skipped because a gradient is not finite."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from zeroshard.engine.param import ParamState
from zeroshard.process import streams
from zeroshard.process.hardware import is_accelerator
from zeroshard.tensor import norms


def overflowed(param_states: Sequence[ParamState]) -> bool:
    """Say whether a gradient is not finite in this rank's shards. One with a finite norm need not be read."""
    if not param_states:
        return False
    device = param_states[0].bucket.context.device
    known = [p.grad_shard for p in param_states if p.grad_shard.norm is not None]
    if known and not norms.known_norms(known, device).isfinite().all():
        suspects = param_states  # though a norm can overflow where no value does
    else:
        suspects = [p for p in param_states if p.grad_shard.norm is None]
    finite = [p.grad_shard.read().isfinite().all().to(device) for p in suspects]
    return bool(finite) and not torch.stack(finite).all().item()


def in_plain(params: Sequence[torch.Tensor]) -> bool:
    """Say whether a gradient of these plain parameters has a non-finite value."""
    grads = [param.grad.to_dense() for param in params if param.grad is not None]
    return bool(grads) and not torch.stack([grad.isfinite().all() for grad in grads]).all().item()


def can_stay_on_device(param_states: Sequence[ParamState]) -> bool:
    """Say whether an accelerator can decide by itself. Every rank gets the same answer."""
    contexts = {p.bucket.context for p in param_states}
    return (
        bool(contexts)
        and all(is_accelerator(context.device) for context in contexts)
        and not any(context.model_parallel and context.model_parallel.stage_groups for context in contexts)
        and all(context.tiers.is_all_on_device for context in contexts)
        and all(p.grad_shard.norm is not None for p in param_states)
    )


class OverflowFlag:
    """The decision, on the accelerator. The fused update reads it there, and the host only when it is asked.

    It comes from the gradients' norms, which are the same on all the ranks that hold the same part of the model.
    """

    def __init__(self, param_states: Sequence[ParamState]) -> None:
        device = param_states[0].bucket.context.device
        total = norms.known_norms([p.grad_shard for p in param_states], device).sum(dtype=torch.float32)
        model_parallel = param_states[0].bucket.context.model_parallel
        groups = [p.division.expert_group for p in param_states if p.division and p.division.expert_group]
        if model_parallel is not None:
            groups += model_parallel.tensor_groups
        for group in dict.fromkeys(groups):  # their ranks hold other parts of the model
            dist.all_reduce(total, group=group)
        self.on_device = total.mul_(0).nan_to_num_(1.0)  # 1 if it is infinite or not a number, and else 0
        self.if_set: list[Callable[[], None]] = []  # undo what the host has done as if the step were taken
        self._on_host = self.on_device.to("cpu", non_blocking=True)
        self._copied = torch.accelerator.current_stream(device).record_event()

    def read(self) -> bool:
        """Say whether the step was skipped. It blocks until the device has come this far."""
        streams.block_for(self._copied)
        is_set = bool(self._on_host)
        while self.if_set:
            undo = self.if_set.pop()
            if is_set:
                undo()
        return is_set
