"""Where a reduce-scatter ends: the ranks' terms become this rank's gradient shards."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator, Sequence

import torch

from zeroshard.comm.transport import Terms
from zeroshard.engine.param import ParamState
from zeroshard.kernels.compact import CompactKernels
from zeroshard.kernels.compact_gpu import TritonKernels
from zeroshard.kernels.formats import SIGNED, Noise
from zeroshard.kernels.summing import sum_into
from zeroshard.memory.buffer import Buffer
from zeroshard.memory.compact import CompactBuffer
from zeroshard.memory.offload import Downloads


class Sum:
    """Writes the ranks' sum, times `scale`, to a bucket's gradient shards, on top of the gradients of `had_grad`.

    The CPU's transport calls it once every rank's terms are here, and an accelerator's when the reducer waits for the
    reduction. Until then a rank may still read the old values. It also leaves this rank's sum of squares for each
    parameter in `squares`. `Reducer.conclude` all-reduces those, which gives the norms.
    """

    def __init__(
        self,
        param_states: Sequence[ParamState],
        offsets: list[int],
        had_grad: set[ParamState],
        is_second: bool,
        scale: float,
        squares: torch.Tensor,
        downloads: Downloads,
    ) -> None:
        self._downloads = downloads
        self._is_second = is_second  # in this pass
        self._param_states = param_states
        self._bucket = param_states[0].bucket
        self._offsets = offsets
        self._had_grad = had_grad
        self._scale = scale
        self._squares = squares
        self._begun = False
        buffer = self._bucket.grad_buffer
        if isinstance(buffer, CompactBuffer):
            self._seed = buffer.tiers.seed_of_pass("stored")
            self._keeps_residues = buffer.count_pass(bool(had_grad), self._bucket.edits)

    def __call__(self, offset: int, terms: Terms) -> None:
        """Sum the ranks' terms for the elements from `offset` in the bucket on."""
        if not self._begun:
            self._begin()
        bucket = self._bucket
        numel = terms[0].numel()
        device = terms[0].device
        start = offset - bucket.shard_start
        buffer = bucket.grad_buffer
        if buffer.tensor is not None and buffer.tensor.device == device:
            self._sum(buffer.tensor[start : start + numel], offset, terms)
            return
        if not isinstance(buffer, CompactBuffer):  # it is offloaded
            with self._editing(buffer, start, start + numel, device) as total:
                self._sum(total, offset, terms)
            return
        kernels = buffer.tiers.compact_kernels(device)
        place = buffer.bytes_of(start, start + numel)
        editing_residues: contextlib.AbstractContextManager[torch.Tensor | None] = contextlib.nullcontext()
        if self._keeps_residues:
            editing_residues = self._editing(buffer.residues, *place, device)
        with self._editing(buffer.records, *place, device) as records, editing_residues as residues:
            if isinstance(kernels, TritonKernels) and isinstance(terms, torch.Tensor):
                self._round_in_one_pass(kernels, records, residues, offset, terms)
            else:
                self._round_in_pieces(kernels, records, residues, offset, terms)

    def _round_in_one_pass(
        self,
        kernels: TritonKernels,
        records: torch.Tensor,
        residues: torch.Tensor | None,
        offset: int,
        terms: torch.Tensor,
    ) -> None:
        within = self._params_within(offset, terms.shape[1])
        ends = [p.split.offset + p.split.numel - offset for p in self._param_states[within]]
        noise = Noise(self._seed, offset, self._offsets)
        norms = kernels.sum_gradients(terms, self._scale, records, bool(self._had_grad), noise, ends, residues)
        self._squares[within].addcmul_(norms, norms)

    def _round_in_pieces(
        self, kernels: CompactKernels, records: torch.Tensor, residues: torch.Tensor | None, offset: int, terms: Terms
    ) -> None:
        for first, last in kernels.pieces(terms[0].numel()):
            parts = SIGNED.part(records, first, last), None if residues is None else SIGNED.part(residues, first, last)
            if self._had_grad:
                total = kernels.read_sum(*parts)
            else:
                total = records.new_empty(last - first, dtype=torch.float32)
            pieces = terms[:, first:last] if isinstance(terms, torch.Tensor) else [t[first:last] for t in terms]
            self._sum(total[: last - first], offset + first, pieces)
            kernels.round_sum(total, *parts, Noise(self._seed, offset + first, self._offsets))

    @contextlib.contextmanager
    def _editing(self, buffer: Buffer, start: int, stop: int, device: torch.device) -> Iterator[torch.Tensor]:
        """Give part of the buffer, on the device where the terms are, and store it afterwards."""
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

    def _params_within(self, offset: int, numel: int) -> slice:
        """Find the parameters that have a part of these elements, or of whose padding those are."""
        return slice(bisect.bisect_right(self._offsets, offset) - 1, bisect.bisect_left(self._offsets, offset + numel))

    def _sum(self, total: torch.Tensor, offset: int, terms: Terms) -> None:
        within = self._params_within(offset, total.numel())
        # Where each parameter's part of these elements begins. The padding between them holds zeros.
        bounds = [0, *(later - offset for later in self._offsets[within][1:]), total.numel()]
        kernels = self._bucket.context.cpu_kernels() if total.is_cpu else None
        sum_into(total, terms, self._scale, bool(self._had_grad), bounds, self._squares[within], kernels)
        if self._bucket.is_compressed:
            self._clear_padding(total, offset, self._param_states[within], bounds[1:])

    @staticmethod
    def _clear_padding(total: torch.Tensor, offset: int, param_states: Sequence[ParamState], ends: list[int]) -> None:
        """Zero the padding. A NaN that was sent in 8 bits fills its block, and `zero_grad` would leave it there."""
        starts = [max(0, p.split.offset + p.split.numel - offset) for p in param_states]
        padding = [total[start:end] for start, end in zip(starts, ends, strict=True) if start < end]
        if padding:
            torch._foreach_zero_(padding)

    def _begin(self) -> None:
        """Apply any factor that clipping has only noted, before the sum is added to the stored values."""
        self._begun = True
        if self._is_second:
            self._squares.zero_()
        if not self._had_grad:
            for p in self._param_states:
                p.grad_shard.factor = 1.0
            return
        make_stored_true(self._param_states, self._had_grad)


def make_stored_true(param_states: Sequence[ParamState], had_grad: set[ParamState]) -> None:
    """Have a bucket's gradient shards hold their true values, and zeros for the parameters without a gradient."""
    for p in param_states:
        if p in had_grad:
            p.grad_shard.fold()
        else:
            p.grad_shard.write(p.grad_shard.stored().zero_())
