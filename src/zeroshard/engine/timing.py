"""Where each step's time goes, by the host's clock. It reads the clock a few times a pass, and never blocks."""

from __future__ import annotations

import collections
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.engine.extensions import Extension
from zeroshard.engine.reducer import Reducer
from zeroshard.tensor.context import ShardContext

_KEPT = 20  # steps


@dataclass(frozen=True)
class StepRecord:
    """One step on one rank, from the end of the step before it. Times are in seconds."""

    step: int
    seconds: float
    forward: float
    backward: float
    """From the first gradient on."""
    update: float
    waiting: float
    """The part of `seconds` in which this rank waited for others. It lies within the phases."""
    slowest_rank: int
    """The rank that worked longest before it came to the step, and so the one that the others waited for."""
    bytes_sent: int
    bytes_copied: int
    """Between an accelerator and the host, for offloaded shards."""
    ahead: float | None
    """How far the host was ahead of its accelerator as it came to the step. None on the CPU, and with one rank."""

    @property
    def other(self) -> float:
        """The rest of the loop: loading data, the loss, clipping, logging."""
        return max(0.0, self.seconds - self.forward - self.backward - self.update)


class _Totals(NamedTuple):
    clock: float
    waited: float
    sent: int
    copied: int


class StepTimer(Extension):
    """One model's. Waiting and bytes are those of its process group, which other models may share."""

    def __init__(self, context: ShardContext, reducer: Reducer) -> None:
        self.records: collections.deque[StepRecord] = collections.deque(maxlen=_KEPT)
        self._reducer = reducer
        self._backward_began: float | None = None
        self._session = context.session
        self._traffic = context.transport.connection.p2p
        self._forward_began = 0.0
        self._forward = 0.0
        self._backward = 0.0
        self._ahead: float | None = None
        self._steps = 0
        self._start: _Totals | None = None  # the first step begins with its forward pass

    def _totals(self) -> _Totals:
        session = self._session
        return _Totals(time.perf_counter(), session.waited, self._traffic.bytes_sent, session.bytes_copied)

    def before_forward(self, module: nn.Module) -> None:
        self._start = self._start or self._totals()
        self._backward_began = None  # if it is still set, that pass raised
        self._forward_began = time.perf_counter()

    def after_forward(self, output: Any) -> Any:
        if self._forward_began and self._session.on_the_loops_thread():
            self._forward += time.perf_counter() - self._forward_began
            self._forward_began = 0.0
        return output

    def on_first_gradient(self, begins_pass: bool) -> None:
        if self._backward_began is None:
            self._backward_began = time.perf_counter()
            if not self._reducer.is_syncing:  # nothing else tells of the end of such a pass
                _compat.after_backward(self.after_backward)

    def after_backward(self) -> None:
        if self._backward_began is not None:
            self._backward += time.perf_counter() - self._backward_began
        self._backward_began = None

    def before_step(self, optimizer: Optimizer) -> None:
        self._ahead = self._session.launches.seconds_ahead()

    def seconds_at_work(self) -> float:
        """Return the seconds since the last step, less those in which this rank waited for others."""
        now = self._totals()
        start = self._start or now
        return (now.clock - start.clock) - (now.waited - start.waited)

    def end_step(self, update_seconds: float, slowest_rank: int) -> None:
        """Record the step that has just ended."""
        now = self._totals()
        start = self._start or now
        self._steps += 1
        self.records.append(
            StepRecord(
                self._steps,
                max(now.clock - start.clock, update_seconds),
                self._forward,
                self._backward,
                update_seconds,
                now.waited - start.waited,
                slowest_rank,
                now.sent - start.sent,
                now.copied - start.copied,
                self._ahead,
            )
        )
        self._start = now
        self._forward = 0.0
        self._backward = 0.0
