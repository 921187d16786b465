"""The state that a block's forward finds, kept so that a replay finds it again. See Note [Snapshots]."""

# Note [Snapshots]
# A snapshot follows a block's attributes, hooks and arguments, and the closures and globals of its code. It records
# what it meets in one of three ways.
#
#   by value     Containers, arrays and tensors. A replay gets copies, which it may change as it likes. A large tensor
#                is copied on write, so a constant one costs nothing.
#   in place     Modules, helper objects, variables and random generators, whose identity matters. A replay gives them
#                their recorded contents, and afterwards those that they had.
#   by version   Parameters, activations and large arguments, which would cost too much to copy. Edits are only noticed.
#
# The graph holds the snapshot, and Python cannot collect a cycle through the graph. So a snapshot detaches tensors, and
# refers only weakly to objects, such as a cache of keys, that may come to hold a tensor of that graph.

from __future__ import annotations

import argparse
import collections
import contextlib
import dis
import enum
import functools
import inspect
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from zeroshard import _compat
from zeroshard.engine.param import state_of
from zeroshard.process.hardware import is_accelerator

_SMALL = 1 << 18  # bytes: up to this size, a tensor is simply copied
_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size])
_MAPPINGS = frozenset([dict, collections.OrderedDict, collections.defaultdict, collections.Counter])
_SEQUENCES = frozenset([list, collections.deque])
_LIBRARIES = frozenset([*sys.stdlib_module_names, "torch", "numpy", "zeroshard"])
_HOLDERS = (nn.Module, dict, collections.UserDict, collections.UserList, types.SimpleNamespace, argparse.Namespace)
_LEFT_ALONE = (type, enum.Enum, types.ModuleType, torch.jit.ScriptModule, torch.optim.Optimizer, Dataset, DataLoader)
_TABLES = [name for name, table in vars(nn.Module()).items() if isinstance(table, dict | set)]  # of any module
_OF_THREADS = frozenset([type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread])


class _Copied:
    """Stands for something of which each replay gets a copy: `make(*parts)`, filled with its `items`."""

    __slots__ = ("items", "make", "parts")

    def __init__(self, make: Callable[..., Any], *parts: Any) -> None:
        self.make = make
        self.parts = parts
        self.items: list[tuple[Any, Any]] = []


def _revive(recorded: Any, copies: dict[_Copied, Any]) -> Any:
    """What was one object is one copy."""
    if type(recorded) is not _Copied:
        return recorded
    if recorded not in copies:
        copies[recorded] = made = recorded.make(*[_revive(part, copies) for part in recorded.parts])
        for key, item in recorded.items:
            made[key] = _revive(item, copies)
    return copies[recorded]


class _Access(NamedTuple):
    """How to read and write the contents of one kind of object."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], None]


class Snapshot:
    """Make it before the first run, and call `seal` after it. No other rank is involved."""

    def __init__(self, block: nn.Module, arguments: list[Any], left_alone: Iterable[object]) -> None:
        # By id. Each entry holds its object, so that no other can take its address.
        self._seen: dict[int, tuple[object, Any]] = {id(each): (each, each) for each in left_alone if each is not block}
        self._storages: dict[int, _Copied] = {}
        self._edits: dict[Any, int] = {}  # by bucket. An edit through `.data` shows only there
        self._in_place: list[tuple[Any, _Access, Any]] = []
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._in_arguments = False
        self.has_iterator = False  # whose place nothing can record

        with _compat.no_torch_function(), _compat.unobserved(), torch.no_grad():
            self._record(block)
            self._in_arguments = True
            self._arguments = self._record(arguments)

    def has_copied(self, tensor: torch.Tensor) -> bool:
        """Until `seal`: whether the tensor lies in memory of which a replay gets a copy."""
        return _is_plain(tensor) and _compat.storage_id(tensor) in self._storages

    def seal(self) -> bool:
        """Let go of the objects. Returns False if the run has edited a tensor of which there is no copy."""
        is_edited = self.is_outdated() or any(bucket.edits != edits for bucket, edits in self._edits.items())
        self._seen = {}
        self._storages = {}
        self._edits = {}
        return not is_edited

    def is_outdated(self) -> bool:
        """Whether a tensor of which there is no copy has been edited."""
        with _compat.no_torch_function():
            return any(_compat.version_of(tensor) != version for tensor, version in self._versions)

    @contextlib.contextmanager
    def restored(self) -> Iterator[list[Any]]:
        """Within it all is as it was recorded, and afterwards as it was before. It gives the arguments."""
        copies: dict[_Copied, Any] = {}
        with _compat.no_torch_function(), _compat.unobserved(), torch.no_grad():
            writes = [(_revive(each, copies), access, _revive(held, copies)) for each, access, held in self._in_place]
            arguments = _revive(self._arguments, copies)
        with contextlib.ExitStack() as undo:
            for target, access, contents in writes:
                undo.callback(access.write, target, access.read(target))
                access.write(target, contents)
            yield arguments

    def _record(self, value: Any) -> Any:
        """Returns a `_Copied`, or the value itself if a replay may have that."""
        cls: Any = type(value)
        if cls in _ATOMS:
            return value
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        if cls in _MAPPINGS or cls in _SEQUENCES:
            return self._container(value)
        self._seen[id(value)] = value, value  # until it is known better, for what leads back to it
        recorded = self._tensor(value) if issubclass(cls, torch.Tensor) else self._other(value)
        self._seen[id(value)] = value, recorded
        return recorded

    def _container(self, container: Any) -> _Copied:
        shallow = container.copy()
        recorded = _Copied(shallow.copy)
        self._seen[id(container)] = container, recorded
        is_mapping = type(container) in _MAPPINGS
        if shallow and not _ATOMS.issuperset(map(type, shallow.values() if is_mapping else shallow)):
            for key, item in list(shallow.items() if is_mapping else enumerate(shallow)):
                if type(item) not in _ATOMS:
                    shallow[key] = None
                    recorded.items.append((key, self._record(item)))
        return recorded

    def _other(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_make")):
            if _ATOMS.issuperset(map(type, value)):
                return value
            return _Copied(getattr(cls, "_make", tuple), self._record(list(value)))
        if cls in (set, bytearray) or (cls is np.ndarray and value.flags.writeable):
            return _Copied(value.copy().copy)
        if cls is functools.partial:
            return _Copied(_partial, *map(self._record, (value.func, value.args, value.keywords)))
        if cls is types.MethodType:
            return _Copied(types.MethodType, value.__func__, self._record(value.__self__))
        if cls is types.BuiltinMethodType and (owner := self._record(value.__self__)) is not value.__self__:
            return _Copied(getattr, owner, value.__name__)

        if cls is types.FunctionType:
            self._function(value)
        elif cls is types.CellType:
            self._in_place.append((value, _CELL, self._record(_CELL.read(value))))
        elif cls is weakref.ref:
            self._record(value())
        elif cls is random.SystemRandom or (cls.__module__ in ("builtins", "itertools") and hasattr(cls, "__next__")):
            self.has_iterator = True
        elif (generator := _generator_access(cls)) is not None:
            self._in_place.append((value, generator, generator.read(value)))
        elif _has_contents(cls):
            return self._object(value)
        return value

    def _function(self, function: types.FunctionType) -> None:
        """Record its closure, the globals that it names, and the functions of its own file that it calls."""
        self._record(getattr(function, "__wrapped__", None))
        scope = function.__globals__
        if _is_of_a_library(scope.get("__name__")):
            return
        for cell in function.__closure__ or ():
            self._record(cell)
        variables = {}
        for name in _names_in(function.__code__, "GLOBAL") & scope.keys():
            value = scope[name]
            if type(value) is types.FunctionType:
                if value.__globals__ is scope:
                    self._record(value)
            elif not issubclass(type(value), _LEFT_ALONE):
                variables[name] = value
        if variables:
            access = _Access(functools.partial(_read_globals, list(variables)), dict.update)
            self._in_place.append((scope, access, self._record(variables)))

    def _object(self, value: Any) -> Any:
        cls: Any = type(value)
        attributes = getattr(value, "__dict__", {}).values()
        is_module = issubclass(cls, nn.Module)
        if not is_module and not _OF_THREADS.isdisjoint(map(type, attributes)):
            return value  # other threads use it meanwhile
        recorded = value
        can_be_remade = cls.__new__ is object.__new__ and not hasattr(cls, "__del__") and not is_module
        if can_be_remade and hasattr(cls, "__weakref__"):
            recorded = _Copied(_alive_or_new, weakref.ref(value), cls)
        self._seen[id(value)] = value, recorded
        for method in _methods_in_forward(cls) if is_module else ():
            self._record(method)
        for param in value._parameters.values() if is_module else ():
            if param is not None and not param.requires_grad:  # a quantised one's tables, which its layer holds too
                self._seen.update((id(each), (each, each)) for each in vars(param).values())
        for access in _accesses(cls):
            self._in_place.append((recorded, access, self._record(access.read(value))))
        return recorded

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if (p := state_of(_compat.local_of(tensor))) is not None:
            self._edits[p.bucket] = p.bucket.edits
        if tensor.is_inference():
            return tensor
        if _is_plain(tensor) and not tensor.requires_grad and (storage := self._storage_of(tensor)) is not None:
            return _Copied(_tensor_over, storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        if tensor.grad_fn is not None and not isinstance(tensor, nn.Parameter):
            tensor = tensor.detach().requires_grad_()
        self._versions.append((tensor, _compat.version_of(tensor)))
        return tensor

    def _storage_of(self, tensor: torch.Tensor) -> _Copied | None:
        """A copy of the tensor's memory, which its views share. None if that is not worth making."""
        key = _compat.storage_id(tensor)
        if key not in self._storages:
            storage = tensor.untyped_storage()
            if storage.nbytes() > _SMALL and (self._in_arguments or tensor.nbytes < storage.nbytes()):
                return None
            self._storages[key] = _Copied(_copy, _copy(tensor.new_empty(0, dtype=torch.uint8).set_(storage)))
        return self._storages[key]


def _is_plain(tensor: torch.Tensor) -> bool:
    is_ordinary = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_ordinary and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _copy(memory: torch.Tensor) -> torch.Tensor:
    """A large copy is put off until either side is written, even by way of `.data`, which counts no version."""
    # The writer then moves to new memory, which NumPy would not follow, and torch copies on the default stream.
    may_wait = memory.nbytes > _SMALL and memory.untyped_storage().resizable()
    if may_wait and is_accelerator(memory.device):
        may_wait = torch.accelerator.current_stream(memory.device).stream_id == 0
    if may_wait:
        with contextlib.suppress(RuntimeError):  # memory of another allocator, such as shared memory
            return _compat.lazy_clone(memory)
    return memory.clone()


def _tensor_over(memory: torch.Tensor, dtype: torch.dtype, offset: int, shape: Any, stride: Any) -> torch.Tensor:
    return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, shape, stride)


def _partial(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def _alive_or_new(reference: weakref.ref[Any], cls: type) -> Any:
    value = reference()
    return object.__new__(cls) if value is None else value


def _is_of_a_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.lru_cache(1024)
def _has_contents(cls: type) -> bool:
    """Whether its instances hold the user's state. A logger, a file or a process group does not."""
    if issubclass(cls, _LEFT_ALONE):
        return False
    return issubclass(cls, _HOLDERS) or not _is_of_a_library(cls.__module__)


@functools.lru_cache(4096)
def _names_in(code: types.CodeType, *kinds: str) -> frozenset[str]:
    """The names that this code reads or writes with instructions of these kinds."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith(kinds)}
    nested = (_names_in(inner, *kinds) for inner in code.co_consts if isinstance(inner, types.CodeType))
    return frozenset(names.union(*nested))


@functools.lru_cache(1024)
def _methods_in_forward(cls: type) -> list[types.FunctionType]:
    """A module's `forward`, and the methods that it may call. torch's own have no state outside their module."""
    bases = [base for base in cls.__mro__ if not _is_of_a_library(base.__module__)]
    methods = []
    names = ["forward"]
    for name in names:  # which grows
        for base in bases:
            method = vars(base).get(name)
            if isinstance(method, types.FunctionType):
                methods.append(method)
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                names += _names_in(code, "ATTR", "METHOD").difference(names)
    return methods


# Objects that are restored in place


@functools.lru_cache(1024)
def _generator_access(cls: type) -> _Access | None:
    if issubclass(cls, random.Random):
        return _Access(cls.getstate, cls.setstate)
    if issubclass(cls, torch.Generator):
        return _Access(cls.get_state, cls.set_state)  # type: ignore[arg-type]
    if issubclass(cls, np.random.RandomState):
        return _Access(lambda each: each.get_state(legacy=False), cls.set_state)
    if issubclass(cls, np.random.Generator):
        return _Access(lambda each: each.bit_generator.state, lambda each, to: setattr(each.bit_generator, "state", to))
    return None


@functools.lru_cache(1024)
def _accesses(cls: type) -> list[_Access]:
    accesses = []
    if issubclass(cls, nn.Module):
        accesses.append(_Access(_read_module, _write_module))
    elif cls.__dictoffset__:
        accesses.append(_Access(lambda each: vars(each).copy(), _write_attributes))
    if _slots_of(cls):
        accesses.append(_Access(_read_slots, _write_slots))
    if issubclass(cls, dict):
        accesses.append(_Access(_read_entries, _write_entries))
    elif issubclass(cls, list):
        accesses.append(_Access(list.copy, lambda each, items: list.__setitem__(each, slice(None), items)))
    return accesses


def _read_module(module: nn.Module) -> dict[str, Any]:
    """Without its empty tables, which are many, and what the engine sets while its weights are bound."""
    attributes = vars(module).copy()
    for name in attributes["_parameters"]:
        attributes.pop(name, None)
    for name in _TABLES:
        if name in attributes and not attributes[name]:
            del attributes[name]
    if isinstance(module, nn.RNNBase):  # see engine/interop/recurrent.py
        for name in _compat.RNN_CACHES:
            del attributes[name]
    return attributes


def _write_module(module: nn.Module, attributes: dict[str, Any]) -> None:
    own = vars(module)
    for name in _read_module(module).keys() - attributes.keys():
        if name in _TABLES:
            own[name] = type(own[name])()
        else:
            del own[name]
    own.update(attributes)


def _write_attributes(value: object, attributes: dict[str, Any]) -> None:
    own = vars(value)
    for name in own.keys() - attributes.keys():
        del own[name]
    own.update(attributes)


def _slots_of(cls: type) -> list[Any]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def _read_slots(value: object) -> dict[Any, Any]:
    filled = {}
    for slot in _slots_of(type(value)):
        with contextlib.suppress(AttributeError):
            filled[slot] = slot.__get__(value)
    return filled


def _write_slots(value: object, filled: dict[Any, Any]) -> None:
    for slot in _read_slots(value).keys() - filled.keys():
        slot.__delete__(value)
    for slot, item in filled.items():
        slot.__set__(value, item)


def _read_entries(value: dict[Any, Any]) -> dict[Any, Any]:
    return dict(dict.items(value))


def _write_entries(value: dict[Any, Any], entries: dict[Any, Any]) -> None:
    """Only where they differ: the engine hears of each write to a module's `_parameters`."""
    present = _read_entries(value)
    for key in present.keys() - entries.keys():
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        base.__delitem__(value, key)  # a model's output refuses `del`
    for key, item in entries.items():
        if key not in present or present[key] is not item:
            value[key] = item


def _read_globals(names: list[str], scope: dict[str, Any]) -> dict[str, Any]:
    return {name: scope[name] for name in names if name in scope}


def _read_cell(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # its variable is not set yet
        return []


def _write_cell(cell: types.CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


_CELL = _Access(_read_cell, _write_cell)
