"""This rank's part of one whole tensor."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from zeroshard.kernels.formats import Noise
from zeroshard.layout.splits import Split
from zeroshard.memory.buffer import HOST
from zeroshard.memory.compact import AnyBuffer, CompactBuffer

CHUNK = 1 << 20  # elements whose norm is taken at a time


class Key(NamedTuple):
    """Names a sharded tensor on every rank."""

    serial: int  # of its bucket, or of the tensor itself if it is in none
    number: int


class NormVector:
    """The 2-norms of a model's gradients, as one tensor on an accelerator. It is never changed in place.

    With it, clipping and the check for overflow take a few launches in all, and no tensor for each parameter.
    """

    def __init__(self, values: torch.Tensor, places: dict[Key, int], count: int) -> None:
        self.values = values
        self.places = places  # in `values`, of each shard
        self.count = count  # of the shards that hold a gradient. The others' norms are zero

    @functools.cached_property
    def views(self) -> Sequence[torch.Tensor]:
        return self.values.unbind()


class Shard:
    """Elements `span` of a flat tensor, held in `buffer` from `start` on. `key` names it on every rank.

    The true values are the stored ones times `factor`. That lets clipping cost no pass over memory: the update applies
    the factor as it reads. On an accelerator it may be a tensor there, which the host never reads.
    """

    __slots__ = (
        "buffer",
        "cast",
        "compute_dtype",
        "divided_between",
        "factor",
        "holder",
        "key",
        "norm",
        "numel",
        "span",
        "split",
        "start",
    )

    def __init__(self, key: Key, split: Split, shard_rank: int, buffer: AnyBuffer, start: int = 0) -> None:
        self.key = key
        self.split = split
        self.span = split.span(shard_rank)
        self.buffer = buffer
        self.start = start
        self.numel = self.span[1] - self.span[0]
        self.compute_dtype = buffer.dtype
        self.holder: Callable[[], Any] = _nobody  # a weak reference to the tensor whose values these are
        self.cast: torch.Tensor | None = None  # a copy in the compute dtype, of a bucket's offloaded masters
        self.factor: torch.Tensor | float = 1.0
        self.norm: NormVector | torch.Tensor | float | None = None  # the whole tensor's 2-norm, where it is known
        self.divided_between: tuple[Any, ...] = ()  # process groups, if that tensor is itself a part of a parameter

    def stored(self, start: int | None = None, stop: int | None = None) -> torch.Tensor:
        """Elements [start, stop) of the tensor as they are stored, on their tier. By default, all that are here."""
        shift = self.start - self.span[0]
        return self.buffer.load(
            shift + (self.span[0] if start is None else start), shift + (self.span[1] if stop is None else stop)
        )

    def read(self, start: int | None = None, stop: int | None = None) -> torch.Tensor:
        """The true values, which the caller must not change."""
        return self._scaled(self.stored(start, stop))

    def read_on_host(self, start: int, stop: int) -> torch.Tensor:
        """As `read`. It takes only copies from an accelerator: a kernel might wait for the user's collective."""
        if isinstance(self.buffer, CompactBuffer):
            shift = self.start - self.span[0]
            return self._scaled(self.buffer.load(shift + start, shift + stop, HOST))
        return self._scaled(self.stored(start, stop).to(HOST))

    def weights(self) -> torch.Tensor:
        """Return a bucket's masters for an all-gather. Plain fp32 ones come as they are, and the caller casts them."""
        if self.cast is not None:
            return self.cast
        if isinstance(self.buffer, CompactBuffer) and self.buffer.is_on_accelerator():
            return self.buffer.load(self.start, self.start + self.numel, dtype=self.compute_dtype)
        return self.buffer.load(self.start, self.start + self.numel)  # only gradients have a factor

    def _scaled(self, stored: torch.Tensor) -> torch.Tensor:
        factor = self.factor
        if isinstance(factor, torch.Tensor):
            return stored * factor.to(stored.device)
        return stored if factor == 1 else stored * factor

    def write(self, values: torch.Tensor, start: int | None = None) -> None:
        """Store true values: all of them, or some from `start` on."""
        if values.numel() != self.numel:
            self.fold()
        self._store(values, self.span[0] if start is None else start)
        self.factor = 1.0
        self.norm = None

    def _store(self, values: torch.Tensor, start: int) -> None:
        place = self.start + start - self.span[0]
        if isinstance(self.buffer, CompactBuffer):
            self.buffer.store(place, values, Noise(self.buffer.tiers.seed_of_edit(), start))
        else:
            self.buffer.store(place, values)

    def scale(self, factor: float) -> None:
        """Multiply the true values, without touching the stored ones."""
        self.factor = self.factor * factor
        self.norm = None
        # Beyond what fp32 multiplies by, or not a number.
        if isinstance(self.factor, float) and not 1e-20 < abs(self.factor) < 1e20:
            self.fold()

    def fold(self) -> None:
        """Make the stored values the true ones."""
        factor = self.factor
        if isinstance(factor, torch.Tensor) or factor != 1:
            stored = self.stored()
            stored.mul_(factor.to(stored.device) if isinstance(factor, torch.Tensor) else factor)
            self._store(stored, self.span[0])
            self.factor = 1.0

    def read_ahead(self) -> None:
        self.buffer.read_ahead(self.start, self.start + self.numel)


def _nobody() -> None:
    return None


def partial_norms(shards: Sequence[Shard], order: float) -> list[float]:
    """What each shard adds to its tensor's norm, in the form that `merge_norms` combines."""
    if shards and all(shard.buffer.is_on_accelerator() for shard in shards):
        return _partial_norms_at_once(shards, order)
    return [partial_norm(_chunks(shard), order) for shard in shards]


def _partial_norms_at_once(shards: Sequence[Shard], order: float) -> list[float]:
    """With one synchronisation."""
    norms = {index: _norm(shard.read(), order) for index, shard in enumerate(shards) if shard.numel}
    totals = [partial_norm((), order)] * len(shards)
    if norms:
        values = torch.stack(list(norms.values())).to(HOST)
        powers = values if order == 0 or math.isinf(order) else values**order
        for index, total in zip(norms, powers.tolist(), strict=True):
            totals[index] = total
    return totals


def load_norm_kernels(device: torch.device) -> None:
    """Launch what `partial_norms` does on an accelerator, so that serving a norm never loads a kernel."""
    factor = torch.ones((), device=device)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        values = torch.zeros(CHUNK // 256, dtype=dtype, device=device)
        scaled = [values * factor, values * 2.0, values[1:] * factor, values[1:] * 2.0]  # aligned, and not
        torch.stack([_norm(each, order) for each in scaled for order in (1, 2, math.inf)])


def _norm(values: torch.Tensor, order: float) -> torch.Tensor:
    return torch.linalg.vector_norm(values, order, dtype=torch.promote_types(values.dtype, torch.float32)).double()


def _chunks(shard: Shard) -> Iterator[torch.Tensor]:
    for start in range(shard.span[0], shard.span[1], CHUNK):
        yield shard.read(start, min(start + CHUNK, shard.span[1]))


def partial_norm(chunks: Iterable[torch.Tensor], order: float) -> float:
    total = math.inf if order == -math.inf else 0.0
    for values in filter(torch.Tensor.numel, chunks):
        norm = _norm(values, order)
        total = merge_norms(order, total, float(norm if order == 0 or math.isinf(order) else norm**order))
    return total


def merge_norms(order: float, ours: float, theirs: float) -> float:
    if not math.isinf(order) or math.isnan(ours) or math.isnan(theirs):
        return ours + theirs
    return max(ours, theirs) if order > 0 else min(ours, theirs)


def finish_norm(order: float, total: float) -> float:
    return total if order == 0 or math.isinf(order) else total ** (1 / order)


class DeferredFree:
    """Frees these shards' memory on an accelerator when any thread says so, unless it has been cancelled by then."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._lock = threading.RLock()

    def cancel(self) -> None:
        with self._lock:
            self._shards = ()

    def trigger(self) -> Callable[[], None]:
        """Return the function that frees them. It keeps nothing alive."""
        return functools.partial(DeferredFree._run, weakref.ref(self))

    @staticmethod
    def _run(reference: Callable[[], DeferredFree | None]) -> None:
        if (self := reference()) is None:
            return
        with self._lock:
            if all(shard.holder() is None for shard in self._shards):
                for buffer in {shard.buffer for shard in self._shards}:
                    if buffer.is_on_accelerator():
                        buffer.free()
