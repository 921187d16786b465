"""On an accelerator, frees the gradient shards after `zero_grad()`, so that forward's activations have their memory."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard.comm.control.meetings import PassKind, Request
from zeroshard.engine.bucket import holds_gradients
from zeroshard.engine.engine import Engine
from zeroshard.engine.extensions import Extension
from zeroshard.memory.shard import DeferredFree

_REQUEST = Request("forward", PassKind.FORWARD, timeout=10.0)


class _Answer(enum.Enum):
    """What this rank has told the others, when asked whether it has cleared the last backward pass's gradients."""

    NOT_YET = enum.auto()
    YES = enum.auto()
    SETTLED = enum.auto()  # it has said no, or has heard the others


class FreeClearedGradients(Extension):
    """A slower rank may still read this one's shards, to log a gradient. So they go once every rank has cleared its."""

    def __init__(self, engine: Engine) -> None:
        self._buckets = engine.buckets
        self._meetings = engine.context.session.meetings
        self._serial = engine.serial
        self._freeing = DeferredFree(())
        self._passes = 0
        self._answer = _Answer.SETTLED

    def after_backward(self) -> None:
        self._passes += 1
        self._answer = _Answer.NOT_YET

    @contextlib.contextmanager
    def around_zero_grad(self, optimizer: Optimizer, set_to_none: bool) -> Iterator[None]:
        """Tell the others at once, so that they need not wait for this rank's next batch."""
        yield
        self._answer_if_cleared()

    def before_forward(self, module: nn.Module) -> None:
        """If this rank has cleared the shards, block to hear of the others, since the pass may need their memory."""
        if not torch.is_grad_enabled():
            return
        self._answer_if_cleared()
        if self._answer is _Answer.NOT_YET:
            self._meetings.answer(self._serial, self._passes, False)
            self._answer = _Answer.SETTLED
        elif self._answer is _Answer.YES:
            self._meetings.all_answered_yes(_REQUEST, self._serial, self._passes)
        self._stop_listening()

    def before_backward(self) -> None:
        self._stop_listening()

    def before_step(self, optimizer: Optimizer) -> None:
        self._stop_listening()

    def _stop_listening(self) -> None:
        """The loop has gone on to use the shards."""
        self._freeing.cancel()
        if self._answer is _Answer.YES:
            self._answer = _Answer.SETTLED

    def _answer_if_cleared(self) -> None:
        if self._answer is _Answer.NOT_YET and not holds_gradients(self._buckets):
            self._answer = _Answer.YES
            self._freeing = DeferredFree([shard for bucket in self._buckets for shard in bucket.param_grads])
            self._meetings.answer(self._serial, self._passes, True, self._freeing.trigger())
