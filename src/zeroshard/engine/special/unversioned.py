"""Notices the writes to a weight's view that bump no version counter: a norm's to its statistics, or a kernel's."""

from __future__ import annotations

import torch

from zeroshard import _compat
from zeroshard.engine.param import ParamState
from zeroshard.errors import ZeroshardError
from zeroshard.process import streams


class UnversionedWrites:
    """For one bucket's views. Its methods run within `_compat.no_torch_function`."""

    def __init__(self) -> None:
        self.expected: dict[ParamState, torch.Tensor | None] = {}  # each with its values before, unless it is certain
        self._unread: dict[ParamState, tuple[torch.Tensor, torch.Event]] = {}  # what an accelerator has found

    def expect(self, p: ParamState, view: torch.Tensor, is_certain: bool) -> None:
        """Forward is about to write to this view, or has asked for its address and so may."""
        if is_certain:
            self.expected[p] = None
        elif p not in self.expected:
            with _compat.unobserved():
                self.expected[p] = _bytes_of(view).clone()

    def has_changed(self, p: ParamState, view: torch.Tensor) -> bool:
        """Compare an expected write's view with what it was.

        Custom kernels take the address of many weights that they only read, and the host must not wait for each. So an
        accelerator's answer is read in the next pass, when it is too late for anything but an error.
        """
        before = self.expected.pop(p)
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
