"""The `scheduler` section: its keys, and the scheduler that DeepSpeed would build from it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from zeroshard.configfile import curves, values
from zeroshard.configfile.document import Node
from zeroshard.configfile.optimizers import argument_names, split_section
from zeroshard.configfile.rules import Reading, Rule, Section, Sets, only
from zeroshard.configfile.values import AUTO, Reader, whole
from zeroshard.errors import ZeroshardError

_OWN = (curves.WarmupLR, curves.WarmupDecayLR, curves.WarmupCosineLR, curves.OneCycle, curves.LRRangeTest)
# DeepSpeed falls back on torch's schedulers. These are the ones whose arguments JSON can spell.
_TORCH = """StepLR MultiStepLR ConstantLR LinearLR ExponentialLR PolynomialLR CosineAnnealingLR CyclicLR OneCycleLR
    CosineAnnealingWarmRestarts"""
CLASSES: dict[str, type[lr_scheduler.LRScheduler]] = {cls.__name__: cls for cls in _OWN} | {
    name: getattr(lr_scheduler, name) for name in _TORCH.split()
}
# What "auto" means when nobody supplies a value. None stands for the optimizer's own rate.
_AUTO_VALUES = {"warmup_min_lr": 0.0, "warmup_min_ratio": 0.0, "warmup_max_lr": None}


def _reader(name: str) -> Reader:
    if name == "warmup_type":
        return values.choice({"log": "log", "linear": "linear"})
    if name in ("cycle_momentum", "lr_range_test_staircase"):
        return values.flag
    if name in ("cycle_first_step_size", "lr_range_test_step_size"):
        return whole(1)
    if name.endswith(("_steps", "_size", "_count")):
        return whole(0)
    return values.numbers if name.endswith(("_lr", "_mom")) else values.number


def _parameters(kind: str) -> Section:
    cls = CLASSES[kind]
    rules: dict[str, Rule] = {
        name.lower(): Sets(f"scheduler.{name}", _reader(name) if cls in _OWN else values.literal)
        for name in argument_names(cls)
    }
    rules["last_batch_iteration"] = rules["last_epoch"] = only(
        lambda node: values.is_auto(node) or whole(-1)(node) == -1,
        "a schedule starts at its beginning. Remove the key, and resume from a checkpoint",
    )
    return Section(rules)


def read_section(node: Node, reading: Reading) -> None:
    name, keys = split_section(node, "WarmupLR")
    kind = Sets("scheduler", values.choice({kind: kind for kind in CLASSES}), auto=False)
    reading.follow(kind, name)
    if reading.get("scheduler") is None:
        return
    Section({"type": kind, "params": _parameters(reading.get("scheduler"))}).walk(keys, reading)
    for argument in list(inspect.signature(CLASSES[reading.get("scheduler")]).parameters.values())[1:]:
        if argument.default is argument.empty:
            key = f"scheduler.params.{argument.name.lower()}"
            reading.default(node.path, key, f"scheduler.{argument.name}", AUTO, 'it has no default, so it is "auto"')


def unfilled(stated: Mapping[str, Any]) -> list[str]:
    """The keys without which the scheduler cannot be built."""
    return [f"scheduler.params.{name}" for name, value in stated.items() if value is AUTO and name not in _AUTO_VALUES]


def build(kind: str, stated: Mapping[str, Any], optimizer: Optimizer) -> lr_scheduler.LRScheduler:
    arguments: dict[str, Any] = {name: _AUTO_VALUES[name] if value is AUTO else value for name, value in stated.items()}
    try:
        return CLASSES[kind](optimizer, **arguments)
    except (TypeError, ValueError) as error:
        raise ZeroshardError(
            f"The config file's {kind} cannot be built: {error}. Correct `scheduler.params`."
        ) from None
