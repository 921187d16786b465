"""What a call that reaches `__torch_function__` is about to do, judged by the function's name."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from typing import Any

import torch

from zeroshard import _patches

_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_conj", "untyped_storage", "data_ptr"),
    *("__hash__", "__len__", "__set__", "__delete__", "backward", "grad", "retain_grad", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook"),
}
_CONVERSIONS = {"to", "type", "float", "half", "bfloat16", "cpu", "cuda", "_has_compatible_shallow_copy_type"}
_NORMS = ("_foreach_norm", "linalg_vector_norm")
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_NEW_GEOMETRY = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_", "detach_"}


class Use(enum.Enum):
    """What a function does with a weight's view."""

    READ = enum.auto()
    METADATA = enum.auto()
    EDIT = enum.auto()  # of its first argument's values
    GRADIENT = enum.auto()  # it differentiates with respect to the view
    OFFSET = enum.auto()  # it takes or gives an offset in the view's memory
    ADDRESS = enum.auto()  # it hands the view's memory to code that torch does not see
    ARRAY = enum.auto()  # it shares the view's memory with NumPy
    STATISTICS = enum.auto()  # it is a norm, which may update running statistics


_USES = {
    **dict.fromkeys(("grad", "backward"), Use.GRADIENT),
    **dict.fromkeys(("storage_offset", "as_strided"), Use.OFFSET),
    **dict.fromkeys(("data_ptr", "untyped_storage", "storage", "__dlpack__", "__cuda_array_interface__"), Use.ADDRESS),
    **dict.fromkeys(("numpy", "__array__"), Use.ARRAY),
    **dict.fromkeys(("batch_norm", "native_batch_norm", "instance_norm"), Use.STATISTICS),
    **dict.fromkeys(_NEW_GEOMETRY, Use.METADATA),
}


@functools.lru_cache(maxsize=4096)
def use_of(func: Any) -> tuple[str, Use]:
    """Return the function's name, and what it does with a view."""
    name = name_of(func)
    is_property = getattr(func, "__name__", "") == "__get__"
    if name in _USES and not (is_property and name == "grad"):
        return name, _USES[name]
    if not uses_values(func, name):
        return name, Use.METADATA
    return name, Use.EDIT if in_place(name) else Use.READ


@functools.cache
def may_give_a_view(name: str) -> bool:
    if name in _VIEW_PROPERTIES or name == "__getitem__":
        return True
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    return packet is not None and any(getattr(packet, overload).is_view for overload in packet.overloads())


def statistics_written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the running mean and variance that a call of a batch or instance norm updates."""
    is_functional = func in (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm)
    names = ("running_mean", "running_var") if is_functional else ("weight", "bias", "running_mean", "running_var")
    given = dict(zip(("input", *names, "training"), args, strict=False)) | kwargs
    if not given.get("training", given.get("use_input_stats")):
        return []
    return [given.get("running_mean"), given.get("running_var")]


def name_of(func: Any) -> str:
    """The name of a function that reaches `__torch_function__`, or of the property that it gets."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "")
    return name.partition(".")[0]  # an operator's own name ends with its overload, as in `mul_.Scalar`


def uses_values(func: Any, name: str) -> bool:
    return name in _VIEW_PROPERTIES if getattr(func, "__name__", "") == "__get__" else name not in _METADATA


def in_place(name: str) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in ("__iter__", "__invert__", "__int__"))
    return name.endswith("_")


def converts_module(name: str) -> bool:
    """Whether it is `Module.to`, or one of its kin, at work on a tensor."""
    return name in _CONVERSIONS and _patches.running.conversion


def measures_to_clip(name: str) -> bool:
    return name in _NORMS and _patches.running.clipping


def operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    tensors = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif type(value) in (list, tuple):
            tensors += [leaf for leaf in value if isinstance(leaf, torch.Tensor)]
    return tensors


def has_a_dtensor(types: Iterable[type]) -> bool:
    """Whether one of the classes of dtensors.py is among these. It takes the call first, and then hands it on."""
    return any(hasattr(kind, "around") for kind in types)
