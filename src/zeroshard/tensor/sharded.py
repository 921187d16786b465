"""A tensor that has a whole tensor's shape and values, while this rank holds only its shard."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.backing import Backing, editing

_NO_ADDRESS = 1 << 62


class ShardedTensor(torch.Tensor):
    """Its sizes, strides and offset refer to the flat elements of its backing, so a view costs nothing."""

    _backing: Backing
    _entire = False  # a short cut: whether it is known to be its whole backing, in its parameter's layout
    rules: ClassVar[Callable[[_compat.Op, tuple[Any, ...], dict[str, Any]], Any]]  # set by tensor/dispatch.py
    __torch_function__ = _compat.disabled_torch_function  # type: ignore[assignment]

    @classmethod
    def over(
        cls,
        backing: Backing,
        size: Sequence[int],
        stride: Sequence[int],
        offset: int = 0,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> Any:
        """`device` is where operations on the tensor run and give their results, wherever its shard lives."""
        dtype = dtype or backing.shard.buffer.dtype
        tensor = _compat.wrapper(cls, size, stride, offset, dtype, device or backing.home.device)
        tensor._backing = backing
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        with _compat.no_torch_function():
            return ShardedTensor.rules(op, args, kwargs or {})

    # What follows reaches a tensor's memory without going through the dispatcher.

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        with _compat.no_torch_function():
            return _compat.raw_data(self)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        with _compat.no_torch_function(), torch.no_grad():
            _rebind(self, values)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch's own would also discard a parameter's accumulation node, through which its gradient enters."""
        if len(args) != 1 or kwargs or not isinstance(args[0], torch.Tensor):
            return super().set_(*args, **kwargs)  # raises, with the fix
        self.data = args[0]
        torch.autograd.graph.increment_version(self)
        return self

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy: an edit of the array could not reach the shards."""
        with _compat.no_torch_function():
            array = whole(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.numpy() if dtype is None and not copy else self.numpy().astype(dtype or self.numpy().dtype)

    def tolist(self) -> Any:
        return whole(self).tolist()

    def data_ptr(self) -> int:
        """Equal for tied tensors and distinct for others, which is what libraries ask it for. It is no address."""
        with _compat.no_torch_function():
            return _NO_ADDRESS + (id(self._backing) << 8) + int(self.storage_offset()) * self.element_size()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return whole(self).__dlpack__(*args, **kwargs)

    def share_memory_(self) -> Any:
        raise ZeroshardError(f"{self._backing.name} is sharded, so it cannot move to shared memory. Share a deepcopy.")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with _compat.no_torch_function():
            return repr(self._unsharded())

    def __format__(self, specification: str) -> str:
        with _compat.no_torch_function():
            return format(self._unsharded(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _compat.no_torch_function():
            return self._unsharded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _compat.no_torch_function():
            duplicate = memo[id(self)] = self._unsharded()
            duplicate.__dict__ = copy.deepcopy(duplicate.__dict__, memo)
        return duplicate

    def _unsharded(self) -> torch.Tensor:
        return whole(self).requires_grad_(self.requires_grad)


class ShardedParameter(ShardedTensor, nn.Parameter):
    """What a prepared parameter becomes. Modules see a gathered copy instead while they compute."""

    original: ClassVar[type] = nn.Parameter
    _slot: Any  # a weak reference to the engine's record of it

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        with _compat.no_torch_function():
            return ShardedParameter.on_use(func, args, kwargs or {})

    @property  # type: ignore[override]
    def grad(self) -> torch.Tensor | None:
        """Past `__torch_function__`, since a step asks each parameter for it several times."""
        with _compat.no_torch_function():
            return _compat.grad_of(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        with _compat.no_torch_function():
            _compat.raw_grad.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    on_use: ClassVar[Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]]  # set by engine/lending.py

    def _unsharded(self) -> torch.Tensor:
        plain: torch.Tensor = torch.Tensor._make_subclass(self.original, whole(self), self.requires_grad)
        plain.__dict__.update(users_attributes(self))
        return plain


_compat.allow_foreach(ShardedTensor, ShardedParameter)


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in tensor.__dict__.items() if name not in ("_backing", "_slot", "_staging")}


def extent(tensor: ShardedTensor) -> tuple[int, int]:
    """The elements of the backing that a view reaches into."""
    if tensor.dtype != tensor._backing.shard.buffer.dtype:
        return 0, tensor._backing.numel
    if not tensor.numel():
        return 0, 0
    start = int(tensor.storage_offset())
    return start, start + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def view_of(tensor: ShardedTensor, flat: torch.Tensor, start: int) -> torch.Tensor:
    """`tensor` as a plain view of `flat`, which holds its backing's elements from `start` on."""
    if flat.dtype != tensor.dtype:
        flat = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
        flat = (flat.clone() if flat.storage_offset() else flat).view(tensor.dtype)  # one to be edited starts at 0
    shift = tensor.storage_offset() - start if tensor.numel() else 0
    return flat.as_strided(tensor.shape, tensor.stride(), flat.storage_offset() + shift)


def whole(tensor: ShardedTensor, device: torch.device | None = None) -> torch.Tensor:
    """A plain copy of the whole tensor, by default on its own device. One rank alone may ask for it."""
    with _compat.no_torch_function(), torch.no_grad():
        start, stop = extent(tensor)
        return view_of(
            tensor, tensor._backing.gather(start, stop, copy=True, device=device or tensor.device), start
        ).data


def covers(tensor: ShardedTensor) -> bool:
    """Whether the tensor is its whole backing, each element once, with all of its value in the shards."""
    backing = tensor._backing
    if backing.private is not None or backing.unsynced is not None:
        return False
    return tensor._entire or (
        tensor.numel() == backing.numel
        and tensor.dtype == backing.shard.buffer.dtype
        and (tensor.is_contiguous() or is_dense(tensor))
    )


def memory_order(stride: Sequence[int]) -> list[int]:
    return sorted(range(len(stride)), key=lambda dim: -stride[dim])


def is_ordinary(param: torch.Tensor) -> bool:
    """Whether a parameter is of a kind that can be sharded."""
    return (
        (param.is_floating_point() or param.is_complex())
        and param.dtype.itemsize > 1
        and param.layout == torch.strided
        and type(param).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and type(param).__torch_function__ is nn.Parameter.__torch_function__
    )


def is_dense(tensor: torch.Tensor) -> bool:
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1:
            if step != expected:
                return False
            expected *= size
    return True


def flatten_like(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The elements of `values`, broadcast, in the order in which the dense tensor `like` stores its own."""
    values = values if values.shape == like.shape else values.expand(like.shape)
    return (values if like.is_contiguous() else values.permute(memory_order(like.stride()))).reshape(-1)


def _rebind(tensor: ShardedTensor, values: torch.Tensor) -> None:
    """`tensor.data = values`: the tensor takes the values, and its earlier aliases keep the old ones."""
    old = tensor._backing
    if (values.shape, values.dtype, values.device) != (tensor.shape, tensor.dtype, tensor.device):
        raise ZeroshardError(
            f"{old.name} is sharded as {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}, and cannot become "
            f"{tuple(values.shape)} {values.dtype} on {values.device}. Convert or resize the model before prepare(), "
            "or after zeroshard.release(model); for 16 bits, use the `precision` option."
        )
    if isinstance(values, ShardedTensor) and values._backing is old and values.stride() == tensor.stride():
        return
    if tensor.numel() != old.numel:
        raise ZeroshardError(f"A view of {old.name} cannot be rebound with `.data =`. Use `.copy_()` to write to it.")
    flat = flatten_like(whole(values) if isinstance(values, ShardedTensor) else values, tensor)
    del values
    new = tensor._backing = Backing(old.home, old.shard, old.name, old.copies, old.keeper)
    new.private = None if old.private is None else flat.clone()
    earlier = weakref.ref(old)
    del old
    if (aliased := earlier()) is not None:
        aliased.cut_loose()
    with editing([new], "assignment to .data", [flat]):
        new.scatter(0, flat)
