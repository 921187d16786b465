"""Imports a framework, or says what to install."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType

from zeroshard.errors import ZeroshardError

TESTED = {"accelerate": "1.16", "transformers": "5.27", "lightning": "2.6", "pytorch_lightning": "2.6"}


class MissingExtraError(ZeroshardError, ImportError):
    """An ImportError too, so that code which probes for an optional import catches it."""


def require(name: str, extra: str, hooks: Iterable[str] = ()) -> ModuleType:
    """Import `name`. `hooks` are dotted paths within it: an override of one that has moved would never be called."""
    package = name.partition(".")[0]
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f"zeroshard.integrations.{extra} needs {package}, which cannot be imported ({error}). "
            f'In zeroshard\'s folder, run: pip install ".[{extra}]"'
        ) from error
    if moved := [hook for hook in hooks if not _has(module, hook)]:
        version = getattr(sys.modules[package], "__version__", "")
        raise MissingExtraError(
            f"{package} {version} has no {', '.join(moved)}, which zeroshard.integrations.{extra} relies on. "
            f'Install the version that it is tested with: pip install "{package}=={TESTED[package]}.*"'
        )
    return module


def _has(module: ModuleType, path: str) -> bool:
    try:
        functools.reduce(getattr, path.split("."), module)
    except (AttributeError, ImportError):
        return False
    return True
