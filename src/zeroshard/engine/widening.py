"""Lets 16-bit copies of weights serve code that was written for fp32 ones. See Note [Watching]."""

# Note [Watching]
# Under plain autocast a weight is fp32, so code may turn autocast off around it, or hand it to an operation that
# autocast does not cover. A 16-bit copy would fail there. So each is watched for its first passes: such an operation
# gets it widened, and an in-place edit goes to the master. A weight that needed this stays watched. For any other,
# watching changed nothing, and it stops.

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine.borrowed import Borrowed
from zeroshard.engine.loan import Loan
from zeroshard.engine.slot import Slot
from zeroshard.tensor.sharded import ShardedParameter

_Use = tuple[Slot, bool]  # a weight, and whether its module is in training mode
_PASSES = 2
_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_conj", "untyped_storage", "data_ptr"),
    *("__hash__", "__len__", "__set__", "__delete__", "backward", "grad", "retain_grad", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook"),
}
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


def operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    values = (
        leaf for value in (*args, *kwargs.values()) for leaf in (value if type(value) in (list, tuple) else (value,))
    )
    return [value for value in values if isinstance(value, torch.Tensor)]


class Watched(torch.Tensor):
    """A 16-bit copy of a weight, or a value computed from such copies alone."""

    _watcher: Watcher
    _uses: frozenset[_Use]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ShardedParameter) for kind in types):
            return NotImplemented  # the lender borrows those first, and then comes back here
        with _compat.no_torch_function():
            if torch.compiler.is_compiling() or not uses_values(func, name := name_of(func)):
                return func(*args, **(kwargs or {}))
            tensors = operands(args, kwargs or {})
            watched = [tensor for tensor in tensors if isinstance(tensor, Watched)]
            if not watched:
                return func(*args, **(kwargs or {}))
            return watched[0]._watcher.run(func, name, args, kwargs or {}, tensors, watched)


class WatchedLoan(Watched, Borrowed):  # type: ignore[misc]
    """The copy itself."""


class Watcher:
    """One model's weights that are still watched, in training and in evaluation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device.type
        self._clock = 0
        self._first_use: dict[_Use, int] = {}
        self._awkward: set[Slot] = set()
        self._marked: list[weakref.ref[torch.Tensor]] = []
        self.trusted: set[_Use] = set()

    def tick(self, clock: int) -> None:
        """At the start of a pass."""
        if clock == self._clock:
            return
        self._clock = clock
        for use, first in list(self._first_use.items()):
            if clock >= first + _PASSES and use[0] not in self._awkward:
                self.trusted.add(use)
                del self._first_use[use]

    def watch(self, loan: Loan) -> None:
        if loan.bucket.compute == loan.bucket.dtype:
            return
        for owner, _, slot in loan.places:
            if (use := (slot, owner.training)) in self.trusted or slot not in loan.copies:
                continue
            if slot.is_compiled(owner):  # a change of class would compile it twice
                self.trusted.add(use)
            else:
                self._mark(loan.copies[slot], WatchedLoan, frozenset([use]))

    def unwatch(self) -> None:
        """Forward is over, and what it leaves in the user's hands must be plain."""
        while self._marked:
            if isinstance(tensor := self._marked.pop()(), Watched):
                del tensor.__dict__["_watcher"], tensor.__dict__["_uses"]
                tensor.__class__ = Borrowed if isinstance(tensor, Borrowed) else torch.Tensor  # type: ignore[assignment]

    def _mark(self, tensor: torch.Tensor, cls: type, uses: frozenset[_Use]) -> None:
        tensor.__dict__.update(_watcher=self, _uses=uses)
        tensor.__class__ = cls
        self._marked.append(weakref.ref(tensor))

    def run(
        self,
        func: Callable[..., Any],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        watched: list[Watched],
    ) -> Any:
        uses = frozenset().union(*(tensor._uses for tensor in watched))
        slots = {slot for slot, _ in uses}
        for use in uses - self.trusted:
            self._first_use.setdefault(use, self._clock)

        def helped(change: Callable[[Any], Any]) -> Any:
            self._awkward |= slots
            new_args, new_kwargs = _compat.tree_map_only(Watched, change, (args, kwargs))
            return func(*new_args, **new_kwargs)

        written = operands((kwargs.get("out"), args[0] if args and in_place(name) else None), {})
        if any(isinstance(tensor, Watched) for tensor in written):
            if torch.is_grad_enabled() or not all(isinstance(tensor, Borrowed) for tensor in written):
                return func(*args, **kwargs)
            return helped(lambda tensor: tensor._lender() if isinstance(tensor, Borrowed) else tensor.float())
        narrow = watched[0].dtype
        meets_narrow = any(tensor.dtype == narrow and not isinstance(tensor, Watched) for tensor in tensors)
        if not torch.is_autocast_enabled(self._device) and not meets_narrow:
            return helped(torch.Tensor.float)
        if all(tensor.layout == torch.strided for tensor in tensors):  # a sparse product would fail only in backward
            try:
                result = func(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError):
                pass  # if the dtypes were not the cause, it raises again below
            else:
                if len(watched) == len(tensors) and type(result) is torch.Tensor and result.dtype == narrow:
                    self._mark(result, Watched, uses)
                return result
        self._awkward |= slots

        def widen(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.float() if tensor.dtype == narrow and all(tensor is not w for w in written) else tensor

        args, kwargs = _compat.tree_map_only(torch.Tensor, widen, (args, kwargs))
        with torch.autocast(self._device, enabled=False):
            return func(*args, **kwargs)
