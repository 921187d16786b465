"""At stage 3: autograd remembers where a weight lies instead of holding it, and backward gathers it again."""

from __future__ import annotations

from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine.borrowed import Borrowed
from zeroshard.engine.schedule import Schedule
from zeroshard.engine.widening import Watched, WatchedLoan

_PLAIN = (torch.Tensor, Borrowed, Watched, WatchedLoan)


def regathering(schedule: Schedule) -> Any:
    """A context for a forward pass, or None where the user has saving hooks of their own, as checkpointing does."""
    if not torch.is_grad_enabled() or _compat.saving_hooks_active() or _compat.in_transform():
        return None

    def pack(tensor: torch.Tensor) -> tuple[Any, ...]:
        bucket = schedule.owner(tensor) if type(tensor) in _PLAIN and tensor.layout == torch.strided else None
        if bucket is None or tensor.dtype != bucket.compute or tensor.is_conj():
            return tensor.detach(), tensor._version, None
        place = bucket, tensor.shape, tensor.stride(), tensor.storage_offset()
        return _compat.witness(tensor), tensor._version, place

    def unpack(packed: tuple[Any, ...]) -> torch.Tensor:
        tensor, version, place = packed
        if tensor._version != version:  # autograd leaves this check to whoever installs hooks
            shape = list(tensor.shape if place is None else place[1])
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {shape} is at version {tensor._version}; expected version {version} instead."
            )
        return tensor if place is None else schedule.need(place[0]).as_strided(*place[1:])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
