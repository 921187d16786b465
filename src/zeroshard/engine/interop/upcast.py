"""Lets 16-bit views of weights serve code that was written for fp32 weights. See Note [Upcasting]."""

# Note [Upcasting]
# Under plain autocast a weight is fp32, so code may turn autocast off around it, or hand it to an operation that
# autocast does not cover. A 16-bit view would fail there. So each view's uses are traced for its first passes: such an
# operation gets it upcast, and an in-place edit goes to the master. A weight that needed this stays traced. For any
# other, tracing changed nothing, and it stops.

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine.interop.functions import in_place, name_of, operands, uses_values
from zeroshard.engine.interop.views import UnshardedView, widened
from zeroshard.engine.param import ParamState
from zeroshard.tensor.sharded import ShardedParameter

if TYPE_CHECKING:
    from zeroshard.engine.bucket import ParamViews

_Use = tuple[ParamState, bool]  # a weight, and whether its module is in training mode
_PASSES = 2


class Traced(torch.Tensor):
    """A 16-bit view of a weight, or a value computed from such views alone."""

    _tracer: UpcastTracer
    _uses: frozenset[_Use]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ShardedParameter) for kind in types):
            return NotImplemented  # direct_use.py replaces those by their views, and then comes back here
        with _compat.no_torch_function():
            if torch.compiler.is_compiling() or not uses_values(func, name := name_of(func)):
                return func(*args, **(kwargs or {}))
            tensors = operands(args, kwargs or {})
            traced = [tensor for tensor in tensors if isinstance(tensor, Traced)]
            if not traced:
                return func(*args, **(kwargs or {}))
            return traced[0]._tracer.run(func, name, args, kwargs or {}, tensors, traced)


class TracedView(Traced, UnshardedView):  # type: ignore[misc]
    """The view itself."""


class UpcastTracer:
    """One model's weights that are still traced, in training and in evaluation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device.type
        self._clock = 0
        self._first_use: dict[_Use, int] = {}
        self.needs_fp32: set[ParamState] = set()
        self._marked: list[weakref.ref[torch.Tensor]] = []
        self._entered: set[nn.Module] = set()
        self.trusted: set[_Use] = set()

    def begin_pass(self, clock: int) -> None:
        """`clock` grows from one forward pass to the next."""
        if clock == self._clock:
            return
        self._clock = clock
        for use, first in list(self._first_use.items()):
            p, _ = use
            if clock >= first + _PASSES and p not in self.needs_fp32:
                self.trusted.add(use)
                del self._first_use[use]

    def trace(self, views: ParamViews) -> None:
        """Trace the uses of these views until the pass ends, unless they are known to need no help."""
        if views.bucket.compute_dtype == views.bucket.dtype:
            return
        for owner, _, p in views.attributes:
            use = (p, owner.training)
            if use in self.trusted or p not in views.tensors:
                continue
            if p.is_compiled(owner):  # a change of class would compile it twice
                self.trusted.add(use)
            else:
                self._mark(views.tensors[p], TracedView, frozenset([use]))

    def enter(self, module: nn.Module, param_states: Sequence[ParamState], views: Sequence[ParamViews]) -> None:
        """A unit is called. If it is compiled, stop tracing its weights, which an earlier unit may have bound."""
        if not self._marked or module in self._entered:
            return
        self._entered.add(module)
        if _compat.is_compiled(module):
            for each in views:
                for p in each.tensors.keys() & param_states:
                    self.trusted |= {(p, True), (p, False)}
                    _unmark(each.tensors[p])

    def end_pass(self) -> None:
        """Forward is over, and what it leaves in the user's hands must be plain."""
        while self._marked:
            _unmark(self._marked.pop()())

    def _mark(self, tensor: torch.Tensor, cls: type, uses: frozenset[_Use]) -> None:
        tensor.__dict__.update(_tracer=self, _uses=uses)
        tensor.__class__ = cls
        self._marked.append(weakref.ref(tensor))

    def run(
        self,
        func: Callable[..., Any],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        traced: list[Traced],
    ) -> Any:
        uses = frozenset().union(*(tensor._uses for tensor in traced))
        param_states = {p for p, _ in uses}
        for use in uses - self.trusted:
            self._first_use.setdefault(use, self._clock)

        def run_upcast(change: Callable[[Any], Any]) -> Any:
            self.needs_fp32 |= param_states
            new_args, new_kwargs = _compat.tree_map_only(Traced, change, (args, kwargs))
            return func(*new_args, **new_kwargs)

        written = operands((kwargs.get("out"), args[0] if args and in_place(name) else None), {})
        if any(isinstance(tensor, Traced) for tensor in written):
            if torch.is_grad_enabled() or not all(isinstance(tensor, UnshardedView) for tensor in written):
                return func(*args, **kwargs)
            return run_upcast(lambda tensor: tensor._param() if isinstance(tensor, UnshardedView) else tensor.float())
        narrow = traced[0].dtype
        meets_narrow = any(tensor.dtype == narrow and not isinstance(tensor, Traced) for tensor in tensors)
        if not torch.is_autocast_enabled(self._device) and not meets_narrow:
            return run_upcast(widened)
        if all(tensor.layout == torch.strided for tensor in tensors):  # a sparse product would fail only in backward
            try:
                result = func(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, ValueError):
                pass  # if the dtypes were not the cause, it raises again below
            else:
                if len(traced) == len(tensors) and type(result) is torch.Tensor and result.dtype == narrow:
                    self._mark(result, Traced, uses)
                return result
        self.needs_fp32 |= param_states

        def upcast(tensor: torch.Tensor) -> torch.Tensor:
            return widened(tensor) if tensor.dtype == narrow and all(tensor is not w for w in written) else tensor

        args, kwargs = _compat.tree_map_only(torch.Tensor, upcast, (args, kwargs))
        with torch.autocast(self._device, enabled=False):
            return func(*args, **kwargs)


def _unmark(tensor: torch.Tensor | None) -> None:
    if isinstance(tensor, Traced):
        del tensor.__dict__["_tracer"], tensor.__dict__["_uses"]
        tensor.__class__ = UnshardedView if isinstance(tensor, UnshardedView) else torch.Tensor  # type: ignore[assignment]
