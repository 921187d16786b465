"""Reads DeepSpeed's pickles with torch's restricted loader, so that no code in them runs, and without DeepSpeed."""

from __future__ import annotations

import argparse
import pathlib
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from zeroshard.checkpoint import files
from zeroshard.errors import ZeroshardError

_PIECE = 1 << 22  # bytes
_rebuild_array: Any = np.empty(0).__reduce__()[0]
_rebuild_scalar: Any = np.float32(0).__reduce__()[0]
# Plain data that scripts put in `client_state`, by its name in a pickle. NumPy 2 has renamed its core.
_HARMLESS: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "pathlib.PosixPath": pathlib.PosixPath,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    **{f"numpy.{core}.multiarray._reconstruct": _rebuild_array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _rebuild_scalar for core in ("core", "_core")},
}
_NUMPY_DTYPES = list({type(np.dtype(code)) for code in "?bhilBHILefd"})


class Record:
    """Stands for an object of any of DeepSpeed's classes, such as a loss scaler. It has that one's attributes."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments  # of an enum, its value


def read(path: Path) -> dict[str, Any]:
    """The file's dict. Its tensors are mapped, and take no memory until they are read."""
    if not path.is_file():
        raise ZeroshardError(f"{path} is missing. Restore it, or use an earlier checkpoint.")
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        known = {name: Record if name.startswith("deepspeed.") else _HARMLESS.get(name) for name in names}
        if strangers := sorted(name for name, stand_in in known.items() if stand_in is None):
            raise ZeroshardError(
                f"{path} is a pickle that would call {', '.join(strangers)}, and zeroshard runs no code from a "
                "checkpoint. If you trust the file, allow that first with torch.serialization.add_safe_globals([...])."
            )
        dtypes = set(_NUMPY_DTYPES) - set(torch.serialization.get_safe_globals())
        allowed: list[Any] = [(each, name) for name, each in known.items()]
        with torch.serialization.safe_globals([*allowed, *dtypes]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except ZeroshardError:
        raise
    except Exception as error:
        raise files.damaged(path, f"torch cannot read it ({type(error).__name__}: {str(error)[:200]})") from error
    if not isinstance(content, dict):
        raise files.damaged(path, "it holds no dict")
    return content


def check(path: Path) -> None:
    """Compare the file with the checksums that torch has put in it, which its own loader ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.CRC:
                    with archive.open(member) as file:
                        while file.read(_PIECE):
                            pass
    except zipfile.BadZipFile as error:
        raise files.damaged(path, str(error)) from error
