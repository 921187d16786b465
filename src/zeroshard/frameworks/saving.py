"""A prepared model's weights in the forms that a framework's own save expects."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.api.unsharding import gathered
from zeroshard.checkpoint import files, opening, saving
from zeroshard.checkpoint.training_state import undistributed
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.frameworks.together import all_have_come
from zeroshard.memory.buffer import HOST
from zeroshard.tensor import parts


def can_save_sharded(model: nn.Module, optimizers: Sequence[Optimizer], otherwise: str) -> bool:
    """If `zeroshard.save` would refuse them, this warns, and adds `otherwise`. Every rank calls it, and it blocks."""
    cause = saving.obstacle(model, optimizers)
    if cause is not None:
        warnings.warn(f"{otherwise} The cause: {cause}", ZeroshardWarning, stacklevel=2)
    return cause is None


def sharded_state(model: nn.Module) -> dict[str, Any]:
    """Return the state dict with the parameters themselves in it, for a rank that writes nothing of a save."""
    signature = inspect.signature(model.state_dict).parameters
    takes_it = "keep_vars" in signature or any(each.kind is each.VAR_KEYWORD for each in signature.values())
    return model.state_dict(keep_vars=True) if takes_it else model.state_dict()


def host_state(
    model: nn.Module,
    wanted: Callable[[str, nn.Parameter], bool] | None = None,
    exact: bool = False,
    together: bool = False,
) -> dict[str, Any]:
    """Return the state dict in host memory. The device holds one whole parameter at a time, and tied ones stay tied.

    Unless it must be `exact`, each weight has the dtype that it came in, and not that of its master. DTensors are
    joined if the other ranks take part, as `together` says, and else refused.
    """
    state = sharded_state(model)
    copies = {}
    for key, value in list(state.items()):
        if not isinstance(value, nn.Parameter):
            state[key] = value.detach().cpu() if isinstance(value, torch.Tensor) else value
        elif wanted is not None and not wanted(key, value):
            del state[key]
        elif _compat.inner_tensors(value) is not None:
            state[key] = parts.with_whole_parts(value.detach(), HOST)
        else:
            if value not in copies:
                p = state_of(value)
                dtype = value.dtype if exact or p is None else p.original_dtype
                if p is not None and p.division is not None and not (together and p.dtensor is not None):
                    raise ZeroshardError(
                        f"{key} is divided between ranks, so one rank cannot save it. Call zeroshard.export() or "
                        "zeroshard.save() on every rank."
                    )
                with gathered(value):
                    copies[value] = undistributed(value).detach().to("cpu", dtype, copy=True)
            state[key] = copies[value].detach()
    return state


def is_divided(model: nn.Module, wanted: Callable[[str, nn.Parameter], bool] | None = None) -> bool:
    """Say whether ranks hold different parts of a prepared weight, as a DTensor, so that none can save it alone."""
    return any(
        _compat.is_dtensor(param) and state_of(param) is not None and (wanted is None or wanted(name, param))
        for name, param in model.named_parameters()
    )


def joined_state(model: nn.Module, writes: bool, exact: bool = False) -> dict[str, Any]:
    """Return `host_state` to a writer, for a model that `is_divided`. Every rank calls this."""
    if not all_have_come(model, "saving the weights"):
        raise ZeroshardError(
            "With autotp_size or autoep_size, no rank has whole weights. Save the model on every rank, not on one."
        )
    if writes:
        return host_state(model, exact=exact, together=True)
    for param in dict.fromkeys(value for value in sharded_state(model).values() if _compat.is_dtensor(value)):
        undistributed(param)
    return {}


def checkpoint_state(model: nn.Module, writes: bool) -> dict[str, Any]:
    """Return the state for a checkpoint that every rank assembles and one writes. It has the masters, to train on."""
    return host_state(model, exact=True) if writes else sharded_state(model)


def dtype_before_masters(module: nn.Module) -> torch.dtype | None:
    """Return the 16-bit dtype in which a module's weights came, if they now have fp32 masters."""
    widened = (p for p in map(state_of, module.parameters()) if p is not None and p.master_is_wider)
    return next((p.original_dtype for p in widened), None)


def write_latest(folder: Path, tag: str) -> None:
    """Write DeepSpeed's file that names the newest checkpoint of a folder. A crash leaves one that is whole."""
    draft = folder / f"{opening.LATEST}.partial"
    draft.unlink(missing_ok=True)
    files.write_durably(draft, tag.encode(), files.mode_of([folder / opening.LATEST]))
    os.replace(draft, folder / opening.LATEST)
