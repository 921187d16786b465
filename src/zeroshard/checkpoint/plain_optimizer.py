"""`zeroshard export --optimizer`: a checkpoint's optimizer as the state dict that plain PyTorch loads."""

from __future__ import annotations

import io
import uuid
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.checkpoint import files, tree
from zeroshard.checkpoint.exporting import weights_in
from zeroshard.checkpoint.group import explained
from zeroshard.checkpoint.reader import Reader
from zeroshard.errors import ZeroshardError


def export_optimizer(checkpoint: files.StrPath, path: files.StrPath) -> None:
    """Write one file for `torch.load`. The whole state is in the host's memory meanwhile, as it is for that call."""
    folder = files.as_path(checkpoint, "export")
    target = files.as_path(path, "export")
    with explained("The export"), weights_in(folder) as (_, reader):
        if not isinstance(reader, Reader) or reader.part.get("own parameters"):
            raise ZeroshardError(
                f"{folder} is DeepSpeed's, of a split model, or has ignored parameters, so its optimizer is not one "
                "state dict. Load it into the prepared model, and save optimizer.state_dict()."
            )
        if (count := len(reader.part["optimizers"])) != 1:
            raise ZeroshardError(f"{folder} holds {count} optimizers, and --optimizer needs one. Drop the option.")
        state = _state_dict(reader, reader.part["optimizers"][0])
    for leaf in _compat.tree_leaves(state, is_leaf=lambda leaf: type(leaf) is tree.Instance):
        if type(leaf) is tree.Instance:
            raise ZeroshardError(
                f"The optimizer in {folder} keeps objects that only its own library can make. Load it into the "
                "prepared model, and save optimizer.state_dict()."
            )

    files.make_folder(target.parent)
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with files.writing(target):
            with io.BufferedWriter(files.create(partial, files.mode_of([target]))) as file:  # type: ignore[type-var]
                torch.save(state, file)
            partial.replace(target)
    finally:
        files.remove(partial)


def _state_dict(reader: Reader, entry: dict[str, Any]) -> dict[str, Any]:
    if entry.get("as given"):
        return reader.shared(entry["other state"])
    names = [name for group in entry["groups"] for name in group["params"]]
    positions = {name: position for position, name in enumerate(names)}
    packed = {key: reader.shared(value) for key, value in entry["other"].items()}
    packed["state"] = dict(reader.shared(entry["other state"]))
    packed["state"] |= {positions[name]: reader.shared(state) for name, state in entry["state"].items()}
    packed["param_groups"] = [
        {key: reader.shared(value) for key, value in group["settings"].items()}
        | {"params": [positions[name] for name in group["params"]]}
        for group in entry["groups"]
    ]
    return packed
