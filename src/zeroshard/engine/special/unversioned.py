"""Notices the writes to a weight's view that bump no version counter: a norm's to its statistics, or a kernel's."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket, BucketWatcher
from zeroshard.engine.param import ParamState
from zeroshard.errors import ZeroshardError
from zeroshard.memory.shard import Shard
from zeroshard.process import streams


class UnversionedWrites(BucketWatcher):
    """For one bucket's views, while they are bound. Call its methods within `_compat.no_torch_function`."""

    def __init__(self, bucket: Bucket) -> None:
        # Each view that may be written, with its values before. Those are left out if the write is certain.
        self.expected: dict[ParamState, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self.is_watching = False
        self._bucket = bucket
        self._unread: dict[ParamState, tuple[torch.Tensor, torch.Event]] = {}  # what an accelerator has found

    def expect(self, p: ParamState, view: torch.Tensor, is_certain: bool) -> None:
        """Note that forward is about to write to this view, or has asked for its address and so may."""
        if not self.is_watching:
            self.is_watching = True
            self._bucket.watchers += (self,)
        if is_certain:
            self.expected[p] = view, None
        elif p not in self.expected:
            with _compat.unobserved():
                self.expected[p] = view, _bytes_of(view).clone()

    def forget(self) -> None:
        """Expect no more writes, since the views have been unbound."""
        self.expected.clear()
        self.is_watching = False
        self._bucket.unwatch(self)

    def after_refresh(self, masters: Sequence[Shard]) -> None:
        """Start from the new values, since a change that has come from the masters is nothing to write back."""
        for p in [p for p in self.expected if p.master in masters]:
            view, _ = self.expected.pop(p)
            with _compat.no_torch_function():
                self.expect(p, view, is_certain=False)

    def has_changed(self, p: ParamState) -> bool:
        """Compare an expected write's view with what it was.

        Custom kernels take the address of many weights that they only read, and the host must not wait for each. So an
        accelerator's answer is read in the next pass, when it is too late for anything but an error.
        """
        view, before = self.expected.pop(p)
        if before is None:
            return True
        with _compat.unobserved():
            if view.is_cpu:
                return not torch.equal(_bytes_of(view), before)
            self._refuse_if_written(p)
            differs = _bytes_of(view).ne(before).any().to("cpu", non_blocking=True)
            self._unread[p] = differs, torch.accelerator.current_stream(view.device).record_event()
        return False

    def _refuse_if_written(self, p: ParamState) -> None:
        if p not in self._unread:
            return
        differs, copied = self._unread.pop(p)
        streams.block_for(copied)
        if differs:
            raise ZeroshardError(
                f"In the last pass a kernel wrote to {p.name} by its address, and that did not reach the sharded "
                "weight. Call torch.autograd.graph.increment_version(weight) after such a kernel."
            )


def _bytes_of(view: torch.Tensor) -> torch.Tensor:
    return view.detach().as_strided([view.numel()], [1]).view(torch.uint8)
