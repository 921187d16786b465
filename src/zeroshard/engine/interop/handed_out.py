"""In plain PyTorch, `state_dict()` gives aliases, and moving averages edit weights through them. Ours are copies.

So each copy is watched, and an edit of it is carried to the parameter at the next use of any prepared model.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.comm.control.session import Session
from zeroshard.errors import ZeroshardError
from zeroshard.memory import raw
from zeroshard.memory.shard import Shard
from zeroshard.tensor.sharded import ShardedTensor, whole


@dataclass(eq=False)
class _Copy:
    source: ShardedTensor  # an alias of the parameter
    source_version: int
    values: torch.Tensor  # an alias of the copy, which outlives the user's if they have edited it
    version: int | None  # of the copy when it last had the parameter's values; None once it is known to differ
    fingerprint: torch.Tensor | None  # for an edit through `.data`, until the next forward pass or step
    unedited: torch.Tensor  # its fingerprint when it last had the parameter's values
    held: Any = None  # a weak reference to the user's tensor

    def look(self) -> None:
        if self.fingerprint is not None and self.fingerprint != raw.fingerprint(self.values):
            self.version = None

    def source_has_changed(self) -> bool:
        """It may block. A step at a rate of 0, as torch's `get_state_dict` makes, changes only the version."""
        if _compat.version_of(self.source) == self.source_version:
            return False
        return bool(self.unedited != raw.fingerprint(whole(self.source, self.unedited.device)))

    @property
    def is_edited(self) -> bool:
        return _compat.version_of(self.values) != self.version


class HandedOut:
    """The latest copy of each parameter of a session's models."""

    def __init__(self, session: Session) -> None:
        self.paused = False  # while a state dict is being made, or an edit carried
        self._session = session
        self._copies: dict[object, _Copy] = {}
        session.call_before_agreeing(self.carry_edits)
        session.look_for_edits = self._look_at

    def add(self, source: ShardedTensor, copy: torch.Tensor) -> None:
        key = source._sharded_storage.shard.key, source.storage_offset(), source.shape
        versions = _compat.version_of(source), _compat.version_of(copy)
        fingerprint = raw.fingerprint(copy)
        entry = _Copy(source, versions[0], copy.detach(), versions[1], fingerprint, fingerprint)
        users = _compat.storage_users(copy)
        copies = self._copies
        is_finalizing = sys.is_finalizing

        def dropped(reference: object) -> None:
            entry = None if is_finalizing() else copies.get(key)  # by then, an operation on a tensor aborts the process
            if entry is not None and entry.held is reference and _compat.storage_users(entry.values) <= users:
                entry.look()
                if not entry.is_edited:
                    del copies[key]

        entry.held = weakref.ref(copy, dropped)
        copies[key] = entry

    def look(self, for_the_last_time: bool = False) -> None:
        """As `carry_edits`, and for those that bump no version too. That reads every copy, so it is done seldom."""
        if not self._copies or self.paused or not self._session.on_the_loops_thread():
            return
        with _compat.unobserved():
            for entry in list(self._copies.values()):
                entry.look()
                if for_the_last_time:
                    entry.fingerprint = None
        self.carry_edits()

    def _look_at(self, shards: Iterable[Shard]) -> None:
        if not self._copies or self.paused or not self._session.on_the_loops_thread():
            return
        used = set(shards)
        with _compat.unobserved():
            for entry in list(self._copies.values()):
                if entry.source._sharded_storage.shard in used:
                    entry.look()

    def forget(self, context: object) -> None:
        """The model has been released."""
        for key, entry in list(self._copies.items()):
            if entry.source._sharded_storage.context is context:
                del self._copies[key]

    def carry_edits(self) -> None:
        """If there is an edit, every rank must come here with the same, and it blocks."""
        if self.paused or not self._copies or not self._session.on_the_loops_thread():
            return
        self.paused = True
        try:
            with _compat.no_torch_function(), torch.no_grad(), _compat.unobserved():
                for key, entry in list(self._copies.items()):
                    if entry.held() is None and _compat.storage_users(entry.values) == 1:  # the user has no alias left
                        entry.look()
                        self._copies.pop(key, None)
                    if entry.is_edited:
                        self._carry(key, entry)
        finally:
            self.paused = False

    def _carry(self, key: object, entry: _Copy) -> None:
        if entry.source_has_changed():
            self._copies.pop(key, None)
            raise ZeroshardError(
                f"state_dict()'s tensor for {entry.source._sharded_storage.name} was edited in place, but it is a "
                "copy, and the weight has changed since it was made. Call state_dict() again for each edit, pass the "
                "dict to load_state_dict(), or clone the tensor first."
            )
        entry.version = _compat.version_of(entry.values)
        entry.fingerprint = entry.unedited = raw.fingerprint(entry.values)
        entry.source.copy_(entry.values)
        entry.source_version = _compat.version_of(entry.source)
