"""Accelerate's `mixed_precision="fp8"`: bf16, with the linear layers that torchao converts."""

from __future__ import annotations

import os
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import accelerate.utils
from torch import nn

from zeroshard import Config, ZeroshardError, frameworks

_BACKENDS = {"AORecipeKwargs": "AO", "TERecipeKwargs": "TE", "MSAMPRecipeKwargs": "MSAMP"}
_NAMES = {"TE": "Transformer Engine", "MSAMP": "MS-AMP"}


def recipe_for(given: dict[str, Any], config: Config, is_asked_for: bool) -> Any:
    """Return torchao's recipe, and see that an Accelerator's arguments have it. Without fp8 it is None."""
    is_in_file = config.file is not None and config.file.value("fp8")
    if not (is_asked_for or is_in_file):
        return None
    handlers = list(given.get("kwargs_handlers") or ())
    recipes = [each for each in handlers if type(each).__name__.endswith("RecipeKwargs")]
    _refuse_other_backends(recipes)
    if not recipes:
        pads = config.file.value("fp8.pad_inner_dim") if config.file else None
        recipes = [accelerate.utils.AORecipeKwargs(**{} if pads is None else {"pad_inner_dim": pads})]
        given["kwargs_handlers"] = [*handlers, *recipes]
    return recipes[0]


def _refuse_other_backends(recipes: Iterable[Any]) -> None:
    backends = [_BACKENDS.get(type(recipe).__name__) or recipe.backend for recipe in recipes]
    for backend in backends or [os.environ.get("ACCELERATE_FP8_BACKEND", "AO").upper()]:
        if backend not in ("AO", "NO"):
            raise ZeroshardError(
                f"fp8 with {_NAMES.get(backend, backend)} is not supported, since it brings parameters and optimizers "
                "of its own. Use torchao: pass AORecipeKwargs, or write `backend: AO` under `fp8_config`."
            )
    if find_spec("torchao") is None:
        raise ZeroshardError("fp8 needs torchao. Install it: pip install torchao")


def convert(model: nn.Module, recipe: Any) -> None:
    """Convert the layers that Accelerate would. They keep their parameters, which an optimizer may hold."""
    if not frameworks.is_prepared(model) and not frameworks.fp8_layers_of(model):
        settings = recipe.config and frameworks.without_fp8_all_gather(recipe.config)
        accelerate.utils.convert_model_to_fp8_ao(model, settings, recipe.module_filter_func)
