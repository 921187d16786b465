"""Learning rates, schedulers and loss scales, in a form that one rank can hand to another. See Note [Joining]."""

from __future__ import annotations

import collections
import gc
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from zeroshard import _compat
from zeroshard.comm.channels.mailbox import Json
from zeroshard.scaler import DynamicGradScaler

Settings = list[dict[str, Json]]  # for each group, the numbers within each of its settings


def settings_of(optimizer: Optimizer) -> Settings:
    """It waits for an accelerator, if a setting is a tensor there."""
    settings: Settings = []
    for group in optimizer.param_groups:
        settings.append({})
        for key, value in group.items():
            parts = value if isinstance(value, tuple | list) else [value]
            if key != "params" and all(map(_is_number, parts)):
                settings[-1][key] = [part.item() if isinstance(part, torch.Tensor) else part for part in parts]
    return settings


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (type(value) is torch.Tensor and value.numel() == 1)


def apply(optimizer: Optimizer, settings: Settings) -> None:
    for group, values in zip(optimizer.param_groups, settings, strict=True):
        for key, numbers in values.items():
            own = group.get(key)
            if isinstance(own, tuple | list):
                group[key] = type(own)(map(_set, own, numbers))
            else:
                group[key] = _set(own, numbers[0]) if len(numbers) == 1 else tuple(numbers)


def _set(own: Any, number: float) -> Any:
    return own.fill_(number) if isinstance(own, torch.Tensor) else number


def progress_of(optimizer: Optimizer) -> list[Json]:
    """Its settings, and how far its schedulers have come."""
    return [settings_of(optimizer), {name: each.last_epoch for name, each in _schedulers(optimizer).items()}]


def catch_up(optimizer: Optimizer, progress: list[Json]) -> None:
    """Step the optimizer's schedulers as far as another rank has, and take that rank's settings."""
    settings, epochs = progress
    for name, scheduler in _schedulers(optimizer).items():
        for _ in range(int(epochs.get(name, 0) - scheduler.last_epoch)):
            scheduler.step()
    apply(optimizer, settings)


def _schedulers(optimizer: Optimizer) -> dict[str, LRScheduler]:
    """Those that the script steps. Nothing leads to them but a search."""
    every = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    own = [each for each in every if vars(each).get("optimizer") is optimizer]
    # A ChainedScheduler keeps no count, so its members are stepped one by one.
    counting = [each for each in own if hasattr(each, "last_epoch") and not isinstance(each, ReduceLROnPlateau)]
    members = {id(member) for each in counting for member in _compat.tree_leaves(vars(each))}
    return _by_class([each for each in counting if id(each) not in members])


def scalers_states() -> dict[str, Json]:
    return {name: scaler.state_dict() for name, scaler in _scalers().items()}


def load_scalers(states: dict[str, Json]) -> None:
    for name, scaler in _scalers().items() if states else ():
        if states.get(name):
            scaler.load_state_dict(states[name])


def _scalers() -> dict[str, Any]:
    classes = (torch.amp.GradScaler, DynamicGradScaler)
    return _by_class([each for each in gc.get_objects() if issubclass(type(each), classes)])


def _by_class(objects: list[Any]) -> dict[str, Any]:
    """Those that are alone in their class. No other can be matched with another rank's."""
    counts = collections.Counter(type(each).__name__ for each in objects)
    return {type(each).__name__: each for each in objects if counts[type(each).__name__] == 1}
