"""The tensors that a module computes with, in place of its sharded parameters. See Note [Views]."""

# Note [Views]
# Within forward and backward, a view of the unsharded bucket stands for its parameter wherever Python lets it: it is an
# instance of nn.Parameter, hashes as the parameter does, shares its attributes, hooks and gradient, and turns back into
# the parameter when a module is given it. A custom function gets it back as a view from `ctx.saved_tensors`.
#
# Every call on a view passes through view_calls.py, in every pass. A result that shares the view's memory, such as a
# row or a transpose, is a slice, and calls on it pass through there too. So a view or a slice that is kept after its
# bucket has let go of it can hand its later uses on to the parameter.

from __future__ import annotations

import weakref
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from zeroshard import _compat, _patches
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.engine import Engine, engine_for
from zeroshard.engine.extensions import Extension
from zeroshard.engine.param import state_of
from zeroshard.engine.views import PlainSubclass
from zeroshard.tensor.sharded import ShardedTensor, original_class, users_attributes

_WIDE = (torch.float32, torch.float64)
_OWN_ATTRIBUTES = ("_param", "_binding", "_start")


@dataclass(eq=False, slots=True)
class Binding:
    """What the views that were made from one unsharded buffer have in common, with their slices."""

    device_type: str
    is_rounded: bool  # whether the masters have another dtype than the views
    is_resharded: bool  # at stage 3
    edits: int  # the bucket's count when they were last bound. Their values are good until that changes
    is_bound: bool = False


class Intercepted(PlainSubclass):
    """A plain tensor, but that calls on it pass through view_calls.py."""

    rules: ClassVar[Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            return Intercepted.rules(func, types, args, kwargs or {})
        with _compat.no_torch_function():
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._plain_copy()

    def _plain_copy(self) -> torch.Tensor:
        return self.detach().clone().as_subclass(torch.Tensor)


class OverWeight(Intercepted):
    """A tensor that lies within one weight of an unsharded bucket."""

    _param: weakref.ref[Any]
    _binding: Binding
    _start: int | None  # the offset at which the weight begins. None if this reads its elements as something else

    def within(self, whole: Any) -> Any:
        """Return the same elements of the parameter, or of an alias of it."""
        raise NotImplementedError

    @property  # type: ignore[override]
    def data(self) -> Any:
        """The sharded parameter's own, since an edit through `.data` of a plain tensor would leave no trace."""
        if torch.compiler.is_compiling() or self._start is None or self._param() is None:
            return self.detach()
        return self.within(self.written_back().data)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self._assign(values)

    def _assign(self, values: torch.Tensor) -> None:
        raise NotImplementedError

    def written_back(self) -> Any:
        """Return the parameter, once it has the edits that were made to its view."""
        param = self._param()
        if (p := state_of(param)) is not None:
            engine_for(p).forward.views[p.bucket].write_back([p])
        return param


class WeightSlice(OverWeight):
    """A row, a transpose, a detached alias or any other view of a weight that forward has taken."""

    _has_graph: bool

    def within(self, whole: Any) -> Any:
        assert self._start is not None
        with _compat.no_torch_function():
            place = self.shape, self.stride(), self.storage_offset() - self._start
        return (whole if self._has_graph else whole.detach()).as_strided(*place)

    def _assign(self, values: torch.Tensor) -> None:
        self.__class__ = torch.Tensor  # type: ignore[assignment] # it no longer lies within the weight
        for name in (*_OWN_ATTRIBUTES, "_has_graph"):
            del self.__dict__[name]
        self.data = values


class UnshardedView(OverWeight):
    """A whole weight, which behaves as its parameter does."""

    _is_param = True  # isinstance(..., nn.Parameter) asks for this

    def within(self, whole: Any) -> Any:
        return whole

    def _assign(self, values: torch.Tensor) -> None:
        with _compat.no_torch_function():
            is_narrow = values.dtype == self.dtype and not isinstance(values, Intercepted)
            param = self.written_back()
            param.data = values.to(param.dtype) if is_narrow else values

    def __getattr__(self, name: str) -> Any:
        """What the user has attached to the parameter."""
        param = None if name in _OWN_ATTRIBUTES else self._param()
        if param is None or name.startswith("__"):
            raise AttributeError(name)
        if name.startswith("_") and name not in users_attributes(param) and not hasattr(original_class(param), name):
            raise AttributeError(name)  # it is one of ours
        return getattr(param, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name == "data" or name.startswith("__") or name in _OWN_ATTRIBUTES:
            super().__setattr__(name, value)
        else:
            setattr(self._param(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._param(), name)

    def __hash__(self) -> int:
        return id(self._param())

    def __eq__(self, other: object) -> Any:
        return equal_to_itself(self) if parameter_for(other) is self._param() else super().__eq__(other)

    def requires_grad_(self, mode: bool = True) -> Any:
        param: Any = self._param()
        return param.requires_grad_(mode)

    def register_hook(self, hook: Any) -> Any:
        return self._param().register_hook(hook)  # type: ignore[union-attr]

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self._param().register_post_accumulate_grad_hook(hook)  # type: ignore[union-attr]

    def retain_grad(self) -> None:
        """A parameter keeps its gradient anyway."""

    @property  # type: ignore[misc]
    def grad(self) -> Any:  # type: ignore[override]
        """The parameter's own, except to torch's compiler, which would try to trace it."""
        return None if _compat.in_compiler() else self._param().grad  # type: ignore[union-attr]

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Registering a parametrization sets a weight to itself. That is no edit, so one rank alone may do it."""
        return self if len(args) == 1 and args[0] is self else super().set_(*args, **kwargs)

    # What asks for fp32 gets all its digits.

    def float(self) -> torch.Tensor:
        return widened(self) if self.ndim > 1 else super().float()

    def double(self) -> torch.Tensor:
        return self.float().double()

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        converted = super().to(*args, **kwargs)
        return self.float().to(converted) if self.dtype.itemsize == 2 and converted.dtype in _WIDE else converted

    def type(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self.to(dtype) if dtype in _WIDE else super().type(dtype, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return deepcopy(self.written_back(), memo)


class Rounded(Intercepted):
    """Until the pass ends: a value that was computed from 16-bit views, and that plain autocast would have in fp32."""

    _recipe: Any  # see recipes.py
    _upcaster: Any

    def exact_for(self, weight: Any) -> torch.Tensor:
        """Return these values as the masters give them, since they are about to be written to this sharded tensor."""
        with _compat.no_torch_function():
            return self._recipe.from_the_masters(self, weight._sharded_storage.name)


class WeightViews(Extension):
    """Turns each plain view that the step makes into an `UnshardedView`, and keeps its `Binding` up to date."""

    def __init__(self, engine: Engine) -> None:
        self._views = engine.forward.views
        self._bindings: dict[Bucket, Binding] = {}
        for cls in (UnshardedView, WeightSlice, Rounded, ShardedTensor):  # it looks at a parameter's `.data` too
            _patches.allow_in_compiled_code(cls)
        _patches.note_conversions()
        _patches.convert_new_parameters(parameter_for)
        _patches.convert_saved_tensors(_as_saved)

    def after_bind(self, bucket: Bucket) -> None:
        views = self._views[bucket]
        if views.are_new:
            is_rounded = bucket.compute_dtype != bucket.dtype
            self._bindings[bucket] = Binding(bucket.context.device.type, is_rounded, not bucket.resident, bucket.edits)
            with _compat.no_torch_function():
                for p, tensor in views.tensors.items():
                    _make_view_of(p.param, tensor, self._bindings[bucket])
        self._bindings[bucket].is_bound = True

    def after_unbind(self, bucket: Bucket) -> None:
        self._bindings[bucket].is_bound = False
        self._bindings[bucket].edits = bucket.edits


def _make_view_of(param: torch.Tensor, tensor: Any, binding: Binding) -> None:
    """Make a plain tensor stand for this parameter. Call it within `_compat.no_torch_function`."""
    tensor.__dict__.update(_param=weakref.ref(param), _binding=binding, _start=tensor.storage_offset())
    tensor.__class__ = UnshardedView


def make_slice_of(source: OverWeight, tensor: Any) -> None:
    """Mark a plain tensor that shares the memory of `source`. Call it within `_compat.no_torch_function`."""
    reads_alike = tensor.dtype == source.dtype and not tensor.is_conj() and not tensor.is_neg()
    tensor.__dict__.update(
        _param=source._param,
        _binding=source._binding,
        _start=source._start if reads_alike else None,
        _has_graph=tensor.requires_grad and torch.is_grad_enabled(),
    )
    tensor.__class__ = WeightSlice


def parameter_for(value: Any) -> Any:
    """Return the parameter that a view stands for. Anything else is given back as it is."""
    return value.written_back() if isinstance(value, UnshardedView) else value


class _EqualToItself(torch.Tensor):
    """`weight == weight`, between a view and its parameter. A dict asks that of a key which is not the same object."""

    __torch_function__ = _compat.disabled_torch_function  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return True


def equal_to_itself(view: torch.Tensor) -> torch.Tensor:
    with _compat.no_torch_function():
        return torch.eq(view, view).as_subclass(_EqualToItself)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in fp32. A 16-bit view or slice gives its master's values, which are read from other ranks."""
    if torch.compiler.is_compiling() or not isinstance(tensor, OverWeight) or not tensor._binding.is_rounded:
        return torch.Tensor.float(tensor)
    with _compat.no_torch_function():
        p = state_of(tensor._param())
        if p is None or p.bucket.dtype.itemsize == 2 or tensor._start is None or _compat.in_transform():
            return torch.Tensor.float(tensor)
        return _Widen.apply(tensor.within(tensor.written_back()))


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sharded: Any) -> torch.Tensor:
        with _compat.unobserved():
            return sharded.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def as_new_data(param: Any, values: torch.Tensor) -> torch.Tensor:
    """Return what a parameter takes when forward assigns its `.data`. Call it within `_compat.no_torch_function`."""
    if isinstance(values, Rounded):
        return values.exact_for(param).to(param.dtype)
    if isinstance(values, OverWeight) and values._binding.is_rounded:
        return widened(values).to(param.dtype)
    return values


def _as_saved(tensor: Any) -> Any:
    """Make a saved weight a view again, for a custom function's backward. Hooks on saved tensors give it back plain."""
    if type(tensor) is not torch.Tensor or not hasattr(tensor.grad_fn, "routes_to"):
        return tensor
    param = tensor.grad_fn.routes_to[tensor.output_nr]  # type: ignore[union-attr]
    if (p := state_of(param)) is not None:
        _make_view_of(param, tensor, Binding(tensor.device.type, tensor.dtype != p.bucket.dtype, False, p.bucket.edits))
    return tensor
