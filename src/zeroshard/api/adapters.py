"""For `stream_weights`: folds peft's LoRA adapters into copies of their base weights."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.errors import ZeroshardError
from zeroshard.tensor import parts

Read = Callable[[torch.Tensor, torch.dtype | None], torch.Tensor]  # gives a whole copy, in that dtype or in its own
Recipes = dict[str, "Recipe"]


class Recipe(NamedTuple):
    """How one tensor of the stream is made. `make` may read only the `ingredients`."""

    ingredients: list[tuple[torch.Tensor, torch.dtype | None]]
    make: Callable[[Read], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor, dtype: torch.dtype | None) -> Recipe:
        return cls([(tensor, dtype)], lambda read: read(tensor, dtype))


def merged(model: nn.Module, recipes: Recipes, dtype: torch.dtype | None) -> Recipes:
    """Return the recipes of the model that `merge_and_unload` would give, with its quantised weights dequantised."""
    if "peft" not in sys.modules:
        return recipes
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    # Inner modules come first, since each change of names is made under the old name of its module.
    for name, module in reversed(list(model.named_modules(remove_duplicate=False))):
        prefix = f"{name}." if name else ""
        if (weight := module._parameters.get("weight")) is not None and parts.parts_of(weight):
            dequantised = {"weight": _dequantised(name, module, dtype)}
            bias = {"bias": recipes[f"{prefix}bias"]} if f"{prefix}bias" in recipes else {}
            recipes = _replaced(recipes, prefix, dequantised | bias)
        elif isinstance(module, BaseTunerLayer):
            recipes = _replaced(recipes, prefix, _folded(name, module, _within(recipes, f"{prefix}base_layer.")))
        elif isinstance(module, AuxiliaryTrainingWrapper):
            recipes = _replaced(recipes, prefix, _within(recipes, prefix + _copy_in_use(name, module)))
        elif isinstance(module, PeftModel):
            if module.active_peft_config.is_prompt_learning:
                _refuse(name or "The model", type(module.active_peft_config).__name__)
            recipes = _replaced(recipes, prefix, _within(recipes, f"{prefix}base_model.model."))
    return recipes


def _within(recipes: Recipes, prefix: str) -> Recipes:
    return {name.removeprefix(prefix): recipe for name, recipe in recipes.items() if name.startswith(prefix)}


def _replaced(recipes: Recipes, prefix: str, new: Recipes) -> Recipes:
    """Put these in the place of all whose names have the prefix."""
    result = {}
    for name, recipe in recipes.items():
        if not name.startswith(prefix):
            result[name] = recipe
        elif new:
            result |= {prefix + short: each for short, each in new.items()}
            new = {}
    return result


def _refuse(name: str, kind: str) -> NoReturn:
    raise ZeroshardError(
        f"{name} has {kind}, which merge_adapters cannot fold. It folds plain LoRA on linear layers and embeddings. "
        "Stream without the option, and have the inference engine apply the adapter."
    )


def _copy_in_use(name: str, wrapper: Any) -> str:
    if not hasattr(wrapper, "modules_to_save"):
        _refuse(name, f"a {type(wrapper).__name__}")
    active = [each for each in wrapper.active_adapters if each in wrapper.modules_to_save]
    return f"modules_to_save.{active[0]}." if active and not wrapper.disable_adapters else "original_module."


def _folded(name: str, layer: Any, base: Recipes) -> Recipes:
    """Return the recipes of a base layer with its adapters."""
    from peft.tuners.lora import LoraLayer

    if not isinstance(layer, LoraLayer) or hasattr(layer, "parameter_name"):
        _refuse(name, f"a {type(layer).__module__.removeprefix('peft.tuners.')}.{type(layer).__name__}")
    for adapter in () if layer.disable_adapters or layer.merged else layer.active_adapters:
        if adapter in layer.lora_variant:
            _refuse(name, f"a {type(layer.lora_variant[adapter]).__name__}")
        if adapter in layer.lora_embedding_A:
            factors = layer.lora_embedding_B[adapter], layer.lora_embedding_A[adapter]
            base["weight"] = _plus_product(base["weight"], *factors, layer.scaling[adapter], is_transposed=True)
        elif adapter in layer.lora_A:
            up, down = layer.lora_B[adapter], layer.lora_A[adapter]
            if not isinstance(down, nn.Linear):
                _refuse(name, f"LoRA on a {type(down).__name__}")
            if up.bias is not None:
                _refuse(name, "lora_bias")
            is_transposed = getattr(layer, "fan_in_fan_out", False)
            base["weight"] = _plus_product(
                base["weight"], up.weight, down.weight, layer.scaling[adapter], is_transposed
            )
    return base


def _plus_product(base: Recipe, up: torch.Tensor, down: torch.Tensor, scale: float, is_transposed: bool) -> Recipe:
    def make(read: Read) -> torch.Tensor:
        weight, left, right = base.make(read), read(up, None).float(), read(down, None).float()
        if is_transposed:
            left, right = right.T, left.T
        return torch.addmm(weight.float(), left, right, alpha=scale).to(weight.dtype)

    return Recipe([*base.ingredients, (up, None), (down, None)], make)


def _dequantised(name: str, module: Any, dtype: torch.dtype | None) -> Recipe:
    weight = module.weight
    if _compat.inner_tensors(weight) is not None:  # torchao's
        return Recipe([(weight, None)], lambda read: read(weight, None).dequantize().to(dtype or weight.dtype))
    if getattr(weight, "quant_state", None) is not None:
        make = functools.partial(_from_4_bits, weight, dtype)
    elif hasattr(weight, "SCB"):
        make = functools.partial(_from_8_bits, module, dtype)
    else:
        _refuse(name, f"a quantised weight of the class {type(weight).__name__}")
    return Recipe([(tensor, None) for tensor in parts.tensors_near(module) if tensor is not module.bias], make)


def _from_4_bits(weight: Any, dtype: torch.dtype | None, read: Read) -> torch.Tensor:
    from bitsandbytes.functional import dequantize_4bit

    def whole(state: Any) -> Any:
        state = copy.copy(state)
        state.absmax = read(state.absmax, None)
        state.state2 = state.state2 and whole(state.state2)
        return state

    return dequantize_4bit(read(weight, None), whole(weight.quant_state)).to(dtype=dtype)


def _from_8_bits(module: Any, dtype: torch.dtype | None, read: Read) -> torch.Tensor:
    """The layer takes its rows' scales from the weight at its first call."""
    scales = module.weight.SCB if module.weight.SCB is not None else module.state.SCB
    return (read(module.weight, None) * (read(scales, None)[:, None] / 127)).to(dtype=dtype)
