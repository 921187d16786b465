"""`prepare`'s options as text: the `zeroshard` section of a file, and `--set KEY=VALUE`."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from zeroshard.configfile import values
from zeroshard.configfile.account import sentence
from zeroshard.configfile.document import Node
from zeroshard.configfile.rules import Section, Sets
from zeroshard.configfile.values import Invalid, Reader, choice, flag, number, whole
from zeroshard.errors import ZeroshardError, nearest

SECTION = "zeroshard"
_VARIABLE = "ZEROSHARD_OPTIONS"
_are_used = False
_NEED_OBJECTS = ("keep_fp32", "ignore", "units", "process_group", "model_parallel_group", "experts")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _optional(read: Reader) -> Reader:
    return lambda node: None if values.word(node) in ("none", "null") else read(node)


def _budget(node: Node) -> int | str:
    try:
        return whole(1)(node)
    except Invalid:
        return "auto" if values.is_auto(node) else values.text(node)


_TIER = _optional(choice({"cpu": "cpu", "disk": "disk"}))
_READERS: dict[str, Reader] = {
    "stage": whole(0, 3),
    "precision": choice({name: name for name in _DTYPES}),
    "reduce_dtype": choice(_DTYPES | {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}),
    "device": _optional(values.text),
    "loss_scale": _optional(number),
    "max_grad_norm": _optional(lambda node: number(node) or None),
    "overlap": flag,
    "shard_size": _optional(whole(1)),
    "offload_optimizer": _TIER,
    "offload_params": _TIER,
    "offload_dir": _optional(values.path),
    "memory_budget": _optional(_budget),
    "pin_memory": _optional(flag),
    "recompute": lambda node: values.word(node) if values.word(node) in ("offload", "auto") else flag(node),
    "compact_state": flag,
    "compress_traffic": flag,
    "timeout": number,
}
KEYS = Section({name: Sets(f"{SECTION}.{name}", read, auto=False) for name, read in _READERS.items()})


def parse(assignments: Sequence[str]) -> dict[str, Any]:
    """The options that these arguments of `--set` state. Of two for one option, the later counts."""
    options = {}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        name = key.strip().lower().replace("-", "_")
        try:
            if name in _NEED_OBJECTS:
                raise Invalid("its value is made of Python objects. Pass it to prepare()")
            if name not in _READERS:
                raise Invalid(f"there is no such option. Did you mean `{nearest(name[:100], _READERS)}`?")
            if not text.strip():
                raise Invalid(f"it has no value. Write {name}=VALUE")
            options[name] = _READERS[name](Node(name, text.strip(), Path("--set"), 0))
        except Invalid as error:
            raise ZeroshardError(f"--set {assignment} is refused: {sentence(str(error))}") from None
    return options


def hand_on_options(assignments: Sequence[str]) -> dict[str, str]:
    """The environment variable by which a launcher gives its ranks these, after any that it was given itself."""
    return {_VARIABLE: json.dumps([*_handed_on(), *assignments])} if assignments else {}


def handed_on_options() -> dict[str, Any]:
    """The options that this process's launcher gave it."""
    return parse(_handed_on())


def options_are_used() -> bool:
    return _are_used


def note_options(config: object) -> None:
    """A model is being sharded with this Config."""
    global _are_used
    _are_used |= any(getattr(config, name) == value for name, value in handed_on_options().items())


def _handed_on() -> list[str]:
    return json.loads(os.environ.get(_VARIABLE) or "[]")
