"""One Config from two sources: zeroshard's options or file, and the framework's own arguments."""

from __future__ import annotations

import contextvars
import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from zeroshard import Config, ZeroshardError, configfile
from zeroshard.config import fill, resolve
from zeroshard.configfile import Arguments

Source = Config | str | os.PathLike[str] | None
DeepSpeedSource = Mapping[str, Any] | str | os.PathLike[str]
# True while Trainer makes an Accelerator that it will not use, and that `--drop-in` must therefore leave alone.
wants_stock_accelerator = contextvars.ContextVar("wants_stock_accelerator", default=False)


def from_deepspeed(config: DeepSpeedSource, name: str) -> Config:
    """What frameworks accept as a DeepSpeed config: a path, a dict, or JSON text."""
    if isinstance(config, os.PathLike) or (isinstance(config, str) and not config.lstrip().startswith("{")):
        return Config.from_file(config)
    file = configfile.read_inline(config, name)
    return Config(**file.options(), file=file)


def is_unstated(source: Source) -> bool:
    """Whether nothing says how to shard, so that the options of `sharded_init`, or else the defaults, apply."""
    return source is None and configfile.handed_on() is None


def init_without_deepspeed(args: Any, post_init: Callable[[], None]) -> None:
    """Finish transformers' TrainingArguments, with `deepspeed` left for zeroshard to read."""
    args.use_cpu = args.use_cpu or ranks_share_cpus()
    config, args.deepspeed = args.deepspeed, None
    post_init()
    args.deepspeed = config


def settle(config: Config, arguments: Arguments) -> Config:
    """Add what the framework says, and raise if the two contradict each other.

    A framework that is given `max_grad_norm` clips by itself, so the result does not.
    """
    config = fill(config, arguments)
    if arguments.precision not in (None, config.precision):
        if config.precision != "fp32":
            raise ZeroshardError(
                f"zeroshard is given precision={config.precision!r}, but the framework is given "
                f"{arguments.precision!r}. Make them agree, or drop one."
            )
        config = resolve(config, {"precision": arguments.precision})
    if arguments.max_grad_norm is None or config.max_grad_norm is None:
        return config
    if not math.isclose(config.max_grad_norm, arguments.max_grad_norm):
        raise ZeroshardError(
            f"zeroshard is given max_grad_norm={config.max_grad_norm}, but the framework clips the norm at "
            f"{arguments.max_grad_norm or None}. Make them agree, or drop zeroshard's."
        )
    return dataclasses.replace(config, max_grad_norm=None)


def launched_ranks() -> int:
    """How many ranks `zeroshard.prepare` will find."""
    if torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1))


def ranks_share_cpus() -> bool:
    """Accelerate then needs to be told to use the CPU. Otherwise each rank believes that it is alone."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return launched_ranks() > 1 and (accelerator is None or accelerator.type == "mps")
