"""One bucket's parameters, on loan to the modules that own them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine import rows
from zeroshard.engine.borrowed import borrow, write_back
from zeroshard.engine.slot import Slot
from zeroshard.tensor.sharded import ShardedParameter


class Place(NamedTuple):
    """An attribute that holds a parameter. A tied one has several."""

    owner: nn.Module
    attribute: str
    slot: Slot


class Loan:
    """While it is open, each borrowed tensor is in its module's `__dict__`, and hides the parameter from `self.weight`.

    The borrowed tensors outlast it for as long as the bucket's copy does, so stages 0 to 2 make them only once.
    """

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.bucket, self.slots = slots[0].bucket, slots
        self.places: list[Place] = []
        self.rnns: list[nn.Module] = []
        self._tables: list[Place] = []  # embeddings that may give their gradient as rows
        self._made_sparse: list[nn.Module] = []
        self._shown: list[Place] = []
        self.copies: dict[Slot, torch.Tensor] = {}
        self._made_from: tuple[torch.Tensor | None, list[Any]] = None, []
        self._versions: dict[Slot, int] = {}
        self._references = 0

    def add(self, place: Place) -> None:
        self.places.append(place)
        if isinstance(place.owner, nn.RNNBase) and place.owner not in self.rnns:
            self.rnns.append(place.owner)
        is_table = isinstance(place.owner, nn.Embedding) and place.attribute == "weight" and not place.owner.sparse
        if is_table and rows.suits(place.slot):
            self._tables.append(place)
            place.slot.by_rows = True

    def wanted(self) -> list[Place]:
        """A parameter may have been replaced, as `functional_call` does, or be plain within `gathered`."""
        return [
            place
            for place in self.places
            if place.owner._parameters.get(place.attribute) is (param := place.slot.param)
            and isinstance(param, ShardedParameter)
        ]

    def open(self, places: list[Place], flat: torch.Tensor) -> None:
        with _compat.no_torch_function():
            kinds = [
                (slot, param.requires_grad, not param._backward_hooks)
                for slot in self.slots
                if isinstance(param := slot.param, ShardedParameter)
            ]
            if flat is not self._made_from[0] or kinds != self._made_from[1]:
                self.copies, self._made_from = borrow([kind[0] for kind in kinds], flat), (flat, kinds)
        copies = self.copies
        self._versions = {slot: slot.witness._version for slot in copies}
        self._shown, self.bucket.on_loan, self.bucket.replayed = places, True, _compat.in_backward()
        for owner, attribute, slot in places:
            owner.__dict__[attribute] = copies[slot]
            slot.lent = True
        for rnn in self.rnns:
            _compat.rebind_rnn(rnn)
        self._made_sparse = [t.owner for t in self._tables if t in places and rows.may_be_sparse(t.owner, t.slot)]
        for owner in self._made_sparse:
            owner.__dict__["sparse"] = True
        self._references = 0 if self.bucket.resident else self._count_references()

    def in_use(self) -> bool:
        """Whether forward holds on to a borrowed tensor, or to a view of one, and so may yet edit it."""
        return self.bucket.on_loan and self._count_references() > self._references

    def _count_references(self) -> int:
        assert self.bucket.copy is not None
        return _compat.storage_users(self.bucket.copy) + sum(map(sys.getrefcount, self.copies.values()))

    def close(self) -> None:
        if not self.bucket.on_loan:
            return
        for owner, attribute, _ in self._shown:
            owner.__dict__.pop(attribute, None)
        for owner in self._made_sparse:
            owner.__dict__["sparse"] = False
        self._shown, self.bucket.on_loan = [], False
        for rnn in self.rnns:
            _compat.rebind_rnn(rnn)
        try:
            self.carry_edits(self.slots)
        finally:
            self._versions = {}

    def carry_edits(self, slots: Iterable[Slot]) -> None:
        """Write to the masters what forward has changed in these borrowed tensors."""
        versions = self._versions
        for slot in slots:
            if slot in versions and slot.witness._version != versions[slot]:
                versions[slot] = slot.witness._version
                self._made_from = None, []  # the edit may have changed its shape or its graph
                with _compat.no_torch_function():
                    write_back(slot, self.copies[slot])

    @contextlib.contextmanager
    def edited_at_source(self, slot: Slot) -> Iterator[None]:
        """The block edits the parameter itself. That reaches the borrowed tensor, and is nothing to carry back."""
        self.carry_edits([slot])
        yield
        if slot in self._versions:
            self._versions[slot] = slot.witness._version

    def forget(self) -> None:
        """Let go of the bucket's copy."""
        self.close()
        self.copies, self._made_from = {}, (None, [])
