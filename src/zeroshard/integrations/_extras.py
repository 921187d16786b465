"""Imports a framework, or says what to install."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType

from torch.torch_version import TorchVersion

from zeroshard.errors import ZeroshardError

# The oldest version that is supported, and the newest that is tested.
VERSIONS = {
    "accelerate": ("1.6", "1.16"),
    "transformers": ("4.57", "5.27"),
    "lightning": ("2.6", "2.6"),
    "pytorch_lightning": ("2.6", "2.6"),
}


class AbsentError(ZeroshardError, AttributeError):
    """For a part of another library that zeroshard lacks. An AttributeError too, so that `hasattr` gives its answer."""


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
    version = getattr(sys.modules[package], "__version__", "")
    oldest, newest = VERSIONS[package]
    fix = f'Install one of those: pip install "{package}>={oldest},<={newest}.99"'
    supported = f"zeroshard supports {package} {oldest} to {newest}"
    if TorchVersion(version) < oldest:
        raise MissingExtraError(f"{supported}, and this is {version}. {fix}")
    if moved := [hook for hook in hooks if not _has(module, hook)]:
        raise MissingExtraError(f"{supported}. This is {version}, which has no {', '.join(moved)}. {fix}")
    return module


def _has(module: ModuleType, path: str) -> bool:
    try:
        functools.reduce(getattr, path.split("."), module)
    except (AttributeError, ImportError):
        return False
    return True
