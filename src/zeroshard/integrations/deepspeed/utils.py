"""`deepspeed.utils`: whole values of sharded tensors, and a few conveniences."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from zeroshard.engine.param import state_of
from zeroshard.integrations.deepspeed import _absent

__all__ = [
    "RepeatingLoader",
    "logger",
    "recursive_getattr",
    "recursive_setattr",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "set_z3_leaf_modules",
]
__getattr__ = _absent.module_getattr(__name__)
logger = logging.getLogger("DeepSpeed")


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor:
    return param.detach().clone()


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    return None if param.grad is None else param.grad.clone()


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    p = state_of(param)
    states = (optimizer.state.get(param, {}) for optimizer in (p.engine.optimizers if p else ()))
    return next((state[optim_state_key].clone() for state in states if optim_state_key in state), None)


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
