"""Keeps an expert that got no token as it is, as plain PyTorch's optimizers do. See Note [Idle experts]."""

# Note [Idle experts]
# In the unsplit model such an expert's gradient is None. Here it is zeros if the expert with its index on another rank
# got tokens, since all ranks must clip, edit and step the same list of tensors. A step would move it all the same, by
# its momentum and by weight decay. So its weights and state are set aside before the update, and put back after it.

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.comm.control.votes import AnyRank
from zeroshard.engine.engine import Engine
from zeroshard.engine.extensions import Extension
from zeroshard.engine.param import ParamState
from zeroshard.memory.buffer import HOST
from zeroshard.memory.shard import Shard
from zeroshard.optim import state
from zeroshard.tensor.sharded import ShardedTensor


class IdleExperts(Extension):
    """For a model whose experts are the members of lists."""

    def __init__(self, engine: Engine) -> None:
        self._reducer = engine.reducer
        self._set_aside: _SetAside | None = None

    def before_update(self, optimizer: Optimizer, with_grads: Sequence[ParamState]) -> None:
        self._set_aside = _SetAside(optimizer, with_grads, self._reducer.idle_experts())

    def after_step(
        self, optimizer: Optimizer, with_grads: Sequence[ParamState], was_skipped: Callable[[], bool] | None
    ) -> None:
        set_aside, self._set_aside = self._set_aside, None
        if set_aside is not None:
            set_aside.put_back("optimizer.step()")


class _SetAside:
    """The weights and state of this rank's idle experts, from before an update."""

    def __init__(self, optimizer: Optimizer, with_grads: Sequence[ParamState], idle: dict[ParamState, bool]) -> None:
        self._optimizer = optimizer
        self._anywhere = [p for p in with_grads if p in idle]
        self._values: dict[Shard, torch.Tensor] = {}
        self._states: dict[ParamState, Any] = {}
        for p in self._anywhere:
            if idle[p]:
                with _compat.no_torch_function():
                    self._values[p.master] = p.master.read().to(HOST, copy=True)
                    self._states[p] = _compat.tree_map_only(torch.Tensor, self._copy, optimizer.state.get(p.outer))

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        shard = _shard_of(tensor)
        if shard is None:
            return tensor.clone()
        self._values[shard] = shard.read().to(HOST, copy=True)
        return tensor

    def put_back(self, operation: str) -> None:
        """Undo the update of those experts. Every rank calls this, and it blocks if any has one."""
        if not self._anywhere:
            return
        session = self._anywhere[0].bucket.context.session
        buckets = dict.fromkeys(p.bucket for p in self._anywhere)
        with (
            session.mutation(f"the end of {operation}", AnyRank(not all(self._states.values()))) as lacks_state,
            session.failing_together(operation),
            _compat.no_torch_function(),
            torch.no_grad(),
        ):
            for bucket in buckets:
                bucket.before_edit()
            for shard, values in self._values.items():
                shard.write(values)
            for p, earlier in self._states.items():
                made = self._serials_in(self._optimizer.state.pop(p.outer, None))
                session.unpublish(made)  # no agreement would, since ranks with other experts never had them
                if earlier:
                    self._optimizer.state[p.outer] = earlier
            if lacks_state.value:
                state.uneven.update(self._anywhere)
            for bucket in buckets:
                bucket.refresh_all()

    def _serials_in(self, updated: Any) -> list[int]:
        """List the serials of the sharded tensors that the update has added to an expert's state."""
        shards = filter(None, map(_shard_of, _compat.tree_leaves(updated)))
        return [shard.key.serial for shard in shards if shard not in self._values and shard.key.serial < 0]


def _shard_of(value: Any) -> Shard | None:
    local = _compat.local_of(value)
    if isinstance(local, ShardedTensor) and local._sharded_storage.materialized is None:
        return local._sharded_storage.shard
    return None
