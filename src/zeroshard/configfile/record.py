"""Everything that a file says, and what a framework does with it."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, ParamsT

from zeroshard.configfile import optimizers, own_keys, scaling, schedules
from zeroshard.configfile.account import Account
from zeroshard.configfile.rules import Setting
from zeroshard.configfile.values import AUTO
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.scaler import DynamicGradScaler


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """What a framework's own arguments say. None means that they say nothing."""

    precision: str | None = None
    max_grad_norm: float | None = None  # 0 for no clipping
    accumulation_steps: int | None = None
    micro_batch_size: int | None = None
    ranks: int | None = None
    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    warmup_steps: int | None = None
    total_steps: int | None = None


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Where a job runs. None means that the file does not say."""

    ranks: int | None = None  # over all hosts
    hosts: int | None = None
    host_rank: int | None = None
    address: str | None = None
    port: int | None = None
    rendezvous: str | None = None
    devices: str | None = None
    cpu: bool | None = None


# These fill the file's settings whether it has the key or not.
_GENERAL = ("max_grad_norm", "accumulation_steps", "micro_batch_size")
# These fill only keys that the file has: an absent one keeps DeepSpeed's default, as it does under transformers.
_SECTIONS = {
    "optimizer.lr": "lr",
    "optimizer.betas": "betas",
    "optimizer.eps": "eps",
    "optimizer.weight_decay": "weight_decay",
    "scheduler.warmup_max_lr": "lr",
    "scheduler.warmup_num_steps": "warmup_steps",
    "scheduler.total_num_steps": "total_steps",
}


@dataclass(frozen=True)
class ConfigFile:
    """A file that has been read. `filled` says that a framework has taken charge of the training loop's settings."""

    path: Path
    account: Account
    settings: dict[str, Setting]
    filled: bool = False
    prevails: bool = False  # whether it wins, with a warning, over an argument that contradicts it

    def value(self, name: str) -> Any:
        """A setting, or None if it is absent or still "auto"."""
        value = self.settings[name].value if name in self.settings else None
        return None if value is AUTO else value

    def section(self, name: str) -> dict[str, Any]:
        prefix = f"{name}."
        return {key.removeprefix(prefix): s.value for key, s in self.settings.items() if key.startswith(prefix)}

    @property
    def auto(self) -> frozenset[str]:
        """The settings that still wait for a framework."""
        return frozenset(name for name, setting in self.settings.items() if setting.value is AUTO)

    @property
    def is_deepspeeds(self) -> bool:
        """Whether the job would otherwise run on DeepSpeed, and so must give its results."""
        return self.value("kind") in (None, "DEEPSPEED")

    def is_default(self, name: str) -> bool:
        """Whether a setting has a value that neither the file nor an argument has stated."""
        return self.value(name) is not None and self.settings[name].origin is None

    def defaults(self, stage: int, precision: str) -> list[str]:
        """In words, the defaults that decide a result of a job at this stage and precision."""
        found = []
        if self.is_default("stage") and self.value("stage") == stage:
            found.append(f"stage {stage}")
        if self.is_default("max_grad_norm") and self.value("max_grad_norm"):
            found.append(f"clipping at {self.value('max_grad_norm')}")
        if precision == "fp16" and self.is_deepspeeds and not self.section("scaling"):
            found.append(f"a dynamic loss scale from 2**{scaling.DEFAULTS['power']}")
        return found

    def with_default(self, name: str, value: Any) -> ConfigFile:
        """The file with a framework's own default for a setting that nobody has stated."""
        if self.value(name) is not None and not self.is_default(name):
            return self
        return dataclasses.replace(self, settings=self.settings | {name: Setting(value, None)})

    def only(self, *names: str) -> ConfigFile:
        """For a framework that has taken charge of all other settings."""
        return dataclasses.replace(
            self, settings={name: self.settings[name] for name in names if name in self.settings}
        )

    @property
    def launch(self) -> Launch:
        return Launch(**{field.name: self.value(f"launch.{field.name}") for field in dataclasses.fields(Launch)})

    @property
    def deepspeed_path(self) -> Path | None:
        """Of the DeepSpeed file that an Accelerate file names."""
        return self.value("deepspeed_path")

    @property
    def precision(self) -> str:
        return next((name for name in ("fp16", "bf16") if self.value(name)), "fp32")

    @property
    def accumulation_steps(self) -> int | None:
        return self.value("accumulation_steps")

    @property
    def micro_batch_size(self) -> int | None:
        return self.value("micro_batch_size")

    @property
    def autotp_size(self) -> int:
        return self.value("autotp_size") or 1

    @property
    def autoep_size(self) -> int:
        return self.value("autoep_size") or 1

    @property
    def has_optimizer(self) -> bool:
        return "optimizer" in self.settings

    @property
    def has_scheduler(self) -> bool:
        return "scheduler" in self.settings

    @property
    def sharded_init(self) -> bool:
        """Whether the file asks that the model be built under `zeroshard.sharded_init`."""
        return bool(self.value("sharded_init")) and self.value("stage") == 3

    def options(self) -> dict[str, Any]:
        """The file as keywords of Config. Raises if any key is refused."""
        self.account.check()
        pins = [
            self.value(name) for name in ("pin_memory", "offload_optimizer.pin_memory", "offload_params.pin_memory")
        ]
        options = {name: self.value(name) for name in ("stage", "overlap", "offload_optimizer", "offload_params")} | {
            "precision": self.precision,
            "reduce_dtype": self.value("reduce_dtype") and getattr(torch, self.value("reduce_dtype")),
            "loss_scale": self.loss_scale(self.precision),
            "max_grad_norm": self.value("max_grad_norm") or None,
            "shard_size": self.value("shard_size") or self._ranks_in_host(),
            "offload_dir": self.value("offload_optimizer.dir") or self.value("offload_params.dir"),
            "pin_memory": max((pin for pin in pins if pin is not None), default=None),
            "recompute": "offload" if self.value("offload_activations") else self.value("recompute"),
        }
        is_sharded = options["stage"] != 0 and options["shard_size"] != 1
        if is_sharded and self.value("compress_weights") and self.value("compress_gradients"):
            options["compress_traffic"] = True
        options = {name: value for name, value in options.items() if value is not None}
        own = self.section(own_keys.SECTION)
        return options | ({"loss_scale": self.loss_scale(own["precision"])} if "precision" in own else {}) | own

    def loss_scale(self, precision: str) -> float | DynamicGradScaler | None:
        stated = {name: value for name, value in self.section("scaling").items() if value is not AUTO}
        return scaling.loss_scale(stated) if precision == "fp16" and self.is_deepspeeds else None

    def _ranks_in_host(self) -> int | None:
        if not self.value("shard_by_host"):
            return None
        if os.environ.get("LOCAL_WORLD_SIZE", "").isdigit():  # The launcher's arguments may have overridden the file.
            return int(os.environ["LOCAL_WORLD_SIZE"])
        ranks = self.launch.ranks
        hosts = self.launch.hosts or 1
        return max(ranks // hosts, 1) if ranks and hosts > 1 else None

    def fill(self, arguments: Arguments) -> ConfigFile:
        """Give each "auto" its argument, and raise with every contradiction. Call it again as more becomes known."""
        offers = [(name, name, getattr(arguments, name)) for name in _GENERAL]
        offers += [(name, key, getattr(arguments, key)) for name, key in _SECTIONS.items() if name in self.settings]
        if arguments.precision is not None:
            offers += [(name, "precision", arguments.precision == name) for name in ("fp16", "bf16")]
        settings = dict(self.settings)
        problems = []
        for name, argument, value in offers:
            if value is None:
                continue
            given = f"the argument {argument}={getattr(arguments, argument)!r}"
            stated = settings.get(name, Setting(AUTO, None))
            if stated.value is AUTO or stated.origin is None:
                settings[name] = Setting(value, given)
            elif not agree(stated.value, value) and not (argument == "warmup_steps" and max(stated.value, value) <= 1):
                problem = f"{stated.origin} contradicts {given}"
                if self.prevails and argument != "precision":
                    warnings.warn(f"{problem}. The config wins, as under DeepSpeed.", ZeroshardWarning, stacklevel=2)
                else:
                    problems.append(f'{problem}. Make them agree, or write "auto" in the file.')
        if problems:
            raise ZeroshardError("\n".join(problems))
        if arguments.ranks is not None:
            settings |= _batch(settings, max(1, arguments.ranks // self.autotp_size))
        return dataclasses.replace(self, settings=settings, filled=True)

    def suggest(self, arguments: Arguments) -> ConfigFile:
        """Give each "auto" of the optimizer and the scheduler its argument. Stated values stand."""
        values = {name: getattr(arguments, key) for name, key in _SECTIONS.items() if name in self.auto}
        found = {name: Setting(value, None) for name, value in values.items() if value is not None}
        return dataclasses.replace(self, settings=self.settings | found)

    def build_optimizer(self, parameters: ParamsT) -> Optimizer:
        """The optimizer of the file's section, over parameters or parameter groups."""
        self._require("optimizer", ["optimizer.params.lr"] if "optimizer.lr" in self.auto else [])
        return optimizers.build(self.value("optimizer"), self.section("optimizer"), parameters)

    def build_scheduler(self, optimizer: Optimizer) -> LRScheduler:
        """The scheduler of the file's section. Step it once after each optimizer step that was not skipped."""
        self._require("scheduler", schedules.unfilled(self.section("scheduler")))
        return schedules.build(self.value("scheduler"), self.section("scheduler"), optimizer)

    def _require(self, section: str, unfilled: list[str]) -> None:
        if section not in self.settings:
            raise ZeroshardError(f"{self.path} has no `{section}` section. Add one, or build the {section} yourself.")
        if unfilled:
            keys = ", ".join(f"`{key}`" for key in unfilled)
            raise ZeroshardError(f'{self.path}: no argument fills the "auto" of {keys}. Write a number there.')


def agree(stated: Any, given: Any) -> bool:
    if isinstance(stated, tuple) and isinstance(given, tuple | list):
        return len(stated) == len(given) and all(map(agree, stated, given))
    if isinstance(stated, int | float) and isinstance(given, int | float):
        return math.isclose(stated, given, rel_tol=1e-6)  # A rate may have passed through a float32 tensor.
    return bool(stated == given)


def _batch(settings: dict[str, Setting], ranks: int) -> dict[str, Setting]:
    """The global batch is micro-batch x accumulation steps x ranks: check that, or solve it for the missing term."""
    known = {name: setting for name, setting in settings.items() if setting.value is not AUTO}
    total = known.get("global_batch_size")
    terms = {name: known[name] for name in ("micro_batch_size", "accumulation_steps") if name in known}
    if total is None:
        return {}
    product = ranks * math.prod(term.value for term in terms.values())
    if total.value % product or (len(terms) == 2 and total.value != product):
        factors = " x ".join([f"{ranks} ranks", *(str(term.origin) for term in terms.values())])
        relation = "is not" if len(terms) == 2 else "is not a multiple of"
        raise ZeroshardError(f'{total.origin} {relation} {product}: {factors}. Correct it, or write "auto" there.')
    if len(terms) != 1:
        return {}
    missing = "accumulation_steps" if "micro_batch_size" in terms else "micro_batch_size"
    value = total.value // product
    return {missing: Setting(value, f"{missing}={value}, which follows from {total.origin},")}
