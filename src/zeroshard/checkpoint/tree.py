"""Python values as JSON, with their tensors set apart. Reading builds only the types listed here, and runs no code.

None, booleans, integers, strings, finite floats and lists stand for themselves. Any other value is an object with one
key, which names its type.
"""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from zeroshard.checkpoint.schema import Malformed
from zeroshard.checkpoint.tensorfile import DTYPES, name_of
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.sharded import ShardedTensor

Trail = tuple[Any, ...]  # a name, and the keys that lead from it to a value
Put = Callable[[torch.Tensor, Trail], str]  # takes a tensor to store, and gives its key
Get = Callable[[str], torch.Tensor]

_DEEPEST = 64
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {None: None} | {kind.__name__: kind for kind in (int, float, list, dict, set)}


class Instance(NamedTuple):
    """An object that objects.py has taken apart. Reading gives only this back."""

    name: str  # of its class
    key: str  # the same wherever one object is shared
    content: Any


def encode(value: Any, trail: Trail, put: Put) -> Any:
    kind = type(value)
    if len(trail) > _DEEPEST:
        raise ZeroshardError(f"{_spell(trail[:4])} holds itself, or is nested too deeply to save. Flatten it.")
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, torch.Tensor):
        return _tensor(value, trail, put)
    if kind in (list, deque, *_SEQUENCES.values()):
        items = [encode(item, (*trail, index), put) for index, item in enumerate(value)]
        return items if kind is list else {kind.__name__: [items, value.maxlen] if kind is deque else items}
    if kind in _MAPPINGS.values() or (kind is defaultdict and value.default_factory in _FACTORIES.values()):
        pairs = [[encode(key, (*trail, key), put), encode(item, (*trail, key), put)] for key, item in value.items()]
        if kind is defaultdict:
            return {"defaultdict": [getattr(value.default_factory, "__name__", None), pairs]}
        return {kind.__name__: pairs}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.name in DTYPES:
        values = torch.from_numpy(np.array(value, dtype=value.dtype.name, order="C"))
        return {"ndarray" if kind is np.ndarray else "numpy scalar": put(values, trail)}
    if kind is Instance:
        return {"instance": [value.name, value.key, encode(value.content, trail, put)]}
    if kind is complex:
        return {"complex": encode([value.real, value.imag], trail, put)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind in (float, torch.device):
        return {kind.__name__: str(value)}
    if kind is torch.dtype and value in DTYPES.values():
        return {"dtype": name_of(value)}
    raise ZeroshardError(
        f"{_spell(trail)} is a {kind.__name__}, which a checkpoint cannot hold without pickle. Use numbers, strings, "
        "tensors, arrays and built-in containers; of an object, pass its state_dict()."
    )


def check_storable(tensor: torch.Tensor, trail: Trail) -> None:
    known = isinstance(tensor, ShardedTensor) or type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    if not (known and dense) or name_of(tensor.dtype) not in DTYPES or torch.nn.parameter.is_lazy(tensor):
        raise ZeroshardError(
            f"{_spell(trail)} is a {type(tensor).__name__} of {tensor.dtype} with layout {tensor.layout} on "
            f"{tensor.device}, which safetensors cannot hold. Make it a plain, dense tensor."
        )


def _tensor(tensor: torch.Tensor, trail: Trail, put: Put) -> Any:
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.detach().coalesce()
        return {"sparse": encode([tensor.indices(), tensor.values(), list(tensor.shape)], trail, put)}
    check_storable(tensor, trail)
    return {"tensor": put(tensor, trail)}


def _spell(trail: Trail) -> str:
    return f"{trail[0]}{''.join(f'[{key!r}]' for key in trail[1:])}"


def decode(tree: Any, get: Get) -> Any:
    if type(tree) is list:
        return [decode(item, get) for item in tree]
    if type(tree) is not dict:
        return tree
    if len(tree) != 1 or next(iter(tree)) not in (*_BUILDERS, *_FROM_TENSORS):
        raise Malformed(f"it holds a value of the unknown type {list(tree)[:2]}")
    [(kind, body)] = tree.items()
    if kind in _FROM_TENSORS and type(body) is not str:
        raise Malformed(f"it holds a {kind} without a key")
    build, content = (_FROM_TENSORS[kind], get(body)) if kind in _FROM_TENSORS else (_BUILDERS[kind], decode(body, get))
    try:
        return build(content)
    except (TypeError, ValueError, LookupError, OverflowError, RuntimeError) as error:
        raise Malformed(f"it holds a {kind} that cannot be built ({error})") from error


_FROM_TENSORS: dict[str, Callable[[Any], Any]] = {
    "tensor": lambda tensor: tensor,
    "ndarray": lambda tensor: tensor.numpy(),
    "numpy scalar": lambda tensor: tensor.numpy()[()],
}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **_SEQUENCES,
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "defaultdict": lambda body: defaultdict(_FACTORIES[body[0]], body[1]),
    "deque": lambda body: deque(*body),
    "float": float,
    "instance": lambda body: Instance(str(body[0]), str(body[1]), body[2]),
    "complex": lambda parts: complex(*parts),
    "bytes": base64.b64decode,
    "dtype": DTYPES.__getitem__,
    "device": torch.device,
    "sparse": lambda body: torch.sparse_coo_tensor(body[0], body[1], body[2], check_invariants=True).coalesce(),
}
