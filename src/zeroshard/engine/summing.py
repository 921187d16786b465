"""Where a reduce-scatter ends: the ranks' terms become this rank's gradient shards."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator, Sequence

import torch

from zeroshard.comm.transport import Terms
from zeroshard.engine.param import ParamState
from zeroshard.kernels.formats import PIECE, SIGNED, Noise
from zeroshard.kernels.summing import sum_into
from zeroshard.memory.buffer import Buffer
from zeroshard.memory.compact import CompactBuffer, kernels_for
from zeroshard.memory.offload import Downloads


class Sum:
    """Writes the ranks' sum, times `factor`, to a bucket's gradient shards, on top of the gradients of `had_grad`.

    The transport calls it once every rank's terms are here; until then a rank may still read the old values.
    It also leaves each shard's sum of squares in `squares`, while the values are in the cache.
    """

    def __init__(
        self,
        param_states: Sequence[ParamState],
        offsets: list[int],
        had_grad: set[ParamState],
        is_second: bool,
        factor: float,
        squares: torch.Tensor,
        downloads: Downloads,
    ) -> None:
        self._downloads = downloads
        self._is_second = is_second  # in this pass
        self._param_states = param_states
        self._bucket = param_states[0].bucket
        self._offsets = offsets
        self._had_grad = had_grad
        self._factor = factor
        self._squares = squares
        self._begun = False
        self._seed = self._bucket.context.tiers.seed_of_pass("stored") if self._bucket.is_compact else 0

    def __call__(self, offset: int, terms: Terms) -> None:
        if not self._begun:
            self._begin()
        bucket = self._bucket
        numel = terms[0].numel()
        device = terms[0].device
        start = offset - bucket.shard_start
        buffer = bucket.grad_buffer
        if not isinstance(buffer, CompactBuffer):
            with self._editing(buffer, start, start + numel, device) as total:
                self._sum(total, offset, terms)
            return
        kernels = kernels_for(buffer.tiers, terms[0])
        with self._editing(buffer.records, *buffer.bytes_of(start, start + numel), device) as records:
            for first in range(0, numel, PIECE):
                last = min(first + PIECE, numel)
                part = records[SIGNED.nbytes(first) : SIGNED.nbytes(last)]
                if self._had_grad:
                    total = SIGNED.decode(part, kernels)[: last - first]
                else:
                    total = torch.empty(last - first, dtype=torch.float32, device=device)
                pieces = terms[:, first:last] if isinstance(terms, torch.Tensor) else [t[first:last] for t in terms]
                self._sum(total, offset + first, pieces)
                SIGNED.encode(total, part, kernels, Noise(self._seed, offset + first, self._offsets))

    @contextlib.contextmanager
    def _editing(self, buffer: Buffer, start: int, stop: int, device: torch.device) -> Iterator[torch.Tensor]:
        """Part of the buffer, on the device where the terms are."""
        adds = bool(self._had_grad)
        stored = (buffer.load if adds else buffer.blank)(start, stop)
        values = stored
        if stored.device != device:
            if self._is_second:
                self._downloads.join()
            values = stored.to(device, non_blocking=True) if adds else torch.empty_like(stored, device=device)
            self._bucket.context.session.bytes_copied += stored.nbytes * (1 + adds)
        yield values
        if values is not stored and buffer.tensor is not None:
            self._downloads.start(stored, values)
        else:
            buffer.store(start, values)

    def _sum(self, total: torch.Tensor, offset: int, terms: Terms) -> None:
        # Where each parameter's part of these elements begins. The padding between them holds zeros.
        offsets = self._offsets
        first = bisect.bisect_right(offsets, offset) - 1
        stop = bisect.bisect_left(offsets, offset + total.numel())
        bounds = [0, *(later - offset for later in offsets[first + 1 : stop]), total.numel()]
        kernels = self._bucket.context.cpu_kernels() if total.is_cpu else None
        sum_into(total, terms, self._factor, bool(self._had_grad), bounds, self._squares[first:stop], kernels)
        if self._bucket.is_compressed:
            self._clear_padding(total, offset, self._param_states[first:stop], bounds[1:])

    @staticmethod
    def _clear_padding(total: torch.Tensor, offset: int, param_states: Sequence[ParamState], ends: list[int]) -> None:
        """A NaN that was sent in 8 bits fills its block, padding included, and `zero_grad` would leave it there."""
        starts = [max(0, p.split.offset + p.split.numel - offset) for p in param_states]
        padding = [total[start:end] for start, end in zip(starts, ends, strict=True) if start < end]
        if padding:
            torch._foreach_zero_(padding)

    def _begin(self) -> None:
        self._begun = True
        if self._is_second:
            self._squares.zero_()
        if not self._had_grad:
            for p in self._param_states:
                p.grad_shard.factor = 1.0
            return
        for p in self._param_states:
            if p in self._had_grad:
                p.grad_shard.fold()
            else:  # the sum will be added to the whole bucket
                p.grad_shard.write(p.grad_shard.stored().zero_())
