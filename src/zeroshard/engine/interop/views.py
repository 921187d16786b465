"""The plain tensors that a module computes with, in place of its sharded parameters. See Note [Views]."""

# Note [Views]
# Within forward and backward, a view of the unsharded bucket stands for its parameter wherever Python lets it: it is an
# instance of nn.Parameter, hashes as the parameter does, shares its attributes, hooks and gradient, and turns back into
# the parameter when a module is given it. A custom function gets it back as a view from `ctx.saved_tensors`. One that
# is kept after its bucket has been resharded passes its later uses on to the parameter.

from __future__ import annotations

import weakref
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine.interop.functions import in_place, name_of, operands, uses_values
from zeroshard.engine.param import ParamState, state_of
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.sharded import flatten_like
from zeroshard.tensor.storage import editing

_WIDE = (torch.float32, torch.float64)


class UnshardedView(torch.Tensor):
    """A view of an unsharded bucket, which behaves as its parameter does.

    Operations on it run at full speed, since it intercepts none. An edit through `.data` leaves no trace on a
    tensor, so `.data` is the sharded parameter's own.
    """

    __torch_function__ = _compat.disabled_torch_function  # type: ignore[assignment]
    _is_param = True  # isinstance(..., nn.Parameter) asks for this
    _param: weakref.ref[Any]

    @property  # type: ignore[override]
    def data(self) -> Any:
        return self._written_back().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        param = self._written_back()
        with _compat.no_torch_function():
            param.data = values.to(param.dtype) if values.dtype == self.dtype else values

    def _written_back(self) -> Any:
        """The parameter, once it has the edits that were made to this view."""
        param: Any = self._param()
        if (p := state_of(param)) is not None:
            p.engine.forward.views[p.bucket].write_back([p])
        return param

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._param(), name)  # what the user attached to the parameter

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name.startswith("_") or name == "data":
            super().__setattr__(name, value)
        else:
            setattr(self._param(), name, value)

    def __hash__(self) -> int:
        return id(self._param())

    def __eq__(self, other: object) -> Any:
        return equal_to_itself(self) if parameter_for(other) is self._param() else super().__eq__(other)

    def requires_grad_(self, mode: bool = True) -> Any:
        param: Any = self._param()
        return param.requires_grad_(mode)

    def register_hook(self, hook: Any) -> Any:
        return self._param().register_hook(hook)  # type: ignore[union-attr]

    def retain_grad(self) -> None:
        """A parameter keeps its gradient anyway."""

    @property  # type: ignore[misc]
    def grad(self) -> Any:  # type: ignore[override]
        """The parameter's own, except to torch, whose compiler would try to trace it."""
        return None if _compat.called_by_torch() else self._param().grad  # type: ignore[union-attr]

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Registering a parametrization sets a weight to itself. That is no edit, so one rank alone may do it."""
        return self if len(args) == 1 and args[0] is self else super().set_(*args, **kwargs)

    def as_strided(self, size: Any, stride: Any, storage_offset: Any = None) -> torch.Tensor:
        """An offset counts from this weight, and not from its bucket."""
        offset = None if storage_offset is None else self.storage_offset() + storage_offset
        return super().as_strided(size, stride, offset)

    # What asks for fp32 gets all its digits.

    def float(self) -> torch.Tensor:
        return widened(self)

    def double(self) -> torch.Tensor:
        return widened(self).double()

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        converted = super().to(*args, **kwargs)
        return widened(self).to(converted) if self.dtype.itemsize == 2 and converted.dtype in _WIDE else converted

    def type(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self.to(dtype) if dtype in _WIDE else super().type(dtype, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return deepcopy(self._written_back(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class KeptView(UnshardedView):
    """A view that somebody holds after its bucket was resharded. Its values are good until the masters change."""

    _edits: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        kwargs = kwargs or {}
        with _compat.no_torch_function():
            name = name_of(func)
            kept = [tensor for tensor in operands(args, kwargs) if isinstance(tensor, KeptView)]
            needs_parameter = func in (torch.autograd.grad, torch.autograd.backward) or in_place(name)
            if not kept or not (needs_parameter or (uses_values(func, name) and any(map(_is_outdated, kept)))):
                return func(*args, **kwargs)
            args, kwargs = _compat.tree_map_only(KeptView, parameter_for, (args, kwargs))
        return func(*args, **kwargs)


def mark_kept(references: Iterable[weakref.ref[Any]]) -> None:
    """Their bucket has let go of these views. Those that live on are somebody else's."""
    for reference in references:
        view = reference()
        p = None if view is None else state_of(view._param())
        if view is not None and p is not None:
            view._edits = p.bucket.edits
            view.__class__ = KeptView


def _is_outdated(view: KeptView) -> bool:
    p = state_of(view._param())
    return p is None or p.bucket.edits != view._edits or p.engine.forward.computing(p)


def parameter_for(value: Any) -> Any:
    """The parameter that a view stands for. Anything else is given back as it is."""
    return value._written_back() if isinstance(value, UnshardedView) else value


class _EqualToItself(torch.Tensor):
    """`weight == weight`, between a view and its parameter. A dict asks that of a key which is not the same object."""

    __torch_function__ = _compat.disabled_torch_function  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return True


def equal_to_itself(view: torch.Tensor) -> torch.Tensor:
    with _compat.no_torch_function():
        return torch.eq(view, view).as_subclass(_EqualToItself)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in fp32. A 16-bit view of a matrix gives its master's values, which are read from the other ranks.

    A vector is in 16 bits only on an accelerator, in a layer that most models have in every block. Reading those would
    stall the device at each, so they are only converted.
    """
    with _compat.no_torch_function():
        p = state_of(tensor._param()) if isinstance(tensor, UnshardedView) else None
        is_rounded = p is not None and p.bucket.dtype.itemsize > p.bucket.compute_dtype.itemsize and len(p.shape) > 1
        if not is_rounded or torch.compiler.is_compiling() or _compat.in_transform():
            return torch.Tensor.float(tensor)
        return _Widen.apply(tensor._written_back())  # type: ignore[attr-defined]


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: Any) -> torch.Tensor:
        with _compat.unobserved():
            return param.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def as_saved(tensor: Any) -> Any:
    """What a custom function's backward gets for a saved tensor. Hooks on saved tensors give a weight back as plain."""
    params = getattr(getattr(tensor, "grad_fn", None), "routes_to", None)
    if params is None:
        return tensor
    param = params[tensor.output_nr]
    if type(tensor) is torch.Tensor:
        tensor._param = weakref.ref(param)  # type: ignore[attr-defined]
        tensor.__class__ = UnshardedView
    p = state_of(param)
    tracer = None if p is None else p.engine.forward.tracer
    if tracer is not None and p in tracer.needs_fp32:
        return widened(tensor)  # as its forward got it
    return tensor


def write_back(p: ParamState, view: torch.Tensor) -> None:
    """Carry an in-place edit of a view to the master, which keeps its precision where nothing changed.

    Every rank calls this, and it blocks.
    """
    if view.shape != p.shape:
        raise ZeroshardError(
            f"Forward changed the shape of {p.name} in place, from {tuple(p.shape)} to {tuple(view.shape)}, but it is "
            "sharded. Use the operation that returns a new view, such as `squeeze` for `squeeze_`."
        )
    if p.bucket.is_compressed and not p.bucket.resident:
        raise ZeroshardError(
            f"Forward edited {p.name}, but with compress_traffic it has only a rounded copy. Name it in `keep_fp32`."
        )
    with torch.no_grad():
        values = flatten_like(view.detach(), p.like)
        with editing([p.param._sharded_storage], "edit within forward", [values]):
            own = values[slice(*p.master.span)]
            master = p.master.read().to(values.device)
            p.master.write(torch.where(own == master.to(own.dtype), master, own.to(master.dtype)))
