"""The options of `prepare`, and the checks that need no model."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from zeroshard import configfile
from zeroshard.errors import ZeroshardError, nearest
from zeroshard.layout.sizes import parse_bytes
from zeroshard.scaler import DynamicGradScaler

Group = dist.ProcessGroup | DeviceMesh
_A_GROUP = 'a process group that holds this rank, or one dimension of a mesh, such as mesh["dp"]'
_CHOICES: dict[str, tuple[Any, ...]] = {
    "stage": (0, 1, 2, 3),
    "precision": ("fp32", "bf16", "fp16"),
    "reduce_dtype": (torch.float32, torch.bfloat16, torch.float16),
    "overlap": (True, False),
    "compact_state": (True, False),
    "compress_traffic": (True, False),
    "offload_optimizer": (None, "cpu", "disk"),
    "offload_params": (None, "cpu", "disk"),
    "pin_memory": (None, True, False),
    "recompute": (False, True, "offload", "auto"),
}
COMPUTE_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}  # by `precision`


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options of `prepare`. docs/reference/api.md describes each."""

    stage: int = 2
    precision: str = "fp32"
    reduce_dtype: torch.dtype = torch.float32
    keep_fp32: Sequence[type[nn.Module] | nn.Module | nn.Parameter] | None = None
    ignore: Sequence[type[nn.Module] | nn.Module | nn.Parameter] | None = None
    device: torch.device | str | int | None = None
    loss_scale: float | DynamicGradScaler | None = None
    max_grad_norm: float | None = None
    units: Sequence[type[nn.Module]] | None = None
    overlap: bool = True
    process_group: Group | None = None
    model_parallel_group: Group | None = None
    experts: Mapping[type[nn.Module] | nn.Module | nn.Parameter, Group] | None = None
    shard_size: int | None = None
    offload_optimizer: str | None = None
    offload_params: str | None = None
    offload_dir: str | os.PathLike[str] | None = None
    memory_budget: int | str | None = None
    pin_memory: bool | None = None
    recompute: bool | str = False
    compact_state: bool = False
    compress_traffic: bool = False
    timeout: float = 120.0
    # Not an option: the file that the options came from, with what else it says.
    file: configfile.ConfigFile | None = dataclasses.field(default=None, compare=False, repr=False)

    def __new__(cls, *_: Any, **options: Any) -> Config:
        # The generated __init__ would refuse an unknown name without suggesting the right one.
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in known:
                guess = nearest(name, set(known) - {"file"})
                raise ZeroshardError(f"There is no option `{name}`. Did you mean `{guess}`?")
        return super().__new__(cls)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Config:
        """Read a DeepSpeed JSON or Accelerate YAML file. docs/reference/config-files.md says what each key does."""
        return from_config_file(configfile.read(path))

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            _check_choice(name, getattr(self, name), choices)
        self._check_numbers()
        self._check_objects()
        self._check_placement()

    def _check_numbers(self) -> None:
        _require(self, "timeout", _positive(self.timeout), "a number of seconds above 0")
        _require(self, "max_grad_norm", self.max_grad_norm is None or _positive(self.max_grad_norm), "above 0, or None")
        whole = self.shard_size is None or (type(self.shard_size) is int and self.shard_size > 0)
        _require(self, "shard_size", whole, "a number of ranks, or None")
        scale = self.loss_scale
        valid = scale is None or isinstance(scale, DynamicGradScaler) or (_positive(scale) and scale != math.inf)
        _require(self, "loss_scale", valid, "a finite number above 0, or a zeroshard.DynamicGradScaler")
        if self.stage == 0 and self.shard_size not in (None, 1):
            raise ZeroshardError(f"shard_size={self.shard_size} contradicts stage=0, which shards nothing. Drop one.")
        if self.compress_traffic and (self.stage == 0 or self.shard_size == 1):
            raise ZeroshardError(
                "compress_traffic compresses the traffic of shards, and nothing is sharded. Raise the stage."
            )

    def _check_objects(self) -> None:
        if not isinstance(self.file, configfile.ConfigFile | None):
            raise ZeroshardError("There is no option `file`. Pass the path as `config=`, or to Config.from_file.")
        if self.units is not None:
            units = tuple(self.units) if isinstance(self.units, list | tuple | set | frozenset) else (self.units,)
            valid = all(isinstance(unit, type) and issubclass(unit, nn.Module) for unit in units)
            _require(self, "units", valid and bool(units), "a list of module classes, such as [Block]")
            object.__setattr__(self, "units", units)
        for name in ("keep_fp32", "ignore"):
            if (value := getattr(self, name)) is not None:
                is_one = isinstance(value, type | nn.Module | torch.Tensor) or not isinstance(value, Iterable)
                entries = (value,) if is_one else tuple(value)
                valid = all(isinstance(entry, type | nn.Module | nn.Parameter) for entry in entries)
                _require(self, name, valid, "a list of modules, their classes or parameters")
                object.__setattr__(self, name, entries)
        for name in ("process_group", "model_parallel_group"):
            group = getattr(self, name)
            _require(self, name, group is None or as_group(group) is not None, _A_GROUP)
        is_valid = isinstance(self.experts, Mapping) and all(
            isinstance(key, type | nn.Module | nn.Parameter) and as_group(group) for key, group in self.experts.items()
        )
        expected = 'a dict from modules, their classes or parameters to groups, such as {Experts: mesh["ep"]}'
        _require(self, "experts", self.experts is None or is_valid, expected)

    def _check_placement(self) -> None:
        _require(self, "device", self.device is None or _names_a_device(self.device), 'a device, such as "cuda"')
        budget = self.memory_budget
        size = parse_bytes(budget) if isinstance(budget, str) else budget
        _require(self, "memory_budget", budget in (None, "auto") or _positive(size), 'bytes, "300MB" or "auto"')
        _require(self, "offload_dir", isinstance(self.offload_dir, str | os.PathLike | None), "the path of a folder")
        if self.offload_params and self.stage != 3:
            raise ZeroshardError(f"offload_params needs stage=3: stage {self.stage} keeps whole parameters in place.")
        for name in ("offload_optimizer", "offload_params"):
            if getattr(self, name) == "disk" and self.offload_dir is None:
                raise ZeroshardError(f'{name}="disk" needs a folder to write to. Set offload_dir.')
            if getattr(self, name) and budget is not None:
                raise ZeroshardError(f"{name} contradicts memory_budget, which chooses the placement. Drop one.")


def as_group(option: object) -> dist.ProcessGroup | None:
    """The process group that an option stands for, if it stands for one."""
    if isinstance(option, DeviceMesh) and option.ndim == 1 and option.get_coordinate() is not None:
        return option.get_group()
    return option if isinstance(option, dist.ProcessGroup) else None


def from_config_file(file: configfile.ConfigFile | None) -> Config:
    """The options of a file, or the defaults, overridden by those of the launcher's `--set`."""
    return _replaced(Config() if file is None else Config(**file.options(), file=file), configfile.handed_on_options())


def is_left_to_defaults(config: object) -> bool:
    """Whether neither this `config` argument nor the launcher says how to shard."""
    return config is None and configfile.handed_on() is None and not configfile.handed_on_options()


def resolve(config: Config | str | os.PathLike[str] | None, options: dict[str, Any]) -> Config:
    """The Config that a call's `config` argument and keywords add up to. No `config` means the launcher's, if any."""
    if config is None:
        config = from_config_file(configfile.handed_on())
    elif isinstance(config, str | os.PathLike):
        config = Config.from_file(config)
    elif not isinstance(config, Config):
        kind = type(config).__name__
        raise ZeroshardError(f"config is a {kind}. Pass a zeroshard.Config, a file's path, or options as keywords.")
    return _replaced(config, options)


def _replaced(config: Config, options: dict[str, Any]) -> Config:
    precision = options.get("precision", config.precision)
    if config.file and precision != config.precision and config.loss_scale == config.file.loss_scale(config.precision):
        # A file's loss scale belongs to its fp16 section, so it comes and goes with that precision.
        options = {"loss_scale": config.file.loss_scale(precision)} | options
    return dataclasses.replace(config, **options)


def fill(config: Config, arguments: configfile.Arguments) -> Config:
    """For integrations: complete the config's file from a framework's arguments. A contradiction raises.

    The caller then owes the file's optimizer, scheduler and accumulation, which `prepare` leaves alone. A config that
    came from no file has nothing to fill, and comes back as it is.
    """
    if config.file is None:
        return config
    file = config.file.fill(arguments)
    before = config.file.options()
    after = file.options()
    # An option that a keyword has overridden stays overridden.
    names = [name for name in ("precision", "max_grad_norm") if getattr(config, name) == before.get(name)]
    return resolve(config, {name: after.get(name) for name in names} | {"file": file})


def _positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


def _names_a_device(value: Any) -> bool:
    if isinstance(value, int):
        return value >= 0 and not isinstance(value, bool)
    try:
        return torch.device(value).type != "meta"
    except (RuntimeError, TypeError):
        return False


def _require(config: Config, name: str, valid: bool, expected: str) -> None:
    if not valid:
        raise ZeroshardError(f"{name}={getattr(config, name)!r} is not valid. It must be {expected}.")


def _check_choice(name: str, value: object, choices: tuple[Any, ...]) -> None:
    if any(type(value) is type(choice) and value == choice for choice in choices):
        return
    words = [choice for choice in choices if isinstance(choice, str)]
    hint = f" Did you mean {nearest(str(value), words)!r}?" if words else ""
    raise ZeroshardError(f"{name}={value!r} is not valid. It must be one of {', '.join(map(repr, choices))}.{hint}")
