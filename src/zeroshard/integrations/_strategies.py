"""What the strategies for Lightning's Trainer and for Fabric have in common."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from zeroshard import Config, ZeroshardError
from zeroshard.config import resolve
from zeroshard.integrations import _models, _settings

PRECISIONS = {"32-true": None, "bf16-mixed": "bf16", "16-mixed": "fp16"}
_DDP_OPTIONS = (
    *("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin"),
    *("process_group_backend", "start_method"),
)


def take_ddp_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove those that are `DDPStrategy`'s, and return the ones that it should get."""
    ddp = {name: options.pop(name) for name in _DDP_OPTIONS if name in options}
    if isinstance(options.get("timeout"), timedelta):  # DDPStrategy's; zeroshard's is a number
        ddp["timeout"] = options.pop("timeout")
    options.pop("find_unused_parameters", None)  # they are always found
    return ddp


def stated(config: _settings.Source | Mapping[str, Any], options: dict[str, Any]) -> Config:
    return resolve(_settings.from_deepspeed(config, "config") if isinstance(config, Mapping) else config, options)


def shares_buffers(config: Config, wanted: bool) -> bool:
    """DeepSpeed never broadcasts them."""
    return wanted and not _models.follows_deepspeed(config)


def scaler_settings(plugin: Any) -> dict[str, Any] | None:
    scaler = getattr(plugin, "scaler", None)
    if scaler is None:
        return None
    state = scaler.state_dict()
    if not state:
        return {"enabled": False}
    return {"init_scale": state["scale"]} | {key: state[key] for key in state if key.startswith(("growth", "backoff"))}


def refuse_splitting(config: Config) -> None:
    for key in ("autotp_size", "autoep_size"):
        if config.file is not None and (config.file.value(key) or 1) > 1:
            raise ZeroshardError(
                f"The config has `{key}`, which splits a transformers model under Trainer, Accelerate or DeepSpeed's "
                "engine. Lightning's loaders and checkpoints know nothing of that. Remove the key."
            )
