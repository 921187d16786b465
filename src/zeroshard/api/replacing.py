"""For `prepare`: lets another library replace a model's parameters, though an optimizer holds the old ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard.optim.adoption import every_optimizer


@contextlib.contextmanager
def replacing_parameters(model: nn.Module, optimizer: Optimizer | None) -> Iterator[None]:
    """After the block, the weights that were tied are tied again, and every optimizer has the new parameters."""
    before = dict(model.named_parameters(remove_duplicate=False))
    yield
    new: dict[torch.Tensor, Any] = {}
    for name, old in before.items():
        set_parameter(model, name, new.setdefault(old, model.get_parameter(name)))
    for each in [*every_optimizer(), *([optimizer] if isinstance(optimizer, Optimizer) else [])]:
        for group in each.param_groups:
            group["params"][:] = [new.get(param, param) for param in group["params"]]


def set_parameter(model: nn.Module, name: str, param: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, param)
