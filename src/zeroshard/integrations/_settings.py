"""One Config from two sources: zeroshard's options or file, and the framework's own arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from zeroshard import Config, ZeroshardError, configfile
from zeroshard.config import fill, from_config_file, resolve
from zeroshard.configfile import Arguments, document

Source = Config | str | os.PathLike[str] | None
DeepSpeedSource = Mapping[str, Any] | str | os.PathLike[str]
USES_DEEPSPEED = "ACCELERATE_USE_DEEPSPEED"
drop_in: Any = None  # the module that has put the drop-in in force, if it is


def from_deepspeed(config: DeepSpeedSource, name: str) -> Config:
    """What frameworks accept as a DeepSpeed config: a path, a dict, or JSON text."""
    return from_config_file(configfile.read(config) if _is_path(config) else configfile.read_inline(config, name))  # type: ignore[arg-type]


def as_dict(config: DeepSpeedSource) -> Any:
    """The same, as the dict that scripts read and edit."""
    if not isinstance(config, str | os.PathLike):
        return config
    nodes = (
        document.parse(Path(config).expanduser())
        if _is_path(config)
        else document.parse_text(str(config), Path("config"))
    )
    return {name: node.plain() for name, node in nodes.items()}


def _is_path(config: DeepSpeedSource) -> bool:
    return isinstance(config, os.PathLike) or (isinstance(config, str) and not config.lstrip().startswith("{"))


def with_file(config: Config, file: configfile.ConfigFile | None) -> Config:
    return dataclasses.replace(config, file=file)


def with_default_clipping(config: Config, max_norm: float) -> Config:
    """The config with a framework's own clipping, where a DeepSpeed config states none. 0 is no clipping."""
    if config.file is None or not config.file.is_deepspeeds:
        return config
    if config.max_grad_norm != (config.file.value("max_grad_norm") or None):  # an option has overridden the file
        return with_file(config, config.file.with_default("max_grad_norm", 0))
    file = config.file.with_default("max_grad_norm", max_norm)
    return dataclasses.replace(config, file=file, max_grad_norm=file.value("max_grad_norm") or None)


def refuse_fsdp(asked_by: str, sharding: object = None) -> NoReturn:
    """`sharding` is the name of FSDP's strategy, or FSDP2's `reshard_after_forward`."""
    words = str(sharding).lower()
    stage = 0 if "no_shard" in words else 2 if any(each in words for each in ("grad_op", "zero2", "false")) else 3
    fix = f"start the job with `zeroshard run --set stage={stage}`" if drop_in else f"pass zero=Config(stage={stage})"
    raise ZeroshardError(
        f"{asked_by} cannot be combined with zeroshard, since two libraries would shard one model. Drop it, and {fix}."
    )


def refuse_fsdps_variable() -> None:
    if is_set("ACCELERATE_USE_FSDP"):
        sharding = os.environ.get("FSDP_SHARDING_STRATEGY") or os.environ.get("FSDP_RESHARD_AFTER_FORWARD")
        refuse_fsdp("FSDP, which ACCELERATE_USE_FSDP or `distributed_type: FSDP` asks for,", sharding)


@contextlib.contextmanager
def deepspeed_hidden() -> Iterator[None]:
    """Within it, the frameworks do not see the variable by which they would start DeepSpeed."""
    value = os.environ.pop(USES_DEEPSPEED, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[USES_DEEPSPEED] = value


@contextlib.contextmanager
def temporarily(owner: object, name: str, value: Any) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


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
