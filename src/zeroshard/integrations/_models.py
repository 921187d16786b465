"""How every framework prepares a model, and whose results it then has to give."""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import Config, frameworks
from zeroshard.integrations import _saved_dtypes

_WORTH_SAYING = (
    *("shard_size", "offload_optimizer", "offload_params", "memory_budget", "recompute", "compact_state"),
    "compress_traffic",
)


def follows_deepspeed(config: Config) -> bool:
    """Say whether the job must give DeepSpeed's results, and not DDP's."""
    return config.file is not None and config.file.is_deepspeeds


def on_device(config: Config, device: torch.device | None) -> Config:
    """Return the config with the framework's device, unless it names one itself."""
    return dataclasses.replace(config, device=device) if config.device is None else config


def prepare_once(model: nn.Module, optimizer: Optimizer | None, config: Config, trains: bool = True) -> None:
    """Prepare a model the first time, and again once it has changed. Every rank calls this, and it blocks."""
    if frameworks.prepare_once(model, config, trains, functools.partial(_prepare, model, optimizer)):
        _saved_dtypes.install(model)
        if dist.get_rank() == 0:
            print(f"zeroshard: {_describe(model)}", file=sys.stderr, flush=True)


def _prepare(model: nn.Module, optimizer: Optimizer | None, config: Config) -> None:
    if not follows_deepspeed(config):
        zeroshard.prepare(model, optimizer, config)
        return
    # DeepSpeed broadcasts no buffers. From stage 1 on, it skips a step with a non-finite gradient even in fp32.
    if config.stage > 0 and config.precision == "fp32" and config.loss_scale is None:
        config = dataclasses.replace(config, loss_scale=1.0)
    own = {
        name: buffer.detach().to("cpu", copy=True)
        for name, buffer in model.named_buffers()
        if type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_meta
    }
    zeroshard.prepare(model, optimizer, config)
    for name, buffer in model.named_buffers():
        if name in own and not torch.equal(buffer, values := own[name].to(buffer)):
            buffer.data = values


def _describe(model: nn.Module) -> str:
    config = frameworks.config_of(model)
    size = frameworks.process_group_of(model).size()
    params = list(model.parameters())
    counts = sum(param.numel() for param in params), sum(param.numel() for param in params if param.requires_grad)
    how = [f"stage {config.stage} on {size} rank{'s' * (size > 1)}", config.precision]
    how += [f"{name}={getattr(config, name)}" for name in _WORTH_SAYING if getattr(config, name)]
    line = f"{type(model).__name__}, {counts[0]:,} parameters of which {counts[1]:,} train: {', '.join(how)}"
    defaults = config.file.defaults(config.stage, config.precision) if config.file else []
    return f"{line}. Not stated, and so by default: {', '.join(defaults)}" if defaults else line


def load_schedule(scheduler: Any, state: dict[str, Any], optimizer: Optimizer) -> None:
    """Load a scheduler's state. DeepSpeed drops empty parameter groups, so its own may have too few values."""
    is_filled = [bool(group["params"]) for group in optimizer.param_groups]

    def spread(values: Any) -> Any:
        if not isinstance(values, list) or not 0 < len(values) == sum(is_filled):
            return values
        return [values[max(sum(is_filled[: number + 1]) - 1, 0)] for number in range(len(is_filled))]

    scheduler.load_state_dict({key: spread(value) if "lr" in key else value for key, value in state.items()})


def parameters_of(optimizer: Optimizer) -> set[nn.Parameter]:
    return {param for group in optimizer.param_groups for param in group["params"]}
