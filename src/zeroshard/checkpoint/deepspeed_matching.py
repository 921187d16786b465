"""Tells whether DeepSpeed's files are of one save, and of which optimizer. Nothing in them says either outright."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import Any

import torch
from torch.optim import Optimizer

from zeroshard.checkpoint.tensorfile import blocks
from zeroshard.configfile import optimizers, schedules

# The first of these keys that a group or its state has names the optimizer. "Adam" stands for AdamW too.
_SIGNS = {
    "max_coeff": "Lamb",
    "mu_product": "NAdam",
    "exp_inf": "Adamax",
    "sum": "Adagrad",
    "acc_delta": "Adadelta",
    "square_avg": "RMSprop",
    "ax": "ASGD",
    "prev": "Rprop",
    "variance": "Adafactor",
    "amsgrad": "Adam",
    "decoupled_weight_decay": "RAdam",
    "exp_avg_sq": "Adam",
    "momentum_buffer": "SGD",
    "exp_avg": "Lion",
}
_REWRITE_WEIGHTS = ("compression_training", "quantize_training")  # after each step


def is_of_this_optimizer(optimizer: Optimizer, group: dict[str, Any], saved: dict[str, Any], keys: set[str]) -> bool:
    """Say whether a saved group, whose state has these keys, can be this group of this optimizer."""
    if any((key in saved) != (key in group) for key in ("betas", "momentum")):
        return False
    ours = next((name for name, cls in optimizers.CLASSES.items() if isinstance(optimizer, cls)), None)
    if ours is None or not keys:
        return True
    if saved is not group:  # the settings of an elastic checkpoint are our own
        keys = keys | saved.keys()
    if "exp_avg_sq" in keys and "exp_avg" not in keys:  # DeepSpeed's Adagrad, which is not torch's
        return False
    return next((name for key, name in _SIGNS.items() if key in keys), None) == ours.removesuffix("W")


def holds_weights(model: dict[str, Any]) -> bool:
    """Say whether a model file's weights should be its masters, in their own dtype. At stage 3 it has none."""
    config = _config(model)
    zero = config.get("zero_optimization")
    has_zenflow = isinstance(zero, dict) and zero.get("zenflow") is not None
    return not has_zenflow and not any(config.get(key) for key in _REWRITE_WEIGHTS)


def are_copies(weights: torch.Tensor, masters: torch.Tensor) -> bool:
    """Say whether these flat weights were cast from these masters. A run may have changed its precision since."""
    for start, stop in blocks(0, masters.numel(), masters.dtype):
        ours = weights[start:stop]
        casts = (masters[start:stop].to(dtype).to(ours.dtype) for dtype in (ours.dtype, torch.bfloat16, torch.float16))
        if not any(torch.isclose(ours, cast, rtol=0, atol=0, equal_nan=True).all() for cast in casts):
            return False
    return True


def other_progress(
    model: dict[str, Any], counts: Collection[int], rates: list[float], scaler: Any, has_weights: bool
) -> str | None:
    """Say how an optimizer file, with these counts of steps, rates and loss scaler, is at another step than the model.

    A run that resumed without its optimizer's state counts fewer steps there. If the model file `has_weights`, those
    tell that apart from an older file. If not, only a scheduler that started again with the optimizer does.
    """
    taken = model["global_steps"] - model.get("skipped_steps", 0)
    scheduled = _scheduled_steps(model)
    expected = {taken, taken if scheduled is None else scheduled}
    if has_weights or _version(model) <= (0, 13, 2):  # until then DeepSpeed made the state by taking a step
        expected |= {steps + 1 for steps in expected}
    if counts:
        fits = min(counts) <= max(expected) if has_weights else not expected.isdisjoint(counts)
        return None if fits else f"its optimizer has taken {max(counts)} steps, and the model {taken}"
    if has_weights:
        return None
    tried = getattr(scaler, "cur_iter", 0)  # only a dynamic scaler counts
    if tried and scheduled in (None, taken) and tried != model["global_steps"]:
        return f"its loss scale has seen {tried} steps, and the model {model['global_steps']}"
    for rate, wanted in zip(rates, _scheduled_rates(model, len(rates)), strict=False):
        if not math.isclose(rate, wanted, rel_tol=1e-6):
            return f"its learning rate is {rate:g}, and that of the model's scheduler {float(wanted):g}"
    return None


def _config(model: dict[str, Any]) -> dict[str, Any]:
    config = model.get("ds_config")
    return config if isinstance(config, dict) else {}  # it may be the file's path


def _version(model: dict[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(model.get("ds_version")))[:3]))


def _scheduled_steps(model: dict[str, Any]) -> int | None:
    state = model.get("lr_scheduler")
    if not isinstance(state, dict):
        return None
    if "last_batch_iteration" in state:  # DeepSpeed's own start at -1
        return state["last_batch_iteration"] + 1
    return state.get("last_epoch")


def _scheduled_rates(model: dict[str, Any], groups: int) -> list[float]:
    """The learning rates that the scheduler set last, if the model file tells."""
    state = model.get("lr_scheduler")
    if not groups or not _scheduled_steps(model):
        return []
    assert state is not None
    if "last_batch_iteration" not in state:
        return state.get("_last_lr", [])
    section = _config(model).get("scheduler") or {}
    if section.get("type") not in ("WarmupLR", "WarmupDecayLR") or "warmup_max_lr" not in section.get("params", ()):
        return []  # the others' rates depend on more than the file holds
    arguments = {key: value for key, value in section["params"].items() if key != "last_batch_iteration"}
    scheduler = schedules.build(section["type"], arguments, torch.optim.SGD([{"params": []} for _ in range(groups)]))
    scheduler.load_state_dict(state)
    return scheduler.get_last_lr()  # type: ignore[return-value]
