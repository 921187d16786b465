"""Decides which rank writes which elements of the tensors that a save meets."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.checkpoint.rankfile import Piece
from zeroshard.checkpoint.tensorfile import BLOCK, Encoding, blocks, name_of
from zeroshard.checkpoint.tree import Trail
from zeroshard.engine.param import ParamState
from zeroshard.layout import splits
from zeroshard.memory.buffer import Tier
from zeroshard.memory.compact import CompactBuffer
from zeroshard.optim.state import lines_up
from zeroshard.tensor.sharded import ShardedTensor, covers, memory_order, whole


def order_of(like: torch.Tensor) -> tuple[int, ...]:
    """A dense tensor's dimensions, from the slowest in memory to the fastest."""
    return tuple(range(like.ndim) if like.is_contiguous() else memory_order(like.stride()))


class Collection:
    """A table of tensors, and this rank's pieces of them. A tensor that is not sharded is written by `writer`.

    Of experts, the table has only those that this rank holds.
    """

    def __init__(self, rank: int, writer: int, prefix: str = "") -> None:
        self.rank = rank
        self.writer = writer
        self.prefix = prefix
        self.table: dict[str, dict[str, Any]] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.pieces: list[Piece] = []
        self.own_keys: dict[str, str] = {}  # by the key that `put` returned
        self._turns: collections.Counter[object] = collections.Counter()  # the sharded tensors so far, by context

    def put(self, tensor: torch.Tensor, trail: Trail, p: ParamState | None = None, parameter: str = "") -> str:
        """Take a tensor, and return its key. If it is sharded as `p` is, each rank writes only its own elements."""
        key = self.prefix + "/".join(map(str, trail))
        while key in self.own_keys:  # the keys 1 and "1" of one dict
            key += "'"
        with _compat.no_torch_function():
            entry: dict[str, Any] = {"dtype": name_of(tensor.dtype), "shape": list(tensor.shape)}
            own_key = key
            is_part = p is None and not self.prefix and isinstance(tensor, ShardedTensor) and _is_in_a_bucket(tensor)
            if is_part or (p is not None and lines_up(tensor, p)):
                assert isinstance(tensor, ShardedTensor)
                order = order_of(tensor if p is None else p.like)
                entry |= {"order": list(order), "parameter": parameter, "pieces": []}
                if isinstance(buffer := tensor._sharded_storage.shard.buffer, CompactBuffer):
                    entry["format"] = buffer.format.name
                if p is not None:
                    own_key = _add_box(entry, key, p)
                self._put_sharded(own_key, tensor)
            else:
                writer = self._writer_for(p)
                pieces = [[writer, 0, tensor.numel()]] if tensor.numel() else []
                entry |= {"order": list(range(tensor.ndim)), "parameter": "", "pieces": pieces}
                if pieces and self.rank == writer:
                    encoding = Encoding(tensor.dtype)
                    self.pieces.append(Piece(key, encoding, 0, tensor.numel(), lambda: whole_blocks(tensor)))
        self.own_keys[key] = own_key
        self.table[own_key] = entry
        self.tensors[own_key] = tensor
        return key

    def _writer_for(self, p: ParamState | None) -> int:
        experts = p and p.bucket.context.experts
        if p and experts and p.division and p.division.in_list:
            return experts.first_ranks[experts.place]
        return self.writer

    def _put_sharded(self, key: str, tensor: ShardedTensor) -> None:
        """Replicas divide a large shard between them, and take turns at the small ones."""
        shard = tensor._sharded_storage.shard
        context = tensor._sharded_storage.context
        mesh = context.mesh
        dtype = tensor.dtype
        replicas = len(mesh.replica_ranks)
        shares = min(replicas, -(-shard.numel * dtype.itemsize // BLOCK))
        self._turns[context] += 1
        share = (mesh.replica_ranks.index(mesh.rank) + self._turns[context]) % replicas
        buffer = shard.buffer
        form = buffer.format if isinstance(buffer, CompactBuffer) else None
        if share < shares:
            unit = 1 if form is None else splits.BLOCK
            edges = [*(shard.numel * edge // shares // unit * unit for edge in range(shares)), shard.numel]
            start, stop = (shard.span[0] + edge for edge in edges[share : share + 2])

            def read(low: int, high: int) -> torch.Tensor:
                if not isinstance(buffer, CompactBuffer):
                    return shard.read(low, high)
                shift = shard.start - shard.span[0]
                return buffer.records.load(*buffer.bytes_of(shift + low, shift + high))

            def read_all() -> Iterator[torch.Tensor]:
                return itertools.starmap(read, blocks(start, stop, dtype))

            self.pieces.append(Piece(key, Encoding(dtype, form), start, stop, read_all, buffer.tier is Tier.DISK))


def _add_box(entry: dict[str, Any], key: str, p: ParamState) -> str:
    """Say which part of a whole tensor this is. Returns its key, since a stack of experts has one for each place."""
    if p.division is None or p.division.box.shape == p.division.box.whole:
        return key
    entry["box"] = p.division.box.as_json()
    experts = p.bucket.context.experts
    if experts is None or p.division.in_list or experts.place == 0:
        return key
    entry["of"] = key
    return f"{key}@{experts.place}"


def _is_in_a_bucket(tensor: ShardedTensor) -> bool:
    return tensor._sharded_storage.bucket is not None and covers(tensor)


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    """Any tensor's elements, in the order of a contiguous one."""
    return (whole(tensor) if isinstance(tensor, ShardedTensor) else tensor.data).reshape(-1)


def whole_blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    flat = flattened(tensor)
    return (flat[low:high] for low, high in blocks(0, flat.numel(), flat.dtype))
