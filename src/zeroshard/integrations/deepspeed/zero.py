"""`deepspeed.zero`: building a model sharded, and editing its weights on one rank."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from zeroshard.engine.param import state_of
from zeroshard.engine.setup import staging
from zeroshard.integrations import _settings, _together
from zeroshard.integrations.deepspeed import _absent
from zeroshard.process import hardware
from zeroshard.tensor.sharded import ShardedParameter, with_addresses

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]
__getattr__ = _absent.module_getattr(__name__)
_TUNING = ("mem_efficient_linear", "pin_memory", "dtype")
_SIZES = {"ds_shape": lambda param: param.shape, "ds_numel": lambda param: param.numel()}


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def _describe_parameters() -> None:
    """Scripts guard their use of DeepSpeed's partitions with `hasattr(param, "ds_id")`, which must stay false."""
    for name, size in _SIZES.items():
        setattr(ShardedParameter, name, property(size))
    for name in ("ds_id", "ds_status", "ds_tensor", "ds_persist", "ds_active_sub_modules"):
        setattr(ShardedParameter, name, property(lambda _, name=name: _absent.refuse(f"A parameter's `{name}`")))  # type: ignore[misc]


_describe_parameters()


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
    """If every rank enters it, what `modifier_rank` does to the parameters within it reaches them all.

    Otherwise it only gives them addresses, since a sharded parameter reads as a whole one anywhere.
    """
    given = [params] if params is None or isinstance(params, torch.Tensor) else params
    listed: list[Any] = list(dict.fromkeys(param for param in given if param is not None))
    if modifier_rank is None or not enabled or not (staging.is_building() or _all_have_come(listed)):
        with with_addresses(listed):
            yield
        return
    staged = {param: param._staging for param in listed if isinstance(param, staging.StagedParameter)}
    for param in staged:
        staging.unstage(param)
    with zeroshard.gathered(listed):
        for param in listed:
            vars(param).update({name: size(param) for name, size in _SIZES.items()})
        yield
        for param in listed:
            for name in _SIZES:
                vars(param).pop(name, None)
            values = param.detach().to(hardware.local_device()).contiguous()
            dist.broadcast(values, modifier_rank)
            param.data.copy_(values)
    for param, its_staging in staged.items():
        its_staging.shard(param)


def _all_have_come(params: list[torch.Tensor]) -> bool:
    """Below stage 3 DeepSpeed's does nothing, so one rank alone may enter it."""
    sharded = next((param for param in params if isinstance(param, ShardedParameter)), None)
    if sharded is None:
        return False
    p = state_of(sharded)
    if p is None or p.engine.config.stage == 3:
        return True
    return _together.all_have_come(p.bucket.context.session, "GatheredParameters", len(params))


def register_external_parameter(module: nn.Module, parameter: torch.Tensor) -> None:
    """Any module may use any parameter here, so there is nothing to register."""
