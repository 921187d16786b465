"""How a value was computed from 16-bit views, so that it can be computed again from the masters.

See Note [Upcasting]. All of this runs within `_compat.no_torch_function`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zeroshard import _compat
from zeroshard.engine.weights.classes import OverWeight, Rounded
from zeroshard.errors import ZeroshardError
from zeroshard.process import randomness
from zeroshard.tensor.sharded import ShardedTensor, whole


class _Outdated(Exception):
    """An operand has been edited since."""


class _Weight(NamedTuple):
    """Part of a weight. It holds no view, which would keep the bucket's memory."""

    storage: weakref.ref[Any]
    edits: int
    place: tuple[Any, ...]

    def value(self) -> torch.Tensor:
        storage = self.storage()
        if storage is None or storage.edits != self.edits:
            raise _Outdated
        return whole(ShardedTensor.over(storage, *self.place))


class _Operand:
    """One tensor of a call: a weight, an earlier result, or any other tensor as it is."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._source: _Weight | Recipe | torch.Tensor = tensor
        self._version = _version_of(tensor)
        storage = getattr(tensor._param(), "_sharded_storage", None) if isinstance(tensor, OverWeight) else None
        if storage is not None and isinstance(tensor, OverWeight) and tensor._start is not None:
            place = tensor.shape, tensor.stride(), tensor.storage_offset() - tensor._start
            self._source = _Weight(weakref.ref(storage), storage.edits, place)
        elif isinstance(tensor, Rounded) and tensor._recipe.uses_weights:
            self._source = tensor._recipe if tensor._recipe.version == self._version else _EDITED

    def value(self) -> torch.Tensor:
        source = self._source
        if not isinstance(source, torch.Tensor):
            return source.value()
        if _version_of(source) != self._version:
            raise _Outdated
        return source.float().clone() if isinstance(source, Rounded) else source

    @property
    def uses_weights(self) -> bool:
        return not isinstance(self._source, torch.Tensor)


class Recipe:
    """One call, with its operands as they are now."""

    def __init__(
        self, func: Callable[..., Any] | None, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._func = func
        self.uses_weights = func is None
        self.version: int | None = None
        if not name.endswith("_like") and not name.startswith("new_"):  # which take only the shape
            self._args = [self._recorded(value) for value in args]
            self._kwargs = {key: self._recorded(value) for key, value in kwargs.items()}

    def _recorded(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._recorded, value))
        if not isinstance(value, torch.Tensor):
            return value
        operand = _Operand(value)
        self.uses_weights |= operand.uses_weights
        return operand

    def of(self, result: torch.Tensor) -> Recipe:
        """Note the call's result, after whose next edit this recipe no longer holds."""
        self.version = _version_of(result)
        return self

    def value(self) -> torch.Tensor:
        if self._func is None:
            raise _Outdated
        args, kwargs = _compat.tree_map_only(_Operand, _Operand.value, (self._args, self._kwargs))
        return self._func(*args, **kwargs)

    @staticmethod
    def from_the_masters(values: Rounded, target: str) -> torch.Tensor:
        """Compute a value again, for the weight `target`. It blocks to read the masters."""
        before = randomness.capture(values.device)
        try:
            with torch.no_grad(), _compat.unobserved():
                exact = _Operand(values).value()
            if not randomness.of_those_that_moved(before, values.device):
                return exact.float()
            randomness.restore(before, values.device)
        except _Outdated:
            pass
        raise ZeroshardError(
            f"Forward gave {target} values that it had computed from 16-bit weights, which would round away small "
            "updates. They cannot be computed again in fp32, since they are random or an operand has changed. Compute "
            "them from `.data` or `.float()`, or name the weight in `keep_fp32`."
        )


_EDITED = Recipe(None, "", (), {})


def _version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else _compat.version_of(tensor)
