"""A tensor that has a whole tensor's shape and values, while this rank holds only its shard."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from zeroshard import _compat, _patches
from zeroshard.comm.control.session import Session
from zeroshard.errors import ZeroshardError
from zeroshard.memory.shard import Shard
from zeroshard.tensor.joint import JointRead
from zeroshard.tensor.storage import ShardedStorage, editing
from zeroshard.tensor.whole_copy import WholeCopy

_NO_ADDRESS = 1 << 62
_OWN_ATTRIBUTES = ("_sharded_storage", "_param_state", "_staging", "_whole_copy")


class ShardedTensor(torch.Tensor):
    """Its sizes, strides and offset refer to the flat elements of its storage, so a view costs nothing."""

    _sharded_storage: ShardedStorage
    _entire = False  # a short cut: whether it is known to be its whole storage, in its parameter's layout
    _whole_copy: WholeCopy | None = None  # if it is from a state dict, or a library has asked for its memory
    rules: ClassVar[Callable[[_compat.Op, tuple[Any, ...], dict[str, Any]], Any]]  # see __init__.py
    __torch_function__ = _compat.disabled_torch_function  # type: ignore[assignment]

    @classmethod
    def over(
        cls,
        storage: ShardedStorage,
        size: Sequence[int],
        stride: Sequence[int],
        offset: int = 0,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> Any:
        """`device` is where operations on the tensor run and give their results, wherever its shard lives."""
        dtype = dtype or storage.shard.buffer.dtype
        tensor = _compat.wrapper(cls, size, stride, offset, dtype, device or storage.context.device)
        tensor._sharded_storage = storage
        return tensor

    @classmethod
    @_compat.never_compiled  # or the uncompiled part of a compiled module would have an all-gather traced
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
            if type(self) is ShardedTensor and self._whole_copy is not None:  # only this alias takes the new values
                _compat.swap(self, values.data)
            elif not is_dealt_with_alone(self, values):
                _rebind(self, values)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch's own would also discard a parameter's accumulation node, through which its gradient enters."""
        if len(args) != 1 or kwargs or not isinstance(args[0], torch.Tensor):
            return super().set_(*args, **kwargs)  # raises, with the fix
        if args[0] is not self:  # as when a parametrization is registered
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

    def untyped_storage(self) -> Any:
        """A library that saves a detached tensor asks for this first. From then on the tensor has a copy in memory."""
        if isinstance(self, ShardedParameter) or self.requires_grad or _compat.in_compiler():
            return super().untyped_storage()
        if self._whole_copy is None:
            self._whole_copy = WholeCopy.shared(self._sharded_storage, self.device)
        return self._in_memory().untyped_storage()

    def _in_memory(self) -> torch.Tensor:
        """Return this tensor as a plain view of its whole copy, which is brought up to date."""
        assert self._whole_copy is not None
        with _compat.no_torch_function(), torch.no_grad():
            return view_of(self, self._whole_copy.refreshed(self._sharded_storage), 0).data

    def data_ptr(self) -> int:
        """Equal for tied tensors and distinct for others, which is what libraries ask it for.

        It is no address, unless the tensor's storage has been asked for, or within `with_addresses`.
        """
        if self._whole_copy is not None:
            return self._in_memory().data_ptr()
        storage = self._sharded_storage
        with _compat.no_torch_function():
            if storage.copies_in_use is not None:
                storage.copies_in_use.append(copy := WholeCopy.shared(storage, self.device))
                return view_of(self, copy.refreshed(storage), 0).data_ptr()
            return _NO_ADDRESS + (id(self._sharded_storage) << 8) + int(self.storage_offset()) * self.element_size()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return whole(self).__dlpack__(*args, **kwargs)

    def share_memory_(self) -> Any:
        raise ZeroshardError(
            f"{self._sharded_storage.name} is sharded, so it cannot move to shared memory. Share a deepcopy."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with _compat.no_torch_function():
            return repr(self._unsharded())

    def __format__(self, specification: str) -> str:
        with _compat.no_torch_function():
            return format(self._unsharded(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._is_saved_from_its_copy():
            return self._in_memory().__reduce_ex__(protocol)
        with _compat.no_torch_function():
            return self._unsharded().__reduce_ex__(protocol)

    def _is_saved_from_its_copy(self) -> bool:
        """Then tied weights stay tied in a file, and a state dict is not held twice while it is written."""
        return type(self) is ShardedTensor and self._whole_copy is not None and not self.requires_grad

    def __copy__(self) -> Any:
        return self.detach() if self._is_saved_from_its_copy() else self._unsharded()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self._is_saved_from_its_copy():
            return copy.deepcopy(self._in_memory(), memo)
        with _compat.no_torch_function():
            duplicate = self._unsharded()
            memo[id(self)] = duplicate
            duplicate.__dict__ = copy.deepcopy(duplicate.__dict__, memo)
        return duplicate

    def _unsharded(self) -> torch.Tensor:
        return whole(self).requires_grad_(self.requires_grad)


class ShardedParameter(ShardedTensor, nn.Parameter):
    """A sharded tensor that is a parameter. The engine and `sharded_init` each have a subclass of their own."""

    original: ClassVar[type] = nn.Parameter  # the class that it had before

    @classmethod
    @functools.cache
    def standing_for(cls, original: type) -> Any:
        """The class for a parameter that was an instance of `original`, and must go on being one."""
        subclass = cls
        if original is not nn.Parameter:
            subclass = type(original.__name__, (cls, original), {"original": original})
        _patches.allow_foreach(subclass)
        return subclass

    @property  # type: ignore[override]
    def grad(self) -> torch.Tensor | None:
        """Past `__torch_function__`, since a step asks each parameter for it several times."""
        with _compat.no_torch_function():
            return _compat.grad_of(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        with _compat.no_torch_function():
            _compat.raw_grad.__set__(self, self._as_gradient(value) if type(value) is torch.Tensor else value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _as_gradient(self, value: torch.Tensor) -> torch.Tensor:
        """What `grad` holds once it is given this plain tensor."""
        return value

    def _unsharded(self) -> torch.Tensor:
        return plain_parameter(self, whole(self))


@contextlib.contextmanager
def with_addresses(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Within it, `data_ptr` of these tensors and their views is an address to read. Each is gathered when asked."""
    storages = {tensor._sharded_storage for tensor in tensors if isinstance(tensor, ShardedTensor)}
    storages = {storage for storage in storages if storage.copies_in_use is None}
    for storage in storages:
        storage.copies_in_use = []
    try:
        yield
    finally:
        for storage in storages:
            storage.copies_in_use = None


def is_dealt_with_alone(tensor: ShardedTensor, values: torch.Tensor) -> bool:
    """Offer `tensor.data = values` to the model's `LoneEdits`, and say whether that has taken it."""
    storage = tensor._sharded_storage
    is_itself = isinstance(values, ShardedTensor) and values._sharded_storage is storage
    if storage.context.lone_edits is None or (is_itself and values.shape == tensor.shape):
        return False
    return storage.context.lone_edits.takes_data(tensor, values)


def plain_parameter(param: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A plain parameter of these values, with the class and the user's attributes that `param` has."""
    cls = original_class(param)
    plain = _compat.make_subclass(cls if issubclass(cls, nn.Parameter) else nn.Parameter, values, param.requires_grad)
    plain.__dict__.update(users_attributes(param))
    return plain


def original_class(param: torch.Tensor) -> type:
    return param.original if isinstance(param, ShardedParameter) else type(param)


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in tensor.__dict__.items() if name not in _OWN_ATTRIBUTES}


def extent(tensor: ShardedTensor) -> tuple[int, int]:
    """The elements of the storage that a view reaches into."""
    if tensor.dtype != tensor._sharded_storage.shard.buffer.dtype:
        return 0, tensor._sharded_storage.numel
    if not tensor.numel():
        return 0, 0
    start = int(tensor.storage_offset())
    return start, start + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def view_of(tensor: ShardedTensor, flat: torch.Tensor, start: int) -> torch.Tensor:
    """`tensor` as a plain view of `flat`, which holds its storage's elements from `start` on."""
    if flat.dtype != tensor.dtype:
        flat = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
        flat = (flat.clone() if flat.storage_offset() else flat).view(tensor.dtype)  # one to be edited starts at 0
    shift = tensor.storage_offset() - start if tensor.numel() else 0
    return flat.as_strided(tensor.shape, tensor.stride(), flat.storage_offset() + shift)


def whole(tensor: ShardedTensor, device: torch.device | None = None, joint: JointRead | None = None) -> torch.Tensor:
    """A plain copy of the whole tensor, by default on its own device. One rank alone may ask for it."""
    with _compat.no_torch_function(), torch.no_grad():
        start, stop = extent(tensor)
        flat = tensor._sharded_storage.gather(start, stop, copy=True, device=device or tensor.device, joint=joint)
        return view_of(tensor, flat, start).data


def covers(tensor: ShardedTensor) -> bool:
    """Whether the tensor is its whole storage, each element once, with all of its value in the shards."""
    storage = tensor._sharded_storage
    if storage.materialized is not None or storage.unsynced is not None:
        return False
    return tensor._entire or (
        tensor.numel() == storage.numel
        and tensor.dtype == storage.shard.buffer.dtype
        and (tensor.is_contiguous() or is_dense(tensor))
    )


def memory_order(stride: Sequence[int]) -> list[int]:
    return sorted(range(len(stride)), key=lambda dim: -stride[dim])


def local_parameter(param: Any) -> Any:
    """The parameter itself or, of a DTensor, its local tensor, which is made a parameter so that it can be sharded."""
    local = _compat.local_of(param)
    if local is param:
        return param
    with _compat.no_torch_function():
        if not issubclass(type(local), nn.Parameter):
            local = nn.Parameter(whole(local) if isinstance(local, ShardedTensor) else local, param.requires_grad)
            _compat.set_local(param, local)
        return local.requires_grad_(param.requires_grad)


def is_shardable(param: torch.Tensor) -> bool:
    """Say whether a parameter is of a kind that can be sharded: a dense tensor of floats, with no rules of its own."""
    return (
        (param.is_floating_point() or param.is_complex())
        and param.dtype.itemsize > 1
        and param.layout == torch.strided
        and type(param).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and type(param).__torch_function__ is nn.Parameter.__torch_function__
    )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor has no gaps and no overlaps, in whatever order its dimensions lie."""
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


def refuse_as_data(target: torch.Tensor, values: torch.Tensor) -> None:
    if isinstance(values, ShardedTensor) and not isinstance(target, ShardedTensor):
        raise ZeroshardError(
            f"A plain tensor cannot share memory with {values._sharded_storage.name}, which is sharded, so it cannot "
            "take it as its `.data`. Use `.copy_()` whenever it should follow, or assign a `.clone()`."
        )


def _refuse_ties(session: Session, ties: dict[Shard, tuple[str, str]]) -> None:
    """Raise after `a.data = b.data` within one model, which only copies. In a swap, `b` has been rebound by now."""
    session.pending.pop(_refuse_ties, None)
    if ties:
        _, (target, source) = ties.popitem()
        ties.clear()
        raise ZeroshardError(
            f"{target} was given the `.data` of {source}, but both are sharded, so it only took the values. Tie "
            "them before prepare(), as in `b.weight = a.weight`, or use `.copy_()` to say that a copy will do."
        )


def _rebind(tensor: ShardedTensor, values: torch.Tensor) -> None:
    """`tensor.data = values`: the tensor takes the values, and its earlier aliases keep the old ones."""
    old = tensor._sharded_storage
    if (values.shape, values.dtype, values.device) != (tensor.shape, tensor.dtype, tensor.device):
        raise ZeroshardError(
            f"{old.name} is sharded as {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}, and cannot become "
            f"{tuple(values.shape)} {values.dtype} on {values.device}. Convert or resize the model before prepare(), "
            "or after zeroshard.release(model); for 16 bits, use the `precision` option."
        )
    if isinstance(values, ShardedTensor) and values._sharded_storage is old and values.stride() == tensor.stride():
        return
    ties = old.context.shared.ties
    ties.pop(old.shard, None)
    source = values._sharded_storage if isinstance(values, ShardedTensor) else None
    if tensor.numel() != old.numel:
        raise ZeroshardError(f"A view of {old.name} cannot be rebound with `.data =`. Use `.copy_()` to write to it.")
    flat = flatten_like(whole(values) if isinstance(values, ShardedTensor) else values, tensor)
    if old.bucket is not None:
        old.context.shared.former_memory.note(old.name, old.shard, old.bucket, values if source is None else None)
    del values
    new = ShardedStorage(old.context, old.shard, old.name, old.bucket, old.owner)
    tensor._sharded_storage = new
    new.materialized = None if old.materialized is None else flat.clone()
    earlier = weakref.ref(old)
    del old
    if (aliased := earlier()) is not None:
        aliased.materialize()
    with editing([new], "assignment to .data", [flat]):
        new.scatter(0, flat)
    is_other_weight = source is not None and source.bucket is not None and source.shard is not new.shard
    if source is not None and is_other_weight and new.bucket is not None and source.context is new.context:
        ties[source.shard] = new.name, source.name
        session = new.context.session
        session.pending[_refuse_ties] = functools.partial(_refuse_ties, session, ties)
