"""Gives a model's 16-bit outputs back in fp32, whatever containers they are in."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch


def _rebuilt(sequence: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    """The same kind of sequence with other items. A subclass's constructor may take anything, so it is avoided."""
    if isinstance(sequence, list):
        duplicate = copy.copy(sequence)
        duplicate[:] = items
        return duplicate
    if hasattr(sequence, "n_sequence_fields"):  # such as the result of `max`
        return type(sequence)(items)
    rebuilt = tuple.__new__(type(sequence), items)
    if hasattr(sequence, "__dict__"):
        vars(rebuilt).update(vars(sequence))
    return rebuilt


def upcast_outputs(output: Any, dtype: torch.dtype) -> Any:
    """`output` with its 16-bit tensors in fp32, so that they meet fp32 targets. Other objects stay as they are."""
    if isinstance(output, torch.Tensor):
        return output.float() if output.dtype == dtype else output
    if isinstance(output, list | tuple):
        items = [upcast_outputs(item, dtype) for item in output]
        if all(new is old for new, old in zip(items, output, strict=True)):
            return output
        return _rebuilt(output, items)
    put: Callable[[Any, Any, Any], None] = object.__setattr__
    if isinstance(output, dict | UserDict):
        fields = dict(output)
        put = operator.setitem
    elif isinstance(output, SimpleNamespace):
        fields = vars(output)
    elif dataclasses.is_dataclass(output) and not isinstance(output, type):
        fields = {field.name: getattr(output, field.name, None) for field in dataclasses.fields(output)}
    else:
        return output
    changed = {name: new for name, old in fields.items() if (new := upcast_outputs(old, dtype)) is not old}
    output = copy.copy(output) if changed else output
    for name, value in changed.items():
        put(output, name, value)
    return output
