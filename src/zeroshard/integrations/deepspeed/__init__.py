"""DeepSpeed's everyday interface, on zeroshard. docs/drop-in.md lists it, and anything else raises by name."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from torch import nn

from zeroshard import configfile
from zeroshard.config import resolve
from zeroshard.configfile import document
from zeroshard.errors import ZeroshardError
from zeroshard.integrations import _settings
from zeroshard.integrations.deepspeed import _absent, comm, ops, utils, zero
from zeroshard.integrations.deepspeed.accelerator import get_accelerator
from zeroshard.integrations.deepspeed.comm import init_distributed
from zeroshard.integrations.deepspeed.engine import DeepSpeedEngine
from zeroshard.integrations.deepspeed.utils import logger

__all__ = [
    "DeepSpeedEngine",
    "__version__",
    "add_config_arguments",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "logger",
    "ops",
    "utils",
    "zero",
]
__version__ = "0.20.3"  # of DeepSpeed, whose behaviour this has
__getattr__ = _absent.module_getattr(__name__)


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Shard the model. Returns the engine, the optimizer, a loader of `training_data` and the scheduler.

    Without a config it takes the file of `zeroshard launch`. Every rank calls this, and it blocks.
    """
    for name, value in (("mpu", mpu), ("mesh_param", mesh_param)):
        if value is not None:
            _absent.refuse(f"deepspeed.initialize({name}=...)")
    if not isinstance(model, nn.Module):
        raise ZeroshardError("deepspeed.initialize() needs the model. Pass it as `model=`.")
    given = [each for each in (config or config_params, getattr(args, "deepspeed_config", None)) if each is not None]
    if len(given) > 1:
        raise ZeroshardError("deepspeed.initialize() is given `config`, and `args.deepspeed_config` too. Drop one.")
    if not given and configfile.handed_on() is None:
        raise ZeroshardError(
            "deepspeed.initialize() has no config. Pass `config=`, or use `zeroshard launch --config`."
        )
    init_distributed()
    if hasattr(args, "local_rank"):
        args.local_rank = comm.get_local_rank()
    resolved = _settings.from_deepspeed(given[0], "config") if given else resolve(None, {})
    engine = DeepSpeedEngine(model, resolved, optimizer, model_parameters, lr_scheduler, collate_fn)
    engine.config = _as_dict(given[0] if given else engine.file.path)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def _as_dict(config: Any) -> dict[str, Any]:
    if not isinstance(config, str | os.PathLike):
        return config
    is_text = isinstance(config, str) and config.lstrip().startswith("{")
    nodes = document.parse_text(str(config), Path("config")) if is_text else document.parse(Path(config).expanduser())
    return {name: node.plain() for name, node in nodes.items()}


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    parser.add_argument("--deepspeed_config", help="a DeepSpeed config file")
    return parser
