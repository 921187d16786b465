"""Tells whether a block's replay has saved the tensors that its first run saved, without stalling an accelerator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from zeroshard import _compat
from zeroshard.process.hardware import is_accelerator
from zeroshard.tensor.sharded import is_dense

_LENGTH = 2048  # elements of each tensor


_Kind = tuple[torch.device, torch.dtype]


class _Comparison(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor
    tolerance: float
    on_mismatch: Callable[[], None]


_waiting: list[_Comparison] = []  # on an accelerator, for the end of backward


class Sample:
    """Evenly spaced elements of some tensors, a row for each. It costs two launches for each dtype among them."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._strides: list[tuple[int, ...]] = []
        self._kinds = [(tensor.device, tensor.dtype) for tensor in tensors]
        self._shapes = [None if tensor.is_nested else tensor.shape for tensor in tensors]

        groups: dict[_Kind, dict[int, torch.Tensor]] = {}
        for place, tensor in enumerate(map(_compat.local_of, tensors)):
            has_values = _has_values(tensor)
            self._strides.append(tensor.stride() if has_values else ())
            if has_values:
                groups.setdefault(self._kinds[place], {})[place] = _spaced(tensor)
        self._places = {kind: list(group) for kind, group in groups.items()}  # of each row, among the tensors
        self._rows = {kind: _as_rows(list(group.values())) for kind, group in groups.items()}

    def compare(self, first: Sample, on_mismatch: Callable[[], None]) -> None:
        """Call back if this differs from `first`. An accelerator compares all blocks at once, when backward ends."""
        if (self._kinds, self._shapes) != (first._kinds, first._shapes):
            on_mismatch()
        now = []
        for kind, places in first._places.items():
            rows = self._rows_like(first, kind, places)
            comparison = _Comparison(first._rows[kind], rows, self._tolerance(rows), on_mismatch)
            if is_accelerator(rows.device) and _compat.in_backward():
                _waiting.append(comparison)
                _compat.after_backward(_compare_waiting)
            else:
                now.append(comparison)
        _compare(now)

    def _rows_like(self, first: Sample, kind: _Kind, places: list[int]) -> torch.Tensor:
        """Offload makes an input contiguous, and unwraps a collective's result. Such a tensor is not compared."""
        alike = [self._strides[place] == first._strides[place] for place in places]
        if all(alike) and places == self._places.get(kind):
            return self._rows[kind]
        rows = first._rows[kind].clone()
        for row, place in enumerate(places):
            if alike[row] and place in self._places.get(kind, ()):
                rows[row] = self._rows[kind][self._places[kind].index(place)]
        return rows

    def _tolerance(self, rows: torch.Tensor) -> float:
        dtypes = {dtype for _, dtype in self._kinds}
        if torch.bfloat16 in dtypes:
            return 3e-2
        if torch.float16 in dtypes or not rows.is_cpu:  # TF32 has fp16's digits
            return 4e-3
        return 1e-4


def _compare_waiting() -> None:
    comparisons = _waiting.copy()
    _waiting.clear()
    with _compat.unobserved(), torch.no_grad():
        _compare(comparisons)


def _compare(comparisons: list[_Comparison]) -> None:
    alike: dict[object, list[_Comparison]] = {}
    for each in comparisons:
        alike.setdefault((each.first.device, each.first.dtype, each.tolerance), []).append(each)
    for group in alike.values():
        first = _finite(torch.cat([each.first for each in group]))
        second = _finite(torch.cat([each.second for each in group]))
        differing = _rows_that_differ(first, second, group[0].tolerance).cpu()
        for each, rows in zip(group, differing.split([len(each.first) for each in group]), strict=True):
            if rows.any():
                each.on_mismatch()


def _finite(rows: torch.Tensor) -> torch.Tensor:
    return rows.float().nan_to_num_(0.0, 0.0, 0.0).clamp_(-1e30, 1e30)


def _rows_that_differ(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> torch.Tensor:
    """It overwrites both. Kernels that add in any order round differently, so a few elements may flip on a GPU."""
    errors = (first - second).abs_()
    sizes = torch.maximum(first.abs_(), second.abs_(), out=first)
    counts = sizes.count_nonzero(dim=1)
    usual = sizes.sum(dim=1) / counts
    wrong = errors > sizes.add_(usual[:, None]).mul_(tolerance)
    return wrong.sum(dim=1) * (_LENGTH if first.is_cpu else 16) >= counts.clamp_(min=1)


def _has_values(tensor: torch.Tensor) -> bool:
    """Kernels save workspaces of bytes, and seeds of one or two integers, that they may leave unwritten."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    if tensor.dtype == torch.int64:
        return tensor.numel() > 2
    is_float = tensor.is_floating_point() and tensor.itemsize > 1
    return tensor.numel() > 0 and (is_float or tensor.dtype == torch.bool)


def _spaced(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() or is_dense(tensor):
        step = -(-tensor.numel() // _LENGTH) | 1  # odd, or it would keep to a few columns
        return tensor.as_strided((-(-tensor.numel() // step),), (step,))
    while tensor.numel() > _LENGTH:
        longest = tensor.shape.index(max(tensor.shape))
        tensor = tensor[(slice(None),) * longest + (slice(None, None, 3),)]
    return tensor.reshape(-1)


def _as_rows(vectors: list[torch.Tensor]) -> torch.Tensor:
    zeros = vectors[0].new_zeros(_LENGTH)
    return torch.cat([part for vector in vectors for part in (vector, zeros[len(vector) :])]).view(-1, _LENGTH)
