"""DeepSpeed's everyday interface, on zeroshard. docs/reference/frameworks.md lists it. All else raises by name."""

from __future__ import annotations

import argparse
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard import Config, configfile, frameworks
from zeroshard.config import COMPUTE_DTYPES, fill, resolve
from zeroshard.errors import ZeroshardError
from zeroshard.integrations import _models, _settings
from zeroshard.integrations.deepspeed import _absent, checkpointing, comm, ops, runtime, utils, zero
from zeroshard.integrations.deepspeed.accelerator import get_accelerator
from zeroshard.integrations.deepspeed.comm import init_distributed
from zeroshard.integrations.deepspeed.engine import DeepSpeedEngine
from zeroshard.integrations.deepspeed.utils import log_dist, logger
from zeroshard.integrations.startup.zeroshard_drop_in import DEEPSPEED_VERSION
from zeroshard.process import hardware

__all__ = [
    "DEEPSPEED_ENVIRONMENT_NAME",
    "DeepSpeedEngine",
    "__version__",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "log_dist",
    "logger",
    "ops",
    "runtime",
    "utils",
    "version",
    "zero",
]
__version__ = version = DEEPSPEED_VERSION
DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"  # `accelerate launch` imports it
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
    init_distributed(distributed_port=distributed_port)
    if hasattr(args, "local_rank"):
        args.local_rank = comm.get_local_rank()
    resolved = _settings.from_deepspeed(given[0], "config") if given else resolve(None, {})
    resolved = _models.on_device(fill(resolved, configfile.Arguments()), hardware.local_device())
    file = resolved.file
    assert file is not None
    optimizer = _optimizer(file, model, optimizer, model_parameters)
    if optimizer is None and not frameworks.is_prepared(model):
        _cast(model, resolved)
    engine = DeepSpeedEngine(model, resolved, optimizer)
    engine.config = _settings.as_dict(given[0] if given else file.path)
    engine.collate_fn = collate_fn
    engine.lr_scheduler = _scheduler(file, optimizer, lr_scheduler)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def _optimizer(file: configfile.ConfigFile, model: nn.Module, given: Any, parameters: Any) -> Optimizer | None:
    """The script's optimizer, or the one that its function makes, comes before the file's."""
    if isinstance(given, Optimizer):
        configfile.follow(file, given, schedule=False)
        return given
    parameters = list(model.parameters() if parameters is None else parameters)
    if given is not None:
        return given(parameters)
    return file.build_optimizer(parameters) if file.has_optimizer else None


def _scheduler(file: configfile.ConfigFile, optimizer: Optimizer | None, given: Any) -> Any:
    if given is not None:
        return given(optimizer) if callable(given) else given
    return file.build_scheduler(optimizer) if file.has_scheduler and optimizer is not None else None


def _cast(model: nn.Module, config: Config) -> None:
    """A model that has no optimizer is held in 16 bits alone, as DeepSpeed holds it."""
    dtype = COMPUTE_DTYPES[config.precision]
    for param in model.parameters():
        if dtype is not None and param.dtype == torch.float32 and param.ndim > 1:
            param.data = param.data.to(dtype)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    parser.add_argument("--deepspeed_config", help="a DeepSpeed config file")
    return parser
