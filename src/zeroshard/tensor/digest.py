"""A few numbers that tell whether two ranks hold the same values, to rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from zeroshard.errors import ZeroshardError

_CHUNK = 1 << 18
_TOLERANCE = 1e-5


class Digest:
    """Sums of the values, plain and weighted by position, and their norm as the measure of rounding."""

    def __init__(self, operands: Iterable[Any] = ()) -> None:
        self._sum = self._weighted = self._squares = 0.0
        self._count = 0
        self.add(operands)

    @property
    def values(self) -> list[float]:
        return [self._sum, self._weighted, math.sqrt(self._squares)]

    def add(self, operands: Iterable[Any]) -> None:
        for operand in operands:
            if isinstance(operand, int | float) and abs(operand) < 1e150:
                self._count += 1
                self._sum += operand
                self._weighted += operand * math.cos(self._count)
                self._squares += operand * operand
            # Reading a lone number off an accelerator would stall it, as in every clip.
            elif isinstance(operand, torch.Tensor) and (operand.is_cpu or operand.ndim) and not operand.is_meta:
                self._add_tensor(torch.view_as_real(operand.resolve_conj()) if operand.is_complex() else operand)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.numel() <= 1:
            return self.add(tensor.reshape(-1).tolist())
        for chunk in tensor.detach().to_dense().reshape(-1).split(_CHUNK):
            chunk = chunk.double().nan_to_num(0.0, 0.0, 0.0)
            sums = torch.stack([chunk.sum(), chunk[::3].sum() - chunk[: len(chunk) // 2].sum(), chunk.dot(chunk)])
            plain, weighted, squares = sums.tolist()
            self._sum, self._weighted = self._sum + plain, self._weighted + weighted
            self._squares += squares

    @staticmethod
    def merge(ours: list[float] | None, theirs: list[float] | None) -> list[float] | None:
        """For a meeting: the digest, or None once two differ."""
        if ours is None or theirs is None:
            return None
        differ = any(abs(a - b) > _TOLERANCE * ours[2] for a, b in zip(ours, theirs, strict=True))
        return None if differ else ours

    @staticmethod
    def check(merged: list[float] | None, doing: str) -> None:
        if merged is None:
            raise ZeroshardError(
                f"The ranks came to {doing} with different values, so their copies of the model would drift apart, "
                "and sharding keeps only one. Use the same values on every rank: broadcast them, average the metric "
                "that they come from, or draw random ones from a generator with one seed."
            )
