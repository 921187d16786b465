"""The objects that other libraries' optimizers keep, such as GaLore's projectors, as values of a checkpoint.

An object is stored as its class's name and its attributes. Loading imports nothing, and calls no constructor. It makes
only members of enums, generators, and instances of classes from the optimizer's own packages.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.checkpoint import tree
from zeroshard.checkpoint.tree import Instance
from zeroshard.errors import ZeroshardError

_GENERATOR = "torch:Generator"
_NO_PACKAGES = {"torch", "builtins", "abc", "typing"}  # of which an optimizer may have a base
AS_BUILT = Instance("", "", None)  # stands for a setting, such as a function, that the optimizer's constructor gives it


def with_inner(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Yield the optimizer, and those that it wraps."""
    yield optimizer
    for value in vars(optimizer).values():
        if isinstance(value, Optimizer) and value is not optimizer:
            yield from with_inner(value)


class Objects:
    """Takes one optimizer's values apart, or puts them together."""

    def __init__(self, optimizer: Optimizer) -> None:
        classes = [cls for each in with_inner(optimizer) for cls in type(each).__mro__]
        self._packages = {cls.__module__.partition(".")[0] for cls in classes} - _NO_PACKAGES
        # An object that several places share is stored at each, under one key, and made once.
        self._keys: dict[int, tuple[str, object]] = {}
        self._made: dict[str, object] = {}

    @property
    def is_foreign(self) -> bool:
        """Whether the optimizer is not all torch's."""
        return bool(self._packages)

    def apart(self, value: Any, place: str) -> Any:
        """Replace each object that can be made again. Any other stays, for `tree.encode` to refuse."""
        return self._apart(value, place, ()) if self.is_foreign else value

    def setting_apart(self, value: Any) -> Any:
        """The same for a value of a parameter group. What cannot be stored is left to the constructor."""
        if not self.is_foreign:
            return value
        value = self._apart(value, "", ())
        return value if why_not_storable(value, ("",)) is None else AS_BUILT

    def _apart(self, values: Any, place: str, outer: tuple[int, ...]) -> Any:
        def leaf_apart(value: Any) -> Any:
            cls = type(value)
            name = _GENERATOR if cls is torch.Generator else f"{cls.__module__}:{cls.__qualname__}"
            if isinstance(value, enum.Enum) and value.name in cls.__members__ and _named(name) is cls:
                return Instance(name, "", value.name)
            if cls is torch.Generator:
                content = [str(value.device), bytes(value.get_state().tolist())]
            elif not self._may_make(cls) or _named(name) is not cls or id(value) in outer:
                return value
            elif any(isinstance(leaf, nn.Parameter) for leaf in _compat.tree_leaves(vars(value))):
                return value  # the weight would come back as a mere copy
            else:
                content = self._apart(dict(vars(value)), place, (*outer, id(value)))
            key, _ = self._keys.setdefault(id(value), (f"{place} {len(self._keys)}", value))
            return Instance(name, key, content)

        return _compat.tree_map(leaf_apart, values)

    def _may_make(self, cls: Any) -> bool:
        """Say whether it is one of the optimizer's own classes, and has all its state in its attributes."""
        if not isinstance(cls, type) or issubclass(cls, Optimizer) or cls.__dictoffset__ == 0:
            return False
        is_own = cls.__module__.partition(".")[0] in self._packages
        return is_own and cls.__new__ is object.__new__ and not hasattr(cls, "__del__")

    def together(self, values: Any) -> Any:
        return _compat.tree_map(self._leaf_together, values, is_leaf=lambda leaf: type(leaf) is Instance)

    def _leaf_together(self, value: Any) -> Any:
        if type(value) is not Instance:
            return value
        cls = _named(value.name)
        with contextlib.suppress(TypeError, ValueError, KeyError, RuntimeError):
            if isinstance(cls, enum.EnumType):
                return cls[value.content]
            if cls is torch.Generator:
                device, state = value.content
                made = torch.Generator(device).set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
                return self._made.setdefault(value.key, made)
            if self._may_make(cls):
                made = object.__new__(cls)
                vars(made).update(self.together(value.content))
                return self._made.setdefault(value.key, made)
        raise ZeroshardError(
            f"The checkpoint's optimizer keeps a {value.name.replace(':', '.')}, which this one cannot make. Use the "
            "version of its library that saved it, or pass no optimizer to load only the weights."
        )


def _named(name: str) -> Any:
    """Look a class up among the modules that are imported already."""
    module, _, path = name.partition(":")
    return functools.reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part), path.split("."), sys.modules.get(module)
    )


def why_not_storable(value: Any, trail: tree.Trail) -> str | None:
    try:
        tree.encode(value, trail, lambda tensor, trail: "")
    except ZeroshardError as error:
        return str(error)
    return None
