"""The error for the parts of DeepSpeed that zeroshard does not have."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from zeroshard.integrations._extras import AbsentError


def refuse(name: str) -> NoReturn:
    raise AbsentError(
        f"{name} is not among the parts of DeepSpeed that zeroshard has, which docs/reference/frameworks.md lists. "
        "Remove it from the script, or run the script with DeepSpeed."
    )


def module_getattr(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for one of this package's modules."""
    return lambda name: refuse(f"{module.removeprefix('zeroshard.integrations.')}.{name}")
