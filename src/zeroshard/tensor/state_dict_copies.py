"""The tensors that `state_dict()` has handed out. See Note [State dicts]."""

# Note [State dicts]
# In plain PyTorch they share the weights' memory, so a moving average reads the weights through them, or edits them.
# Ours begin as plain, whole copies, which any library can save. That is right for as long as neither side changes.
#
#   - Before a weight is read, an edit of its copy is carried over to it.
#   - Before the next forward pass, step or edit, all copies are settled: their edits are carried over, and each that
#     the user still holds becomes, in place, a sharded view of its weight. From then on the two are one.
#
# An edit through `.data` leaves no trace but the values, so each copy's hash is kept. An optimizer's state dict is
# treated in the same way.

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable

import torch

from zeroshard import _compat
from zeroshard.comm.control.session import Session
from zeroshard.memory import raw
from zeroshard.memory.shard import Shard
from zeroshard.tensor import aliases
from zeroshard.tensor.joint import JointRead
from zeroshard.tensor.sharded import ShardedTensor, view_of
from zeroshard.tensor.storage import ShardedStorage
from zeroshard.tensor.whole_copy import WholeCopy


class _Entry:
    """One sharded tensor's copy, and the user's tensors over it."""

    def __init__(self, storage: ShardedStorage, copy: WholeCopy, joint: JointRead) -> None:
        self.joint = joint  # which all the entries of one dict share
        self.storage = weakref.ref(storage)
        self.copy = copy
        self.flat = copy.flat()  # the user's tensors share its version counter
        self.held: list[weakref.ref[torch.Tensor]] = []
        self._own_users = _compat.storage_users(self.flat)
        self.mark_unedited()

    def mark_unedited(self) -> None:
        self._version: int | None = _compat.version_of(self.flat)
        self._hash = raw.hash_of(self.flat)

    def find_edit(self) -> None:
        """Find an edit that has bumped no version. That reads the whole copy."""
        if not self.is_edited and (self._hash != raw.hash_of(self.flat)).item():
            self._version = None

    @property
    def is_edited(self) -> bool:
        return _compat.version_of(self.flat) != self._version

    def tensors(self) -> list[torch.Tensor]:
        """Return those that were handed out, and that are still plain."""
        return [tensor for reference in self.held if type(tensor := reference()) is torch.Tensor]

    def further_users(self) -> int:
        """Count the other tensors over the copy: the user's views, and one that is just being freed."""
        return _compat.storage_users(self.flat) - self._own_users - len(self.tensors())


class StateDictCopies:
    """The copies of a session's sharded tensors that are not settled yet. Only the loop's thread settles them."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.entries: dict[Shard, _Entry] = {}
        self._is_carrying = False

    def hand_out(self, tensor: ShardedTensor, device: torch.device, joint: JointRead) -> torch.Tensor:
        """Return a plain, whole tensor that follows this one. Each dict has a `joint` of its own.

        One rank alone may call this, and it blocks.
        """
        storage = tensor._sharded_storage
        with _compat.no_torch_function(), _compat.unobserved(), torch.inference_mode(False), torch.no_grad():
            entry = self.entries.get(storage.shard)
            if entry is None or entry.joint is not joint:
                if entry is not None and self._may_act():  # an earlier dict is still held
                    self._settle([shard for shard, each in list(self.entries.items()) if each.joint is entry.joint])
                entry = self.entries[storage.shard] = _Entry(storage, WholeCopy(storage, device, joint), joint)
            plain = _compat.with_version_of(entry.flat, view_of(tensor, entry.flat, 0))

        shard = storage.shard
        entries = self.entries
        is_finalizing = sys.is_finalizing

        def dropped(reference: object) -> None:
            """Free the copy at once, unless its edits are still to be carried over."""
            entry = None if is_finalizing() else entries.get(shard)  # by then, torch would abort the process
            if entry is not None and not entry.tensors() and entry.further_users() <= 1:
                entry.find_edit()
                if not entry.is_edited:
                    entries.pop(shard, None)

        entry.held.append(weakref.ref(plain, dropped))
        return plain

    def _may_act(self) -> bool:
        return bool(self.entries) and not self._is_carrying and self._session.on_the_loops_thread()

    def sync_edits(self, shards: Iterable[Shard]) -> None:
        """Carry edits over if one of these has an edited copy. Then every rank must come here, and it blocks."""
        if not self._may_act():
            return
        entries = [entry for shard in shards if (entry := self.entries.get(shard)) is not None]
        with _compat.unobserved():
            for entry in entries:
                entry.find_edit()
        if any(entry.is_edited for entry in entries):
            self._carry_edits()  # all of them, so that their order is the same on ranks that read other weights

    def _carry_edits(self) -> None:
        self._is_carrying = True
        try:
            with _compat.no_torch_function(), _compat.unobserved(), torch.no_grad():
                for entry in list(self.entries.values()):
                    storage = entry.storage()
                    if entry.is_edited and storage is not None:
                        entry.mark_unedited()
                        ShardedTensor.over(storage, [storage.numel], [1], device=entry.flat.device).copy_(entry.flat)
        finally:
            self._is_carrying = False

    def settle(self) -> bool:
        """Settle all copies, and say if there were any. If one is edited, every rank must come here, and it blocks."""
        if not self._may_act():
            return False
        self._settle(list(self.entries))
        return True

    def _settle(self, shards: list[Shard]) -> None:
        with _compat.no_torch_function(), _compat.unobserved():
            entries = list(filter(None, map(self.entries.get, shards)))
            for entry in entries:
                entry.find_edit()
            self._carry_edits()
            for shard in shards:
                self.entries.pop(shard, None)
            with_views = {_compat.storage_id(entry.flat) for entry in entries if entry.further_users()}
            found = aliases.plain_tensors_over(with_views)
            for entry in entries:
                storage = entry.storage()
                for tensor in found.get(_compat.storage_id(entry.flat)) or entry.tensors():
                    if storage is not None and tensor is not entry.flat:
                        aliases.make_sharded(aliases.Alias(tensor, int(tensor.storage_offset())), storage, entry.copy)
