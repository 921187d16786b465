"""Notices an edit of memory that in plain PyTorch would be a weight's, such as a flat buffer of all the weights."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch

from zeroshard import _compat
from zeroshard.errors import ZeroshardError
from zeroshard.memory.shard import Shard


class _Watched(NamedTuple):
    name: str
    bucket: weakref.ref[object]
    probe: torch.Tensor  # holds no memory
    version: int


class FormerMemory:
    """`weight.data = buffer[a:b]` can only copy into the shards, so later edits of the buffer would be lost."""

    def __init__(self) -> None:
        self.watched: dict[object, _Watched] = {}  # by the master's key

    def note(self, name: str, master: Shard, bucket: object, memory: torch.Tensor | None) -> None:
        """Say which plain tensor, if any, has the memory that plain PyTorch would now use for this weight."""
        self.watched.pop(master.key, None)
        if memory is not None and type(memory) is torch.Tensor and not memory.is_inference():
            probe = _compat.version_probe(memory)
            self.watched[master.key] = _Watched(name, weakref.ref(bucket), probe, _compat.version_of(probe))

    def refuse_edits(self) -> None:
        """Raise if such a tensor has been edited. No other rank is involved."""
        for key, (name, bucket, probe, version) in list(self.watched.items()):
            if bucket() is None:
                del self.watched[key]
            elif _compat.version_of(probe) != version:
                self.watched.clear()
                raise ZeroshardError(
                    f"A tensor that shared its memory with {name} has been edited in place, but that weight is sharded "
                    "and only took its values. Edit the weight itself, assign `.data` again after each edit, or assign "
                    "a `.clone()` if the two should be apart."
                )
