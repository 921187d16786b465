"""Tells whether a block's replay has saved the tensors that its first run saved, without stalling an accelerator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from zeroshard import _compat, streams
from zeroshard.hardware import is_accelerator
from zeroshard.tensor.sharded import is_dense

_LENGTH = 2048  # elements of each tensor


class Sample:
    """Evenly spaced elements of some tensors, a row for each. It costs a few launches, however many they are."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._strides: list[tuple[int, ...]] = []
        self._kinds = [(tensor.dtype, tensor.device) for tensor in tensors]
        self._shapes = [None if tensor.is_nested else tensor.shape for tensor in tensors]
        self._places: dict[torch.device, list[int]] = {}  # of each row, among the tensors
        self._rows: dict[torch.device, torch.Tensor] = {}

        groups: dict[torch.device, dict[torch.dtype, dict[int, torch.Tensor]]] = {}
        for place, tensor in enumerate(map(_compat.local_of, tensors)):
            has_values = _has_values(tensor)
            self._strides.append(tensor.stride() if has_values else ())
            if has_values:
                groups.setdefault(tensor.device, {}).setdefault(tensor.dtype, {})[place] = _spaced(tensor)
        for device, by_dtype in groups.items():
            self._places[device] = [place for group in by_dtype.values() for place in group]
            rows = torch.cat([_as_rows(list(group.values())).float() for group in by_dtype.values()])
            self._rows[device] = rows.nan_to_num_(0.0, 0.0, 0.0).clamp_(-1e30, 1e30)

    def compare(self, first: Sample, on_mismatch: Callable[[], None]) -> None:
        """Call back if this differs from `first`: at once on the CPU, and on an accelerator when backward ends."""
        if (self._kinds, self._shapes, self._places) != (first._kinds, first._shapes, first._places):
            on_mismatch()
        for device, rows in self._rows.items():
            for row, place in enumerate(self._places[device]):
                if self._strides[place] != first._strides[place]:  # offload has made an input contiguous
                    rows[row] = first._rows[device][row]
            differs = self._differs(first._rows[device], rows)
            if is_accelerator(device) and _compat.in_backward():
                on_host = differs.to("cpu", non_blocking=True)
                copied = torch.accelerator.current_stream(device).record_event()
                _compat.after_backward(functools.partial(_report, on_host, copied, on_mismatch))
            elif differs:
                on_mismatch()

    def _differs(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """Kernels that add in any order round differently, and on an accelerator a few elements may then flip."""
        dtypes = {dtype for dtype, _ in self._kinds}
        if torch.bfloat16 in dtypes:
            tolerance = 3e-2
        elif torch.float16 in dtypes or not first.is_cpu:  # TF32 has fp16's digits
            tolerance = 4e-3
        else:
            tolerance = 1e-4
        sizes = torch.maximum(first.abs(), second.abs())
        counts = sizes.count_nonzero(dim=1)
        usual = sizes.sum(dim=1) / counts
        wrong = (first - second).abs_() > sizes.add_(usual[:, None]).mul_(tolerance)
        return (wrong.sum(dim=1) * (_LENGTH if first.is_cpu else 16) >= counts.clamp_(min=1)).any()


def _report(differs: torch.Tensor, copied: torch.Event, on_mismatch: Callable[[], None]) -> None:
    streams.block_for(copied)
    if differs:
        on_mismatch()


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
