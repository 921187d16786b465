"""At stage 3: which buckets to have gathered, judged by the order in which they were needed last time."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import torch

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.loan import Loan

_HORIZON = 16  # needs looked ahead
_LONGEST_TRACE = 64  # times the number of buckets


class Pass(enum.Enum):
    TRAINING = enum.auto()  # from one backward pass's end to the next
    INFERENCE = enum.auto()  # one call of the model without gradients


class Schedule:
    """A wrong guess costs a wait and never a wrong result, so ranks need not agree on any of this."""

    def __init__(self, loans: dict[Bucket, Loan], first_guess: Sequence[Bucket], prefetch: bool) -> None:
        self._loans, self._prefetch, buckets = loans, prefetch, list(loans)
        self._expected = {Pass.INFERENCE: list(first_guess), Pass.TRAINING: [*first_guess, *first_guess[-2::-1]]}
        self._pass, self._cursor = Pass.TRAINING, 0
        self._trace: list[Bucket] = []
        self._observed: Bucket | None = None
        self._held: dict[Bucket, int] = {}  # each with the storage of its copy
        self.by_storage: dict[int, Bucket] = {}
        self._longest = _LONGEST_TRACE * len(buckets)
        self.window = 0.75 * sum(bucket.nbytes for bucket in buckets) / max(1, len(buckets))  # bytes to fetch ahead

    def begin(self, kind: Pass) -> None:
        if kind is not self._pass or len(self._trace) > self._longest:
            self._pass, self._cursor, self._trace = kind, 0, []

    def end(self, kind: Pass) -> None:
        if kind is self._pass and self._trace:
            self._expected[kind] = self._trace
        self._cursor, self._trace, self._observed = 0, [], None
        self._keep_only({})

    def need(self, bucket: Bucket) -> torch.Tensor:
        """The bucket's whole copy."""
        if bucket is not self._observed:
            self._observed = bucket
            bucket.home.tiers.observe(in_forward=not _compat.in_backward())
        if bucket.resident:
            return bucket.values()
        if not self._trace or self._trace[-1] is not bucket:
            self._trace.append(bucket)
            self._advance(bucket)
        values = bucket.values()
        storage = _compat.storage_id(values)
        self._held[bucket], self.by_storage[storage] = storage, bucket
        return values

    def owner(self, tensor: torch.Tensor) -> Bucket | None:
        """The bucket whose gathered copy `tensor` is a view of."""
        storage = _compat.storage_id(tensor)
        bucket = self.by_storage.get(storage)
        return bucket if bucket and bucket.copy is not None and _compat.storage_id(bucket.copy) == storage else None

    def _advance(self, bucket: Bucket) -> None:
        upcoming = self._upcoming(bucket)
        fetch, ahead = {bucket: None}, 0
        for later in upcoming:
            if later not in fetch and ahead < self.window and self._prefetch:
                fetch[later] = None
                ahead += 0 if later.pins else later.nbytes
        # A small bucket that many units share, such as that of the norms, stays between its uses.
        self._keep_only(fetch | {later: None for later in upcoming if later.nbytes <= self.window / 4})
        for wanted in fetch:
            wanted.prefetch()
            self._held.setdefault(wanted, 0)
        for later in upcoming[: len(fetch) + 1]:
            if later.copy is None:
                later.master.read_ahead()

    def _upcoming(self, bucket: Bucket) -> list[Bucket]:
        expected = self._expected[self._pass]
        for start in (self._cursor, 0):
            try:
                self._cursor = expected.index(bucket, start) + 1
            except ValueError:
                continue
            break
        return expected[self._cursor : self._cursor + _HORIZON]

    def _keep_only(self, wanted: dict[Bucket, None]) -> None:
        for bucket in [bucket for bucket in self._held if bucket not in wanted and not bucket.pins]:
            if self._loans[bucket].in_use():
                continue
            storage = self._held.pop(bucket)
            if self.by_storage.get(storage) is bucket:
                del self.by_storage[storage]
            self._loans[bucket].forget()
            bucket.evict()
