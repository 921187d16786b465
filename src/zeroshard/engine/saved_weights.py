"""At stage 3, has autograd save where a weight lies in its bucket, and not the weight. Backward unshards it again."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.schedule import Scheduler
from zeroshard.engine.views import PlainSubclass


class _Place(NamedTuple):
    """Where a weight, or a view of one, lies in its bucket."""

    bucket: Bucket
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    layout: object  # of the DTensor around it, if there is one


# What autograd keeps for backward: a tensor and its count of edits. For a weight, a probe of that count, and its place.
_Saved = tuple[torch.Tensor, int, _Place | None]


def users_hooks_are_active() -> bool:
    """Say whether the innermost hooks on saved tensors are the user's, as an offloader's are.

    Those of torch's checkpoints do not count. They keep nothing, and must see the same tensors in their replay.
    """
    hooks = _compat.saving_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") not in (__name__, "torch.utils.checkpoint")


def hooks_for(scheduler: Scheduler) -> torch.autograd.graph.saved_tensors_hooks | None:
    """Return a context with hooks that save this model's weights by their place, or None if none is needed."""
    if not torch.is_grad_enabled() or _compat.in_transform():
        return None
    earlier = _compat.saving_hooks()
    if earlier is not None and not users_hooks_are_active():
        return None

    def pack(saved: torch.Tensor) -> _Saved:
        """Keep a weight's place, or any other tensor as it is."""
        tensor = saved
        is_plain = type(tensor) is torch.Tensor or isinstance(tensor, PlainSubclass)
        if not is_plain:  # it may be a DTensor around a view
            tensor = _compat.local_of(saved)
            is_plain = type(tensor) is torch.Tensor or isinstance(tensor, PlainSubclass)
        bucket = scheduler.bucket_of(tensor) if is_plain and _compat.has_storage(tensor) else None
        if bucket is not None and bucket.unsharded is not None:
            with _compat.no_torch_function():
                if tensor.dtype == bucket.compute_dtype and not tensor.is_conj():
                    layout = None if tensor is saved else _compat.layout_of(saved)
                    place = _Place(bucket, tensor.shape, tensor.stride(), int(tensor.storage_offset()), layout)
                    views = scheduler.views[bucket]
                    index = bisect.bisect_right(views.offsets, place.offset - bucket.unsharded.storage_offset()) - 1
                    probe = views.param_states[index].version_probe
                    return probe, _compat.version_of(probe), place
        return saved.detach(), _compat.version_of(saved), None

    def unpack(saved: _Saved) -> torch.Tensor:
        """Give backward its tensor. This is where it unshards a bucket: there is no hook before a unit's backward."""
        tensor, expected, place = saved
        actual = _compat.version_of(tensor)
        if actual != expected:  # autograd leaves this check to whoever installs hooks
            shape = list(tensor.shape if place is None else place.shape)
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {shape} is at version {actual}; expected version {expected} instead."
            )
        if place is None:
            return tensor
        with _compat.unobserved():
            view = scheduler.unshard(place.bucket).as_strided(place.shape, place.stride, place.offset)
        return view if place.layout is None else _compat.new_dtensor(view, place.layout)

    if earlier is None:
        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
    return _before_users_hooks(pack, unpack, *earlier)


def _before_users_hooks(
    pack: Callable[[torch.Tensor], _Saved],
    unpack: Callable[[_Saved], torch.Tensor],
    users_pack: Callable[[torch.Tensor], Any],
    users_unpack: Callable[[Any], torch.Tensor],
) -> torch.autograd.graph.saved_tensors_hooks:
    """Give the user's hooks all but the weights, which they would keep whole, and whose addresses are used again.

    For each weight they get an empty tensor, since a checkpoint that is made of such hooks counts its tensors.
    """

    def pack_either(saved: torch.Tensor) -> tuple[_Saved | None, Any]:
        ours = pack(saved)
        if ours[2] is None:
            return None, users_pack(saved)
        return ours, users_pack(ours[0].new_empty(0))

    def unpack_either(saved: tuple[_Saved | None, Any]) -> torch.Tensor:
        ours, theirs = saved
        tensor = users_unpack(theirs)
        return tensor if ours is None else unpack(ours)

    return torch.autograd.graph.saved_tensors_hooks(pack_either, unpack_either)
