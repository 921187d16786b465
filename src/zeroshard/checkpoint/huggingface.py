"""What `from_pretrained` needs beside the weights, as JSON that a checkpoint can carry for a later export."""

from __future__ import annotations

import json
import re
import sys
import warnings
from typing import Any

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.checkpoint.tensorfile import name_of
from zeroshard.errors import ZeroshardWarning

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_DIFFUSERS_STEM = "diffusion_pytorch_model"


def describe(model: nn.Module) -> dict[str, Any]:
    """What `save_pretrained` would do with a model of transformers or diffusers.

    That is its config files, the names that it leaves out, the name of its weights' file, and how it cuts them up.
    """
    if _is_instance(model, "diffusers.models.modeling_utils", "ModelMixin"):
        config = json.loads(model.to_json_string())  # type: ignore[operator]
        return {"files": {CONFIG: config}, "tied": [], "stem": _DIFFUSERS_STEM}
    if not _is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
        return {"files": {}, "tied": []}
    return _describe_transformer(model)


def _is_instance(model: nn.Module, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def _describe_transformer(model: Any) -> dict[str, Any]:
    configs = {CONFIG: model.config, GENERATION_CONFIG: model.generation_config if model.can_generate() else None}
    files = {}
    for name, config in configs.items():
        try:
            if config is not None:
                files[name] = json.loads(config.to_json_string())
        except (TypeError, ValueError) as error:  # no reason to lose the weights
            warnings.warn(f"Exports of this model will lack {name}: {error}", ZeroshardWarning, stacklevel=2)
    if CONFIG in files:
        files[CONFIG]["architectures"] = [type(model).__name__]
    weights = dict(model.named_parameters(remove_duplicate=False))
    tied = [name for name, source in _ties(model).items() if name in weights and weights[name] is weights.get(source)]
    tied += getattr(model, "_keys_to_ignore_on_save", None) or ()
    views = _saved_views(model, tied)
    return {"files": files, "tied": tied} | ({"views": views} if views else {})


def _ties(model: Any) -> dict[str, str]:
    """The weights that transformers ties as it loads, each with the one that it is tied to."""
    if hasattr(model, "all_tied_weights_keys"):
        return model.all_tied_weights_keys or {}
    first_names = {param: name for name, param in model.named_parameters()}  # before version 5, it lists only patterns
    return {
        name: first_names[param]
        for name, param in model.named_parameters(remove_duplicate=False)
        if name != first_names[param] and any(re.search(each, name) for each in model._tied_weights_keys or ())
    }


def _saved_views(model: nn.Module, left_out: list[str]) -> dict[str, list[Any]]:
    """transformers saves some weights under other names, and a block of experts as a tensor for each.

    Its own code for that is run on meta tensors, with copies turned into views. So each new name gets the weight that
    it comes from, and its shape, strides and offset there.
    """
    conversions = sys.modules.get("transformers.core_model_loading")
    if conversions is None:  # before version 5, it saves a model's own keys
        return {}

    state = {
        name: torch.empty(value.shape, device="meta")
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, torch.Tensor) and name not in left_out
    }
    sources = {_compat.storage_id(tensor): name for name, tensor in state.items()}

    def without_copies(operation: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            torch.ops.aten.alias(args[0]) if operation is torch.ops.aten.clone.default else operation(*args, **kwargs)
        )

    try:
        with _compat.Intercepting(without_copies):
            saved = conversions.revert_weight_conversion(model, dict(state))  # type: ignore[arg-type]
        return {
            name: [sources[_compat.storage_id(view)], list(view.shape), list(view.stride()), view.storage_offset()]
            for name, view in saved.items()
            if view is not state.get(name)
        }
    except Exception as error:  # it computes a weight from others. `from_pretrained` takes the model's own names too
        message = f"Exports will have the model's own keys, and not those of save_pretrained: {error!r}"
        warnings.warn(message, ZeroshardWarning, stacklevel=2)
        return {}


def stem_of(description: dict[str, Any]) -> str:
    """How the names of the weights' files begin."""
    return _DIFFUSERS_STEM if description.get("stem") == _DIFFUSERS_STEM else "model"


def config_files(description: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """The files to write beside weights that are mostly of `dtype`."""
    files = {name: description["files"][name] for name in (CONFIG, GENERATION_CONFIG) if name in description["files"]}
    if CONFIG in files and dtype is not None and stem_of(description) != _DIFFUSERS_STEM:
        files[CONFIG] = _with_dtype({**files[CONFIG], "dtype": None}, name_of(dtype))
    return files


def _with_dtype(config: Any, dtype: str) -> Any:
    """The configs of sub-models are nested, and may each name a dtype."""
    if not isinstance(config, dict):
        return config
    return {key: dtype if key in ("dtype", "torch_dtype") else _with_dtype(item, dtype) for key, item in config.items()}
