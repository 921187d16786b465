"""The `optimizer` section: its keys, and the optimizer that DeepSpeed would build from it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from zeroshard.configfile import values
from zeroshard.configfile.document import Node
from zeroshard.configfile.lion import Lion
from zeroshard.configfile.rules import NotNeeded, Reading, Rule, Section, Sets, Unsupported, not_needed, only
from zeroshard.configfile.values import AUTO, Invalid, flag, number
from zeroshard.errors import ZeroshardError

_TORCH = ("Adam", "AdamW", "SGD", "Adagrad", "Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop")
CLASSES: dict[str, type[torch.optim.Optimizer]] = {name: getattr(torch.optim, name) for name in _TORCH} | {
    "Rprop": torch.optim.Rprop,
    "Lion": Lion,
}
# DeepSpeed's own, whose updates no class here reproduces.
_ABSENT = {"lamb", "onebitadam", "onebitlamb", "zerooneadam", "muon", "muadam", "muadamw", "musgd"}


def split_section(node: Node, example: str) -> tuple[Node, dict[str, Node]]:
    """The `type` of an optimizer or scheduler section, and all of its keys."""
    if not isinstance(node.value, dict):
        raise Invalid(f'it must be a section, such as {{"type": "{example}", "params": {{}}}}')
    if "type" not in node.value or node.value["type"].value is None:
        raise Invalid(f'it has no `type`. Add one, such as "type": "{example}", or remove the section')
    return node.value["type"], node.value


def argument_names(cls: Callable[..., Any]) -> list[str]:
    """A constructor's arguments, after the parameters or the optimizer."""
    return list(inspect.signature(cls).parameters)[1:]


def _betas(node: Node) -> tuple[float, ...]:
    betas = values.numbers(node) if isinstance(node.value, list) else None
    if not isinstance(betas, tuple) or len(betas) != 2 or max(betas) >= 1:
        raise Invalid("it must be two numbers below 1, such as [0.9, 0.999]")
    return betas


def _parameters(kind: str) -> Section:
    typed = {"lr": number, "eps": values.numbers, "weight_decay": number, "momentum": number, "betas": _betas}
    rules: dict[str, Rule] = {
        name: Sets(f"optimizer.{name}", typed.get(name, values.literal)) for name in argument_names(CLASSES[kind])
    }
    rules |= not_needed("the kernel is chosen automatically", "foreach fused capturable set_grad_none")
    rules["max_grad_norm"] = Unsupported("DeepSpeed does not take it here either. Use `gradient_clipping`")
    if kind in ("Adam", "AdamW"):
        rules["adam_w_mode"] = rules["adamw_mode"] = Sets("optimizer.adam_w_mode", flag)
        rules["torch_adam"] = Sets("optimizer.torch_adam", flag)
        rules["amsgrad"] = Sets("optimizer.amsgrad", flag)
        rules["bias_correction"] = only(flag, "Adam always corrects its bias here. Remove the key")
        rules["fp32_optimizer_states"] = only(flag, "its state is always fp32 here. Remove the key")
    return Section(rules)


def read_section(node: Node, reading: Reading) -> None:
    name, keys = split_section(node, "AdamW")
    if values.word(name) in _ABSENT:
        raise Invalid(f"zeroshard has no copy of DeepSpeed's {name.text}. Remove the section, and pass an optimizer")
    kind = Sets("optimizer", values.choice({kind: kind for kind in CLASSES}), auto=False)
    reading.follow(kind, name)
    if reading.get("optimizer") is None:
        return
    rules: dict[str, Rule] = {
        "type": kind,
        "params": _parameters(reading.get("optimizer")),
        "legacy_fusion": NotNeeded("it is unused"),
    }
    Section(rules).walk(keys, reading)


def meaning(kind: str, stated: Mapping[str, Any]) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """The class and the arguments, with those left at "auto" omitted."""
    arguments = {name: value for name, value in stated.items() if value is not AUTO}
    if kind in ("Adam", "AdamW"):
        # DeepSpeed's "Adam" decouples weight decay unless told not to, and its own kernels default to none.
        decoupled = arguments.pop("adam_w_mode", True) or kind == "AdamW"
        kind = "AdamW" if decoupled else "Adam"
        if not arguments.pop("torch_adam", False):
            arguments.setdefault("weight_decay", 0.0)
    return CLASSES[kind], arguments


def build(kind: str, stated: Mapping[str, Any], parameters: ParamsT) -> torch.optim.Optimizer:
    cls, arguments = meaning(kind, stated)
    try:
        return cls(parameters, **arguments)
    except (TypeError, ValueError) as error:
        raise ZeroshardError(
            f"The config file's {kind} cannot be built: {error}. Correct `optimizer.params`."
        ) from None
