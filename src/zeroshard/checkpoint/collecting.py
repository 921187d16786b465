"""Decides which rank writes which elements of the tensors that a save meets."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from zeroshard import _compat, layout
from zeroshard.checkpoint.rankfile import Piece
from zeroshard.checkpoint.tensorfile import BLOCK, Encoding, blocks, name_of
from zeroshard.checkpoint.tree import Trail
from zeroshard.engine.param import ParamState
from zeroshard.memory.buffer import Tier
from zeroshard.memory.compact import CompactBuffer
from zeroshard.optim.state import lines_up
from zeroshard.tensor.sharded import ShardedTensor, covers, memory_order, whole


def order_of(like: torch.Tensor) -> tuple[int, ...]:
    """A dense tensor's dimensions, from the slowest in memory to the fastest."""
    return tuple(range(like.ndim) if like.is_contiguous() else memory_order(like.stride()))


class Collection:
    """A table of tensors, and this rank's pieces of them. A tensor that is not sharded is written by `writer`."""

    def __init__(self, rank: int, writer: int, prefix: str = "") -> None:
        self.rank = rank
        self.writer = writer
        self.prefix = prefix
        self.table: dict[str, dict[str, Any]] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.pieces: list[Piece] = []

    def put(
        self,
        tensor: torch.Tensor,
        trail: Trail,
        p: ParamState | None = None,
        parameter: str = "",
        at: int | None = None,
    ) -> str:
        """Take a tensor, and return its key. If it is sharded as `p` is, each rank writes only its own elements.

        With `at`, the key is for the expert at that place of the expert group, which other ranks may be writing.
        """
        key = self.prefix + "/".join(map(str, trail))
        while key in self.table:  # the keys 1 and "1" of one dict
            key += "'"
        experts = None if p is None else p.bucket.context.experts
        is_ours = at is None or experts is None or at == experts.place
        with _compat.no_torch_function():
            entry = self.table[key] = {"dtype": name_of(tensor.dtype), "shape": list(tensor.shape)}
            if is_ours:
                self.tensors[key] = tensor
            is_part = p is None and not self.prefix and isinstance(tensor, ShardedTensor) and _is_in_a_bucket(tensor)
            if is_part or (p is not None and lines_up(tensor, p)):
                assert isinstance(tensor, ShardedTensor)
                entry |= {
                    "order": list(order_of(tensor if p is None else p.like)),
                    "parameter": parameter,
                    "pieces": [],
                }
                if isinstance(buffer := tensor._sharded_storage.shard.buffer, CompactBuffer):
                    entry["format"] = buffer.format.name
                own_key = key if p is None else self._add_boxes(key, p)
                if is_ours:
                    self._put_sharded(own_key, tensor)
                return key
            writer = self.writer if at is None or experts is None else experts.first_ranks[at]
            pieces = [[writer, 0, tensor.numel()]] if tensor.numel() else []
            entry |= {"order": list(range(tensor.ndim)), "parameter": "", "pieces": pieces}
            if pieces and self.rank == writer:
                self.pieces.append(Piece(key, Encoding(tensor.dtype), 0, tensor.numel(), lambda: whole_blocks(tensor)))
        return key

    def _add_boxes(self, key: str, p: ParamState) -> str:
        """Say which part of a whole tensor this is. A stack of experts gets a key for each place. Returns our own."""
        box = p.division and p.division.box
        experts = p.bucket.context.experts
        if not p.division or not box or box.shape == box.whole:
            return key
        if experts is None or p.division.in_list:
            self.table[key]["box"] = box.as_json()
            return key
        entry = self.table[key]
        keys = [f"{key}@{place}" if place else key for place in range(len(experts.first_ranks))]
        for place, each in enumerate(keys):
            self.table[each] = entry | {"box": box.at_place(place).as_json()} | ({"of": key} if place else {})
        return keys[experts.place]

    def _put_sharded(self, key: str, tensor: ShardedTensor) -> None:
        """Replicas divide a large shard between them, and take turns at the small ones."""
        shard = tensor._sharded_storage.shard
        mesh = tensor._sharded_storage.context.mesh
        dtype = tensor.dtype
        replicas = len(mesh.replica_ranks)
        shares = min(replicas, -(-shard.numel * dtype.itemsize // BLOCK))
        share = (mesh.replica_ranks.index(mesh.rank) + len(self.table)) % replicas
        buffer = shard.buffer
        form = buffer.format if isinstance(buffer, CompactBuffer) else None
        if share < shares:
            unit = 1 if form is None else layout.BLOCK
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


def _is_in_a_bucket(tensor: ShardedTensor) -> bool:
    return tensor._sharded_storage.bucket is not None and covers(tensor)


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    """Any tensor's elements, in the order of a contiguous one."""
    return (whole(tensor) if isinstance(tensor, ShardedTensor) else tensor.data).reshape(-1)


def whole_blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    flat = flattened(tensor)
    return (flat[low:high] for low, high in blocks(0, flat.numel(), flat.dtype))
