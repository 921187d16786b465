"""What a call that reaches `__torch_function__` is about to do, judged by the function's name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from zeroshard import _compat

_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_conj", "untyped_storage", "data_ptr"),
    *("__hash__", "__len__", "__set__", "__delete__", "backward", "grad", "retain_grad", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook"),
}
_CONVERSIONS = {"to", "type", "float", "half", "bfloat16", "cpu", "cuda", "_has_compatible_shallow_copy_type"}
_NORMS = ("_foreach_norm", "linalg_vector_norm")
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}


def name_of(func: Any) -> str:
    """The name of a function that reaches `__torch_function__`, or of the property that it gets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def uses_values(func: Any, name: str) -> bool:
    return name in _VIEW_PROPERTIES if getattr(func, "__name__", "") == "__get__" else name not in _METADATA


def in_place(name: str) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in ("__iter__", "__invert__", "__int__"))
    return name.endswith("_")


def converts_module(name: str) -> bool:
    """Whether it is `Module.to`, or one of its kin, at work on a tensor."""
    return name in _CONVERSIONS and _compat.in_module_conversion()


def measures_to_clip(name: str) -> bool:
    return name in _NORMS and _compat.in_stock_clipping()


def operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    values = (
        leaf for value in (*args, *kwargs.values()) for leaf in (value if type(value) in (list, tuple) else (value,))
    )
    return [value for value in values if isinstance(value, torch.Tensor)]


def has_a_dtensor(types: Iterable[type]) -> bool:
    """Whether one of the classes of dtensors.py is among these. It takes the call first, and then hands it on."""
    return any(hasattr(kind, "around") for kind in types)
