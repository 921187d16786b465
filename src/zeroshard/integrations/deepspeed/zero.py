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
from zeroshard import frameworks
from zeroshard.integrations import _settings
from zeroshard.integrations.deepspeed import _absent
from zeroshard.process import hardware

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
        setattr(frameworks.ShardedParameter, name, property(size))
    for name in ("ds_id", "ds_status", "ds_tensor", "ds_persist", "ds_active_sub_modules"):
        refuse = property(lambda _, name=name: _absent.refuse(f"A parameter's `{name}`"))  # type: ignore[misc]
        setattr(frameworks.ShardedParameter, name, refuse)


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
    if not enabled or module is not None or frameworks.is_building():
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
    with frameworks.whole_for_an_edit(listed, modifier_rank is not None and enabled) as is_edit:
        if not is_edit:
            yield
            return
        for param in listed:
            vars(param).update({name: size(param) for name, size in _SIZES.items()})
        yield
        for param in listed:
            for name in _SIZES:
                vars(param).pop(name, None)
            values = param.detach().to(hardware.local_device()).contiguous()
            dist.broadcast(values, modifier_rank)
            param.data.copy_(values)


def register_external_parameter(module: nn.Module, parameter: torch.Tensor) -> None:
    """Any module may use any parameter here, so there is nothing to register."""
