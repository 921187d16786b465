"""A file's optimizer, scheduler and batch sections when no framework takes charge of them.

As in `deepspeed.initialize`, the script's own objects come before the file's. Whatever is passed over gets a warning.
"""

from __future__ import annotations

import copy
import warnings
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zeroshard.configfile import optimizers, schedules
from zeroshard.configfile.record import Arguments, ConfigFile, agree
from zeroshard.configfile.values import AUTO
from zeroshard.errors import ZeroshardError, ZeroshardWarning

SCHEDULED_STEPS = "scheduled_steps"


def apply_sections(
    file: ConfigFile | None, model: nn.Module, optimizer: Optimizer | None, ranks: int
) -> Optimizer | None:
    """The optimizer that `prepare` should go on with: the script's or the file's, under the file's schedule."""
    if file is None or file.filled:
        return optimizer
    notes = _batch_notes(file, ranks)
    if file.has_optimizer and optimizer is not None:
        notes += _optimizer_notes(file, optimizer)
    elif "optimizer.lr" in file.auto:
        notes.append('Its optimizer is not built, because `lr` is "auto". Write a number, or pass an optimizer.')
    elif file.has_optimizer:
        optimizer = file.build_optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    if file.has_scheduler:
        notes += _start_schedule(file, optimizer)
    _warn(file, notes)
    return optimizer


def follow(file: ConfigFile, optimizer: Optimizer, *, compare: bool = True, schedule: bool = True) -> None:
    """For integrations: warn where the script's optimizer differs from the file's, and run the file's scheduler."""
    group = optimizer.param_groups[0]
    file = file.suggest(Arguments(lr=float(group.get("initial_lr", group.get("lr", 0)))))
    notes = _optimizer_notes(file, optimizer) if compare and file.has_optimizer else []
    _warn(file, notes + (_start_schedule(file, optimizer) if schedule and file.has_scheduler else []))


def _warn(file: ConfigFile, notes: list[str]) -> None:
    for note in notes:
        warnings.warn(f"{file.path}: {note}", ZeroshardWarning, stacklevel=4)


def _batch_notes(file: ConfigFile, ranks: int) -> list[str]:
    notes = []
    try:
        file = file.fill(Arguments(ranks=ranks))
    except ZeroshardError as error:
        notes.append(f"The script's loader decides the batch, and {error}")
    steps = file.accumulation_steps or 1
    if steps > 1:
        notes.append(
            f"It accumulates {steps} micro-batches, which is the loop's task: divide each loss by {steps}, and call "
            f"optimizer.step() after every {steps} backward passes."
        )
    return notes


def _optimizer_notes(file: ConfigFile, optimizer: Optimizer) -> list[str]:
    stated = file.section("optimizer")
    cls, arguments = optimizers.meaning(file.value("optimizer"), stated)
    group = optimizer.param_groups[0]
    own = group | {"lr": float(group.get("initial_lr", group.get("lr", 0)))}
    differences = [
        f"{name}={own[name]!r}, not {value!r}"
        for name, value in arguments.items()
        if stated.get(name) is not AUTO and name in own and not agree(value, own[name])
    ]
    if _update_rule(type(optimizer), group) != _update_rule(cls, arguments):
        differences.insert(0, f"{type(optimizer).__name__}, not {cls.__name__}")
    if not differences:
        return []
    return [
        f"The script's optimizer is used, and differs from the file's: {'; '.join(differences)}. "
        "Make them agree, or pass no optimizer to get the file's."
    ]


def _update_rule(cls: type, group: dict[str, Any]) -> str:
    if cls.__name__ not in ("Adam", "AdamW", "HybridAdam"):
        return cls.__name__
    decoupled = group.get("decoupled_weight_decay", group.get("adamw_mode", cls.__name__ != "Adam"))
    return "AdamW" if decoupled or not group.get("weight_decay") else "Adam"  # Without decay they are one.


def _start_schedule(file: ConfigFile, optimizer: Optimizer | None) -> list[str]:
    if unfilled := schedules.unfilled(file.section("scheduler")):
        why = f'nothing fills the "auto" of {", ".join(unfilled)}. Write numbers there, or use a scheduler of your own'
    elif optimizer is None:
        why = "prepare was given no optimizer. Pass one, or use a scheduler of your own"
    elif "initial_lr" in optimizer.param_groups[0]:  # The mark that torch's schedulers leave.
        why = "the optimizer has one already. Remove one of the two"
    else:
        _Follower(file, optimizer)
        return []
    return [f"Its scheduler is not run, because {why}."]


class _Follower:
    """Steps the file's scheduler after each optimizer step, since the script has no handle on it.

    The position is kept in the first parameter group, so every checkpoint of the optimizer carries it.
    """

    def __init__(self, file: ConfigFile, optimizer: Optimizer) -> None:
        self._path = file.path
        self._scheduler: LRScheduler = file.build_scheduler(optimizer)
        self._first_state = copy.deepcopy(self._scheduler.state_dict())
        optimizer.param_groups[0][SCHEDULED_STEPS] = 0
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        position = optimizer.param_groups[0].get(SCHEDULED_STEPS, 0)
        if position != self._scheduler.last_epoch or SCHEDULED_STEPS not in optimizer.param_groups[0]:
            self._replay(optimizer, position)
        rates = tuple(float(group["lr"]) for group in optimizer.param_groups)
        if not agree(rates, [float(rate) for rate in self._scheduler.get_last_lr()]):
            raise ZeroshardError(
                f"The learning rate follows the scheduler of {self._path}, but the script has changed it too. "
                "Remove the file's `scheduler` section, or the script's scheduler."
            )

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not getattr(optimizer, "step_was_skipped", False):
            self._advance()
            optimizer.param_groups[0][SCHEDULED_STEPS] = self._scheduler.last_epoch

    def _replay(self, optimizer: Optimizer, position: int) -> None:
        """After a load. Some schedulers compute each rate from the one before, so there is no jumping ahead."""
        self._scheduler.load_state_dict(copy.deepcopy(self._first_state))
        for group, rate in zip(optimizer.param_groups, self._scheduler.get_last_lr(), strict=False):
            group["lr"] = rate
        for _ in range(position):
            self._advance()
        optimizer.param_groups[0][SCHEDULED_STEPS] = position

    def _advance(self) -> None:
        with warnings.catch_warnings():
            # torch guesses the order of the two steps from a patch on optimizer.step, which a hook runs inside of.
            warnings.filterwarnings("ignore", message=r".*optimizer\.step\(\)")
            self._scheduler.step()
