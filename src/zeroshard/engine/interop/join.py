"""`DistributedDataParallel.join()`, for ranks with unequal numbers of batches. See Note [Joining]."""

# Note [Joining]
# Under DDP, a rank that has run out of data only adds zeros to the others' gradients. Here it also holds shards, which
# the others' steps must update. So within `join()` the ranks agree at each forward pass. Once one has run out, the
# others announce each backward pass, scaling of gradients and step before they make it, and that rank makes it too.
# Any other edit is a mismatch, and raises as usual.

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from zeroshard import _compat
from zeroshard.comm.control.votes import Json
from zeroshard.engine.param import GradState, ParamState, state_of
from zeroshard.errors import ZeroshardError
from zeroshard.tensor import scaling
from zeroshard.tensor.storage import ShardedStorage

if TYPE_CHECKING:
    from zeroshard.engine.engine import Engine

_JOINING = "DistributedDataParallel.join(), where only backward, clipping and steps may change shards"
_AVERAGED = (GradState.SHARDED, GradState.SHARDED_PLUS_LOCAL)


class _News(NamedTuple):
    active: int  # how many ranks are still in their loop
    last: int  # the highest of them, whose buffers count
    event: list[Json] | None  # what they are about to do

    def merge(self, other: _News) -> _News:
        return _News(self.active + other.active, max(self.last, other.last), self.event or other.event)


class Join:
    """One rank's side of one `join()` block."""

    def __init__(self, wrapper: DistributedDataParallel, engine: Engine, throws: bool) -> None:
        self._wrapper = wrapper
        self._session = engine.context.session
        self._backward = engine.backward
        self._throws = throws
        self._last = 0
        self.has_followers = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._session.join = self
        try:
            yield
        finally:
            self._session.join = None
        self._follow()

    # On a rank that is still in its loop

    def before_forward(self, shares_buffers: bool) -> None:
        news = self._say("forward", shares_buffers)
        self.has_followers = news.active < self._session.size
        self._on_forward(news, shares_buffers)

    def before_backward(self, loss_scale: float) -> None:
        if self.has_followers:
            self._say("backward", self._with_grads(), loss_scale)

    def before_scaling(self, storages: Sequence[ShardedStorage], factor: float, verb: str) -> None:
        places = {id(p.grad_shard): place for place, p in enumerate(self._param_states())}
        self._say("scale", [places[id(storage.shard)] for storage in storages], factor, verb)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.has_followers:
            settings = [
                {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
                for group in optimizer.param_groups
            ]
            self._say("step", self._with_grads(), _identity(optimizer), settings)

    def _say(self, *event: Json) -> _News:
        return self._session.vote(_JOINING, _News(1, self._session.rank, list(event)))

    def _on_forward(self, news: _News, shares_buffers: bool) -> None:
        self._last = news.last
        if self._throws and news.active < self._session.size:
            raise RuntimeError("Detected at least one rank that exhausted inputs. Throwing across all ranks.")
        if shares_buffers:
            _compat.ddp_broadcast_buffers(self._wrapper, news.last)

    # On a rank that has run out

    def _follow(self) -> None:
        kept = self._with_grads()
        while (news := self._session.vote(_JOINING, _News(0, 0, None))).event is not None:
            kind, *fields = news.event
            if kind == "forward":
                self._on_forward(news, *fields)
            elif kind == "backward":
                self._add_zeros(*fields)
            elif kind == "scale":
                self._scale(*fields)
            else:
                self._step(*fields)
        self._keep_only(kept)
        if self._wrapper.modules_buffers:
            _compat.ddp_broadcast_buffers(self._wrapper, self._last)

    def _add_zeros(self, with_grads: list[int], loss_scale: float) -> None:
        self._keep_only(with_grads)
        self._backward.average_local(self._engines(), loss_scale)

    def _scale(self, places: list[int], factor: float, verb: str) -> None:
        param_states = self._param_states()
        with _compat.no_torch_function():
            scaling.scale([param_states[place].param.grad for place in places], factor, verb, divide=False)

    def _step(self, with_grads: list[int], identity: list[Json], settings: list[dict[str, Any]]) -> None:
        self._keep_only(with_grads)
        optimizers = (optimizer for engine in self._engines() for optimizer in engine.optimizers)
        optimizer = next((each for each in optimizers if _identity(each) == identity), None)
        if optimizer is None:
            raise self._session.fail("The ranks within DistributedDataParallel.join() have different optimizers.")
        for group, values in zip(optimizer.param_groups, settings, strict=True):
            group.update({key: tuple(value) if isinstance(value, list) else value for key, value in values.items()})
        # Ignored parameters are this rank's own, and its last gradients for them may still be there.
        with contextlib.ExitStack() as undo:
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                if state_of(param) is None:
                    undo.callback(setattr, param, "grad", param.grad)
                    param.grad = None
            _compat.unhooked_step(type(optimizer))(optimizer)

    def _keep_only(self, places: list[int]) -> None:
        """Clear the gradients that the other ranks have cleared."""
        kept = set(places)
        for place, p in enumerate(self._param_states()):
            if place not in kept:
                p.param.grad = None

    # On either

    def _engines(self) -> list[Engine]:
        return [engine for _, engine in sorted(self._backward.engines.items()) if self._wrapper in engine.wrappers]

    def _param_states(self) -> list[ParamState]:
        return [p for engine in self._engines() for p in engine.param_states]

    def _with_grads(self) -> list[int]:
        with _compat.no_torch_function():
            return [place for place, p in enumerate(self._param_states()) if p.grad_state() in _AVERAGED]


def _identity(optimizer: torch.optim.Optimizer) -> list[Json]:
    """What tells an optimizer from the others, on every rank."""
    param_states = (state_of(param) for group in optimizer.param_groups for param in group["params"])
    return [type(optimizer).__name__, [[p.engine.serial, p.index] for p in param_states if p is not None]]


def refuse_options(divide_by_initial_world_size: bool) -> None:
    if not divide_by_initial_world_size:
        raise ZeroshardError(
            "join(divide_by_initial_world_size=False) is not supported: gradients are always divided by the number of "
            "all ranks. Leave the argument out."
        )
