"""`DistributedDataParallel.join()`, for ranks with unequal numbers of batches. See Note [Joining]."""

# Note [Joining]
# Under DDP, a rank that has run out of data only adds zeros to the others' gradients. Here it also holds shards, which
# the others' steps must update. So within `join()` the ranks agree at each forward pass. Once one has run out, the
# others announce each backward pass, scaling or zeroing of gradients and step before they make it, and that rank makes
# it too. Any other edit is a mismatch, and raises as usual.
#
# Under DDP a scheduler stands still on a rank that has run out, so in the next epoch the replicas have different rates
# and drift apart. Here there is one model. So when the block ends, such a rank's schedulers and GradScaler catch up.
# For rates that are set in other ways, each step takes those of the rank that has missed the fewest steps.

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from zeroshard import _compat, scaler
from zeroshard.comm.channels.mailbox import Json
from zeroshard.engine.engine import Engine, engine_for
from zeroshard.engine.extensions import Extension
from zeroshard.engine.interop import schedules
from zeroshard.engine.param import GradState, ParamState, state_of
from zeroshard.errors import ZeroshardError
from zeroshard.tensor import scaling
from zeroshard.tensor.storage import ShardedStorage

_JOINING = "DistributedDataParallel.join(), where only backward, clipping and the optimizer may change shards"
_AVERAGED = (GradState.SHARDED, GradState.SHARDED_PLUS_LOCAL, GradState.PARTIAL)
_missed_steps: weakref.WeakKeyDictionary[DistributedDataParallel, int] = weakref.WeakKeyDictionary()  # in all blocks


class _News(NamedTuple):
    active: int  # how many ranks are still in their loop
    last: int  # the highest of them, whose buffers count
    is_uneven: bool  # whether any rank has ever missed a step
    precedence: list[int]  # of several events, that with the highest counts
    event: list[Json] | None  # what they are about to do

    def merge(self, other: _News) -> _News:
        leader = max(self, other, key=lambda news: (news.event is not None, news.precedence))
        active = self.active + other.active
        last = max(self.last, other.last)
        return _News(active, last, self.is_uneven or other.is_uneven, leader.precedence, leader.event)


class Join(Extension):
    """One rank's side of one `join()` block. For as long as that runs, it extends every model of the group."""

    def __init__(self, wrapper: DistributedDataParallel, engine: Engine, throws: bool) -> None:
        self._wrapper = wrapper
        self._session = engine.context.session
        self._group = engine.group
        self._throws = throws
        self._last = 0
        self.has_followers = False
        self._is_uneven = False
        self._is_zeroing = False
        self._has_unscaled = False
        self._stepped: dict[Optimizer, None] = {}  # within this block, in the same order on every rank
        self._own_settings: dict[Optimizer, schedules.Settings] = {}  # as this rank's loop left them

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            self._group.tensors.join = self
            undo.callback(setattr, self._group.tensors, "join", None)
            for extensions in [engine.extensions for engine in self._group.engines.values()]:
                extensions.add(self)
                undo.callback(extensions.remove, self)
            yield
        self._finish()

    # On a rank that is still in its loop

    def announce_forward(self, shares_buffers: bool) -> None:
        self._on_forward(self._say("forward", shares_buffers), shares_buffers)

    def on_first_gradient(self, begins_pass: bool) -> None:
        if begins_pass and self.has_followers:
            self._say("backward", self._with_grads(), scaler.backward_scale())

    def before_scaling(self, storages: Sequence[ShardedStorage], factor: float, verb: str) -> None:
        self._say("scale", self._places_of(storages), factor, verb)

    def before_unscaling(self, storages: Sequence[ShardedStorage], inverse: float) -> None:
        """As a GradScaler does, which also has the ranks agree on whether any gradient overflowed."""
        self._has_unscaled = True
        self._say("unscale", self._places_of(storages), inverse)

    @contextlib.contextmanager
    def around_zero_grad(self, optimizer: Optimizer, set_to_none: bool) -> Iterator[None]:
        """Announce a zeroing in place. It may come before forward, so who has run out is not known yet."""
        if set_to_none or self._group.tensors.region is not None:
            yield
            return
        was_zeroing = self._is_zeroing  # a wrapper's call is announced, and not that of the optimizer within
        if not was_zeroing:
            self._say("zero", self._with_grads(), _identity(optimizer))
        self._is_zeroing = True
        try:
            yield
        finally:
            self._is_zeroing = was_zeroing

    def before_step(self, optimizer: Optimizer) -> None:
        self._stepped[optimizer] = None
        if self.has_followers or self._is_uneven:
            news = self._say("step", self._with_grads(), _identity(optimizer), schedules.settings_of(optimizer))
            assert news.event is not None
            schedules.apply(optimizer, news.event[-1])

    def _say(self, *event: Json) -> _News:
        rank = self._session.rank
        missed = _missed_steps.get(self._wrapper, 0)
        news = self._session.vote(_JOINING, _News(1, rank, missed > 0, [-missed, rank], list(event)))
        self.has_followers = news.active < self._session.size
        self._is_uneven = news.is_uneven
        if news.event is None or news.event[0] != event[0]:
            raise self._session.fail(
                "Within DistributedDataParallel.join(), ranks that still have data have come to different lines. "
                "Give them the same order of forward passes, backward passes and steps."
            )
        return news

    def _on_forward(self, news: _News, shares_buffers: bool) -> None:
        self._last = news.last
        if self._throws and news.active < self._session.size:
            raise RuntimeError("Detected at least one rank that exhausted inputs. Throwing across all ranks.")
        if shares_buffers:
            _compat.ddp_broadcast_buffers(self._wrapper, news.last)

    # On a rank that has run out

    def _finish(self) -> None:
        """Follow the others until all have run out. Then end as the rank that went on longest has."""
        local_grads = self._take_local_grads()
        if self._follow():
            self._catch_up(None)
        elif self.has_followers:
            progresses = [schedules.progress_of(optimizer) for optimizer in self._stepped]
            self._catch_up([self._with_grads(), progresses, schedules.scalers_states() if self._has_unscaled else {}])
        with _compat.no_torch_function(), torch.no_grad():
            for p, grad in local_grads.items():
                engine_for(p).reducer.add_local(p, grad, 1.0)
        if self._wrapper.modules_buffers:
            _compat.ddp_broadcast_buffers(self._wrapper, self._last)

    def _take_local_grads(self) -> dict[ParamState, torch.Tensor]:
        """What passes under no_sync() have left waits for this rank's own next pass, as under DDP."""
        taken = {}
        with _compat.no_torch_function():
            for p in self._param_states():
                state = p.grad_state()
                if state is GradState.LOCAL:
                    taken[p] = p.param.grad
                    p.param.grad = None
                elif state is GradState.SHARDED_PLUS_LOCAL:
                    storage = p.param.grad._sharded_storage
                    taken[p] = storage.unsynced.as_strided(p.shape, p.stride)
                    storage.unsynced = None
        return taken

    def _follow(self) -> bool:
        """Returns whether any rank went on longer than this one."""
        has_followed = False
        while (news := self._session.vote(_JOINING, _News(0, 0, False, [], None))).event is not None:
            has_followed = True
            kind, *fields = news.event
            if kind == "forward":
                self._on_forward(news, *fields)
            elif kind == "backward":
                self._add_zeros(*fields)
            elif kind == "scale":
                self._scale(*fields)
            elif kind == "unscale":
                self._unscale(*fields)
            elif kind == "zero":
                self._zero(*fields)
            else:
                self._step(*fields)
        return has_followed

    def _catch_up(self, ending: list[Json] | None) -> None:
        """The ranks that ran out last bring their ending."""
        precedence = [-_missed_steps.get(self._wrapper, 0), self._session.rank]
        news = self._session.vote(_JOINING, _News(0, 0, False, precedence, ending))
        assert news.event is not None
        with_grads, progresses, scalers_states = news.event
        schedules.load_scalers(scalers_states)
        self._keep_only(with_grads)
        for optimizer, progress in zip(self._stepped, progresses, strict=True):
            if optimizer in self._own_settings:
                schedules.apply(optimizer, self._own_settings[optimizer])
            schedules.catch_up(optimizer, progress)

    def _add_zeros(self, with_grads: list[int], loss_scale: float) -> None:
        self._keep_only(with_grads)
        self._group.backward.average_local([engine.reducer for engine in self._engines()], loss_scale)

    def _scale(self, places: list[int], factor: float, verb: str) -> None:
        with _compat.no_torch_function():
            scaling.scale(self._grads_at(places), factor, verb, divide=False)

    def _unscale(self, places: list[int], inverse: float) -> None:
        _compat.unscale(self._grads_at(places), inverse)

    def _zero(self, with_grads: list[int], identity: list[Json]) -> None:
        self._keep_only(with_grads)
        optimizer = self._optimizer_with(identity)
        with _hiding_plain_grads(optimizer):
            optimizer.zero_grad(set_to_none=False)

    def _step(self, with_grads: list[int], identity: list[Json], settings: schedules.Settings) -> None:
        self._keep_only(with_grads)
        optimizer = self._optimizer_with(identity)
        self._stepped[optimizer] = None
        if optimizer not in self._own_settings:
            self._own_settings[optimizer] = schedules.settings_of(optimizer)
        _missed_steps[self._wrapper] = _missed_steps.get(self._wrapper, 0) + 1
        schedules.apply(optimizer, settings)
        with _hiding_plain_grads(optimizer):
            _compat.unhooked_step(type(optimizer))(optimizer)

    def _optimizer_with(self, identity: list[Json]) -> Optimizer:
        optimizers = {optimizer for engine in self._engines() for optimizer in engine.optimizers}
        alike = [optimizer for optimizer in optimizers if _identity(optimizer) == identity]
        found = [optimizer for optimizer in alike if optimizer in self._stepped] or alike
        if len(found) != 1:
            raise self._session.fail(
                f"Within DistributedDataParallel.join(), a rank that has run out of data has {len(found)} optimizers "
                f"like the {identity[0]} that the others step. Keep one of a class for each set of parameters."
            )
        return found[0]

    def _grads_at(self, places: list[int]) -> list[torch.Tensor]:
        param_states = self._param_states()
        return [param_states[place].param.grad for place in places]

    def _keep_only(self, places: list[int]) -> None:
        """Clear the gradients that the other ranks have cleared."""
        kept = set(places)
        for place, p in enumerate(self._param_states()):
            if place not in kept:
                p.param.grad = None

    # On either

    def _engines(self) -> list[Engine]:
        return [engine for _, engine in sorted(self._group.engines.items()) if self._wrapper in engine.wrappers]

    def _param_states(self) -> list[ParamState]:
        return [p for engine in self._engines() for p in engine.param_states]

    def _places_of(self, storages: Sequence[ShardedStorage]) -> list[int]:
        places = {id(p.grad_shard): place for place, p in enumerate(self._param_states())}
        return [places[id(storage.shard)] for storage in storages]

    def _with_grads(self) -> list[int]:
        with _compat.no_torch_function():
            return [place for place, p in enumerate(self._param_states()) if p.grad_state() in _AVERAGED]


@contextlib.contextmanager
def _hiding_plain_grads(optimizer: Optimizer) -> Iterator[None]:
    """Ignored parameters are this rank's own, and its last gradients for them may still be there."""
    with contextlib.ExitStack() as undo:
        for group in optimizer.param_groups:
            for param in group["params"]:
                if state_of(param) is None:
                    undo.callback(setattr, param, "grad", param.grad)
                    param.grad = None
        yield


def _identity(optimizer: Optimizer) -> list[Json]:
    """What tells an optimizer from the others, on every rank."""
    param_states = (state_of(param) for group in optimizer.param_groups for param in group["params"])
    return [type(optimizer).__name__, [[engine_for(p).serial, p.index] for p in param_states if p is not None]]


def refuse_options(divide_by_initial_world_size: bool) -> None:
    if not divide_by_initial_world_size:
        raise ZeroshardError(
            "join(divide_by_initial_world_size=False) is not supported: gradients are always divided by the number of "
            "all ranks. Leave the argument out."
        )
