"""Parameters and buffers that stay plain and each rank's own: the `ignore` option, and DDP's ignore list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.errors import ZeroshardError


def ignored_tensors(model: nn.Module, wanted: Sequence[Any] | None) -> set[torch.Tensor]:
    if wanted is not None:
        return tensors_named_by("ignore", model, wanted)
    ignored: set[torch.Tensor] = set()
    for module in model.modules():
        if names := _compat.ddp_ignore_list(module):
            ignored |= {
                tensor for name, tensor in (*module.named_parameters(), *module.named_buffers()) if name in names
            }
    return ignored


def tensors_named_by(option: str, model: nn.Module, entries: Sequence[Any]) -> set[torch.Tensor]:
    """The model's parameters and buffers that an option names: by themselves, by their module, or by its class."""
    own = {*model.parameters(), *model.buffers()}
    named: set[torch.Tensor] = set()
    for entry in entries:
        modules = [each for each in model.modules() if isinstance(each, entry)] if isinstance(entry, type) else [entry]
        found = (
            {entry}
            if isinstance(entry, torch.Tensor)
            else {t for m in modules for t in (*m.parameters(), *m.buffers())}
        )
        if not found & own:
            what = entry.__name__ if isinstance(entry, type) else f"a {type(entry).__name__}"
            raise ZeroshardError(f"`{option}` names {what}, which matches no parameter of this model. Remove it.")
        named |= found & own
    return named
