"""Mixed precision at a module's edges: autocast on the way in, fp32 on the way out."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch


def autocast_if_off(device: torch.device, dtype: torch.dtype | None) -> Any:
    """A context that turns autocast on, or None if there is nothing to do. Inputs themselves are never cast."""
    if dtype is None or (torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == dtype):
        return None
    return torch.autocast(device.type, dtype)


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


def widened(output: Any, dtype: torch.dtype) -> Any:
    """`output` with its 16-bit tensors in fp32, so that they meet fp32 targets. Other objects stay as they are."""
    if isinstance(output, torch.Tensor):
        return output.float() if output.dtype == dtype else output
    if isinstance(output, list | tuple):
        items = [widened(item, dtype) for item in output]
        if all(new is old for new, old in zip(items, output, strict=True)):
            return output
        return _rebuilt(output, items)
    put: Callable[[Any, Any, Any], None] = object.__setattr__
    if isinstance(output, dict | UserDict):
        fields, put = dict(output), operator.setitem
    elif isinstance(output, SimpleNamespace):
        fields = vars(output)
    elif dataclasses.is_dataclass(output) and not isinstance(output, type):
        fields = {field.name: getattr(output, field.name, None) for field in dataclasses.fields(output)}
    else:
        return output
    changed = {name: new for name, old in fields.items() if (new := widened(old, dtype)) is not old}
    output = copy.copy(output) if changed else output
    for name, value in changed.items():
        put(output, name, value)
    return output
