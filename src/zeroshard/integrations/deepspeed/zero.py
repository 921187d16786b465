"""`deepspeed.zero`: building a model sharded, and editing its weights on one rank."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from zeroshard import hardware
from zeroshard.engine import staging
from zeroshard.engine.param import state_of
from zeroshard.integrations import _settings
from zeroshard.integrations.deepspeed import _absent

__all__ = ["GatheredParameters", "Init", "register_external_parameter"]
__getattr__ = _absent.module_getattr(__name__)
_TUNING = ("mem_efficient_linear", "pin_memory", "dtype")


def Init(
    module: nn.Module | None = None,
    data_parallel_group: dist.ProcessGroup | None = None,
    *,
    remote_device: str | None = None,
    config_dict_or_path: Any = None,
    config: Any = None,
    enabled: bool = True,
    **others: Any,
) -> contextlib.AbstractContextManager[None]:
    """`zeroshard.sharded_init`. A `module` that exists already is sharded by `initialize`."""
    for name in (name for name, value in others.items() if value and name not in _TUNING):
        _absent.refuse(f"deepspeed.zero.Init({name}=...)")
    if data_parallel_group not in (None, dist.group.WORLD):
        _absent.refuse("deepspeed.zero.Init(data_parallel_group=...)")
    if not enabled or module is not None or staging.is_building():
        return contextlib.nullcontext()
    source = config_dict_or_path or config
    options = {"stage": 3} | ({"offload_params": "cpu"} if remote_device == "cpu" else {})
    return zeroshard.sharded_init(source and _settings.from_deepspeed(source, "config"), **options)


@contextlib.contextmanager
def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor | None] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """What `modifier_rank` does to the parameters within it reaches every rank. Every rank enters it.

    Without one it does nothing, since a sharded parameter reads as a whole one anywhere.
    """
    given = [params] if params is None or isinstance(params, torch.Tensor) else params
    listed: list[Any] = list(dict.fromkeys(param for param in given if param is not None))
    is_sharded = staging.is_building() or any(state_of(p) or isinstance(p, staging.StagedParameter) for p in listed)
    if modifier_rank is None or not enabled or not is_sharded:
        yield
        return
    staged = {param: param._staging for param in listed if isinstance(param, staging.StagedParameter)}
    for param in staged:
        staging.unstage(param)
    with zeroshard.gathered(listed):
        yield
        for param in listed:
            values = param.detach().to(hardware.local_device()).contiguous()
            dist.broadcast(values, modifier_rank)
            param.data.copy_(values)
    for param, its_staging in staged.items():
        its_staging.shard(param)


def register_external_parameter(module: nn.Module, parameter: torch.Tensor) -> None:
    """Any module may use any parameter here, so there is nothing to register."""
