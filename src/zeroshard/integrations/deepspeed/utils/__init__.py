"""`deepspeed.utils`: whole values of sharded tensors, and a few conveniences."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist

from zeroshard import _compat, frameworks
from zeroshard.errors import ZeroshardError
from zeroshard.integrations.deepspeed import _absent
from zeroshard.integrations.deepspeed.utils import zero_to_fp32
from zeroshard.layout.sizes import format_bytes
from zeroshard.process import hardware

__all__ = [
    "RepeatingLoader",
    "clone_tensors_for_torch_save",
    "log_dist",
    "logger",
    "recursive_getattr",
    "recursive_setattr",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "see_memory_usage",
    "set_z3_leaf_modules",
    "zero_to_fp32",
]
__getattr__ = _absent.module_getattr(__name__)
logger = logging.getLogger("DeepSpeed")


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    rank = dist.get_rank() if dist.is_initialized() else None
    if rank is None or {-1, rank} & set(ranks or ()):
        logger.log(level, "[Rank %s] %s", rank or 0, message)


def see_memory_usage(message: str, force: bool = False) -> None:
    if not force or (dist.is_initialized() and dist.get_rank() != 0):
        return
    sizes = {"this process's resident memory": psutil.Process().memory_info().rss}
    if hardware.is_accelerator(hardware.local_device()):
        sizes["allocated on the device"] = torch.accelerator.memory_allocated()
        sizes["its peak since the last call"] = torch.accelerator.max_memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
    print(f"{message}: {', '.join(f'{name} {format_bytes(size)}' for name, size in sizes.items())}", flush=True)


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    return _compat.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), item)


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor:
    return param.detach().clone()


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    param.data.copy_(value)


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    grad = frameworks.gradient_of(param)
    return None if grad is None else grad.clone()


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    _required(frameworks.gradient_of(param), "gradient. Call it between backward() and step()").copy_(value)


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    state = _state(param, optim_state_key)
    return None if state is None else state.clone()


def safe_set_full_optimizer_state(param: torch.Tensor, value: torch.Tensor, optim_state_key: str) -> None:
    _required(_state(param, optim_state_key), f"`{optim_state_key}`. Call it after the first step").copy_(value)


def _state(param: torch.Tensor, key: str) -> torch.Tensor | None:
    states = (optimizer.state.get(param, {}) for optimizer in frameworks.optimizers_of(param))
    return next((state[key] for state in states if key in state), None)


def _required(tensor: torch.Tensor | None, lacks: str) -> torch.Tensor:
    if tensor is None:
        raise ZeroshardError(f"This parameter has no {lacks}.")
    return tensor


def set_z3_leaf_modules(model: torch.nn.Module, leaf_module_classes: Any, *args: Any) -> list[torch.nn.Module]:
    """Returns the modules of these classes. Nothing need be done to them, since ranks may run different experts."""
    names = {getattr(each, "__name__", each) for each in leaf_module_classes}
    return [module for module in model.modules() if type(module).__name__ in names]


def recursive_getattr(model: torch.nn.Module, module_name: str) -> torch.nn.Module:
    return model.get_submodule(module_name)


def recursive_setattr(model: torch.nn.Module, module_name: str, module: torch.nn.Module) -> None:
    model.set_submodule(module_name, module)


class RepeatingLoader:
    """Starts its loader again whenever that ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self._batches = iter(self.loader)
        return next(self._batches)
