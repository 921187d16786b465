"""For `prepare`: torchao's `Float8Linear`, which casts an ordinary weight to fp8 as it computes."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zeroshard.api.replacing import replacing_parameters
from zeroshard.config import Config
from zeroshard.errors import ZeroshardError


def layers_of(model: nn.Module) -> list[Any]:
    module = sys.modules.get("torchao.float8.float8_linear")
    return [] if module is None else [each for each in model.modules() if isinstance(each, module.Float8Linear)]


def unwrap_weights(model: nn.Module, optimizer: Optimizer | None) -> None:
    """Undo `enable_fsdp_float8_all_gather`, whose wrapper around each weight serves only FSDP2's all-gather."""
    layers = [layer for layer in layers_of(model) if layer.config.enable_fsdp_float8_all_gather]
    if not layers:
        return
    with replacing_parameters(model, optimizer):
        for layer in layers:
            layer.config = without_all_gather(layer.config)
            if hasattr(layer.weight, "fsdp_pre_all_gather"):
                layer.weight = nn.Parameter(layer.weight._tensor, layer.weight.requires_grad)


def without_all_gather(recipe: Any) -> Any:
    return dataclasses.replace(recipe, enable_fsdp_float8_all_gather=False)


def check(model: nn.Module, config: Config) -> None:
    """Refuse a file that asks for fp8, if no framework has converted the model."""
    if config.file is not None and config.file.value("fp8") and not layers_of(model):
        raise ZeroshardError(
            f"{config.file.path} has `mixed_precision: fp8`, but no layer of the model computes in fp8. Call torchao's "
            "convert_to_float8_training(model) first, or let Accelerator.prepare() do that."
        )
