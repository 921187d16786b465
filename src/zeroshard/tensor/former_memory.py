"""Notices an edit of memory that in plain PyTorch would be a weight's, such as a flat buffer of all the weights."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch

from zeroshard import _compat
from zeroshard.comm.control.session import Session
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.storage import ShardedStorage


class _Watched(NamedTuple):
    name: str
    bucket: weakref.ref[object]
    probe: torch.Tensor  # holds no memory
    version: int


class FormerMemory:
    """`weight.data = buffer[a:b]` can only copy into the shards, so later edits of the buffer would be lost."""

    def __init__(self, session: Session) -> None:
        self._watched: dict[object, _Watched] = {}  # by the master's key

    def note(self, master: ShardedStorage, memory: torch.Tensor | None) -> None:
        """Say which plain tensor, if any, has the memory that plain PyTorch would now use for this weight."""
        self._watched.pop(master.shard.key, None)
        if memory is not None and type(memory) is torch.Tensor and not memory.is_inference():
            probe = _compat.version_probe(memory)
            watched = _Watched(master.name, weakref.ref(master.bucket), probe, _compat.version_of(probe))
            self._watched[master.shard.key] = watched

    def refuse_edits(self) -> None:
        """No other rank is involved."""
        for key, (name, bucket, probe, version) in list(self._watched.items()):
            if bucket() is None:
                del self._watched[key]
            elif _compat.version_of(probe) != version:
                self._watched.clear()
                raise ZeroshardError(
                    f"A tensor that shared its memory with {name} has been edited in place, but that weight is sharded "
                    "and only took its values. Edit the weight itself, assign `.data` again after each edit, or assign "
                    "a `.clone()` if the two should be apart."
                )
