"""What `from_pretrained` needs beside the weights, as JSON that a checkpoint can carry for a later export."""

from __future__ import annotations

import json
import sys
import warnings
from typing import Any

import torch
from torch import nn

from zeroshard.checkpoint.tensorfile import name_of
from zeroshard.errors import ZeroshardWarning

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"


def describe(model: nn.Module) -> dict[str, Any]:
    """A transformers model's config files, and the names that `from_pretrained` ties to others. Empty for any other."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(model, modeling.PreTrainedModel):
        return {"files": {}, "tied": []}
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
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    tied = [name for name, source in declared.items() if name in weights and weights[name] is weights.get(source)]
    return {"files": files, "tied": tied}


def config_files(description: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """The files to write beside weights that are mostly of `dtype`."""
    files = {name: description["files"][name] for name in (CONFIG, GENERATION_CONFIG) if name in description["files"]}
    if CONFIG in files and dtype is not None:
        files[CONFIG] = _with_dtype({**files[CONFIG], "dtype": None}, name_of(dtype))
    return files


def _with_dtype(config: Any, dtype: str) -> Any:
    """The configs of sub-models are nested, and may each name a dtype."""
    if not isinstance(config, dict):
        return config
    return {key: dtype if key in ("dtype", "torch_dtype") else _with_dtype(item, dtype) for key, item in config.items()}
