"""Serves a loop that reads a model's weights one after another, each within DeepSpeed's `GatheredParameters`.

That is how TRL and OpenRLHF send weights to vLLM. Often only one rank reads them, but all enter the block.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.engine.engine import Engine, engine_for
from zeroshard.engine.extensions import Extension
from zeroshard.engine.interop.bucket_stream import BucketStream, Wanted
from zeroshard.engine.param import ParamState, state_of

_MOST_BUCKETS = 3  # a block that names more, such as one around `generate`, gathers nothing ahead of its reads


@contextlib.contextmanager
def at_hand(params: Sequence[Any]) -> Iterator[None]:
    """Have the whole values of a few parameters on the accelerator within the block, if every rank has come."""
    param_states = [p for param in params if (p := state_of(_compat.local_of(param))) and not p.is_own]
    param_states = [p for p in param_states if not (p.bucket.context.on_host or p.bucket.context.mesh.shard_size == 1)]
    is_worth_it = (
        len({engine_for(p) for p in param_states}) == 1 and len({p.bucket for p in param_states}) <= _MOST_BUCKETS
    )
    if not is_worth_it or engine_for(param_states[0]).forward.running or _compat.in_backward():
        yield
        return
    with _Lender.of(engine_for(param_states[0])).lending(param_states):
        yield


class _Lender(Extension):
    """Expects the parameters in the model's order. It lets go at the last, or when training goes on."""

    def __init__(self, engine: Engine) -> None:
        by_parameter = {id(p.outer): p for p in engine.param_states}
        in_order = [by_parameter[id(param)] for param in engine.model.parameters() if id(param) in by_parameter]
        self._places = {p: place for place, p in enumerate(dict.fromkeys([*in_order, *engine.param_states]))}
        self._stream: BucketStream | None = None
        self._place = 0

    @classmethod
    def of(cls, engine: Engine) -> _Lender:
        return engine.extensions.only(cls, lambda: cls(engine))

    @contextlib.contextmanager
    def lending(self, param_states: Sequence[ParamState]) -> Iterator[None]:
        first, last = (choose(self._places[p] for p in param_states) for choose in (min, max))
        if self._stream is None or self._stream.is_outdated() or first < self._place or not self._stream.is_joint:
            self.let_go()
            self._stream = BucketStream([[_wanted(p)] for p in self._places], expects_all_ranks=False)
        stream = self._stream
        self._place = first
        storages = []
        if stream.go_to(first, may_read_alone=False, also=list(map(_wanted, param_states))):
            for p in param_states:
                storages.append(storage := p.param._sharded_storage)
                storage.lent = storage.changes(), stream.values(_wanted(p), p.master)
        try:
            yield
        finally:
            for storage in storages:
                storage.lent = None
            if last == len(self._places) - 1:
                self.let_go()

    def let_go(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._stream = None

    def before_forward(self, module: nn.Module) -> None:
        self.let_go()

    def before_step(self, optimizer: Optimizer) -> None:
        self.let_go()


def _wanted(p: ParamState) -> Wanted:
    return Wanted(p.bucket, p.bucket.dtype)
