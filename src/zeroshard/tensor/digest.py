"""A few numbers that tell whether two ranks edit the same tensors, and with the same values to rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import xxhash

from zeroshard.comm.control.session import Session
from zeroshard.comm.control.votes import if_alike
from zeroshard.comm.health.advice import ONE_DEVICE_VARIANT
from zeroshard.errors import ZeroshardError
from zeroshard.process import streams
from zeroshard.process.hardware import is_accelerator

_MOST_UNCOMPARED = 4096
_CHUNK = 1 << 18
_TOLERANCE = 1e-5


class DigestVote(NamedTuple):
    """A digest on its way through an agreement. Each field becomes None once two ranks differ in it."""

    numbers: list[float] | None
    targets: int | None = 0

    def merge(self, other: DigestVote) -> DigestVote:
        targets = if_alike(self.targets, other.targets)
        if self.numbers is None or other.numbers is None:
            return DigestVote(None, targets)
        _, _, norm = self.numbers
        pairs = zip(self.numbers, other.numbers, strict=True)
        differ = any(abs(ours - theirs) > _TOLERANCE * norm for ours, theirs in pairs)
        return DigestVote(None if differ else self.numbers, targets)

    def check(self, operation: str) -> None:
        """Raise if the ranks differed."""
        if self.targets is None:
            raise ZeroshardError(
                f"In {operation} the ranks edited different tensors, or different parts of one, but each rank can "
                f"change only its own shard of them. Make the same edits on every rank, in the same order. "
                f"{ONE_DEVICE_VARIANT}"
            )
        if self.numbers is None:
            raise ZeroshardError(
                f"The ranks came to {operation} with different values, so their copies of the model would drift apart, "
                "and sharding keeps only one. Use the same values on every rank: broadcast them, average the metric "
                "that they come from, or draw random ones from a generator with one seed."
            )


class Digest:
    """Sums of the values, plain and weighted by position, and their norm as the measure of rounding.

    A string among the operands names what is edited. Those are hashed, in any order, and must match exactly.
    """

    def __init__(self, operands: Iterable[object] = ()) -> None:
        self._sum = 0.0
        self._weighted = 0.0
        self._squares = 0.0
        self._count = 0
        self._targets = 0
        self.add(operands)

    def vote(self) -> DigestVote:
        return DigestVote([self._sum, self._weighted, math.sqrt(self._squares)], self._targets)

    def add(self, operands: Iterable[object]) -> None:
        for operand in operands:
            if isinstance(operand, int | float) and abs(operand) < 1e150:
                self._count += 1
                self._sum += operand
                self._weighted += operand * math.cos(self._count)
                self._squares += operand * operand
            elif isinstance(operand, str):
                self._targets += xxhash.xxh3_128_intdigest(operand.encode())
            # Reading a lone number off an accelerator would stall it, as in every clip. See DeviceNumbers.
            elif isinstance(operand, torch.Tensor) and (operand.is_cpu or operand.ndim) and not operand.is_meta:
                self._add_tensor(torch.view_as_real(operand.resolve_conj()) if operand.is_complex() else operand)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.numel() <= 1:
            self.add(tensor.reshape(-1).tolist())
            return
        for chunk in tensor.detach().to_dense().reshape(-1).split(_CHUNK):
            chunk = chunk.double().nan_to_num(0.0, 0.0, 0.0)
            # No two positions have the same weight, so a mask or a permutation that differs by rank shows.
            weights = (
                torch.arange(len(chunk), dtype=chunk.dtype, device=chunk.device).add_(self._count).square_().cos_()
            )
            sums = torch.stack([chunk.sum(), chunk.dot(weights), chunk.dot(chunk)])
            self._count += 1
            plain, weighted, squares = sums.tolist()
            self._sum = self._sum + plain
            self._weighted = self._weighted + weighted
            self._squares += squares


class DeviceNumbers:
    """The 0-dim tensors on an accelerator that edits have used, such as a clipping factor or a count of tokens.

    Each is copied to the host without blocking. Ranks compare them at the end of the next backward pass, when they have
    long arrived, and before a checkpoint is saved.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._operations: dict[str, None] = {}
        self._numbers: list[torch.Tensor] = []
        self._copied: torch.Event | None = None

    def note(self, operation: str, operands: Iterable[object]) -> None:
        """Every rank calls this, within the edit's mutation."""
        tensors = {id(each): each for each in operands if isinstance(each, torch.Tensor)}
        for tensor in tensors.values():
            if is_accelerator(tensor.device) and not tensor.ndim:
                self._numbers.append(tensor.detach().to("cpu", non_blocking=True))
                self._operations[operation] = None
                self._copied = torch.accelerator.current_stream(tensor.device).record_event()
        if len(self._numbers) >= _MOST_UNCOMPARED:
            self.compare_now()

    def vote(self) -> DigestVote:
        """The digest of those noted since the last comparison."""
        streams.block_for(self._copied)
        return Digest(self._numbers).vote()

    def check(self, merged: DigestVote) -> None:
        """End the job if the ranks' numbers differed, since the shards have been edited with them."""
        operations = list(self._operations)
        self._operations = {}
        self._numbers = []
        self._copied = None
        try:
            merged.check(" or ".join(operations[:3]))
        except ZeroshardError as error:
            raise self._session.fail(f"{error} The edit has been made, so resume from a checkpoint.") from None

    def compare_now(self) -> None:
        """Every rank calls this, and it blocks if there is anything to compare."""
        if self._numbers:
            self.check(self._session.vote("a comparison of earlier edits", self.vote()))
