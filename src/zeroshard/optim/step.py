"""Update: the optimizer's step. The ranks agree, check for overflow, clip, update their shards, and all-gather."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import xxhash
from torch.optim import LBFGS, Optimizer

from zeroshard import _compat
from zeroshard.comm.control.votes import if_alike, union
from zeroshard.engine.param import GradState, ParamState
from zeroshard.errors import ZeroshardError
from zeroshard.optim import adam, muon, overflow, refusals, rounding, state
from zeroshard.optim.idle_experts import IdleExperts
from zeroshard.optim.overflow import OverflowFlag
from zeroshard.optim.params import clip, ignored_params, prepared_params, refuse_to_clip
from zeroshard.process import signals, states, stopping
from zeroshard.process.hardware import refuse_graph_capture
from zeroshard.tensor.context import SpmdRegion
from zeroshard.tensor.digest import Digest, DigestVote

if TYPE_CHECKING:
    from zeroshard.optim.prepared import PreparedOptimizer

STEPPING = "optimizer.step()"
Closure = Callable[[], Any]


class StepState(enum.Enum):
    AGREEING = enum.auto()
    IN_REGION = enum.auto()  # all ranks run the same lines, and shards may change. See Note [SPMD regions].
    IN_CLOSURE = enum.auto()  # the optimizer has called the user's closure, which runs outside the region
    DONE = enum.auto()


_TRANSITIONS = {
    StepState.AGREEING: (StepState.IN_REGION, StepState.DONE),
    StepState.IN_REGION: (StepState.IN_CLOSURE, StepState.DONE),
    StepState.IN_CLOSURE: (StepState.AGREEING, StepState.DONE),
    StepState.DONE: (),
}


class _StepVote(NamedTuple):
    has_local_grads: bool  # on any rank: gradients that are not averaged yet
    overflowed: bool  # on any rank
    which_grads: int | None  # a hash of which parameters have a gradient; None once two ranks differ
    settings: list[float] | None  # a digest of the learning rates and so on; None once two ranks differ
    slowest: list[float]  # the most seconds that a rank has worked since the last step, and that rank
    signals: list[int]  # that a StopSignal has caught on any rank

    def merge(self, other: _StepVote) -> _StepVote:
        return _StepVote(
            self.has_local_grads or other.has_local_grads,
            self.overflowed or other.overflowed,
            if_alike(self.which_grads, other.which_grads),
            DigestVote(self.settings).merge(DigestVote(other.settings)).numbers,
            max(self.slowest, other.slowest),
            union(self.signals, other.signals),
        )


class _Overflow(Exception):
    """Skips the step. It is an exception, since it may have to leave the optimizer's own code from a closure."""


class Step:
    """One call of `optimizer.step()`, on the training thread of every rank."""

    def __init__(
        self, optimizer: PreparedOptimizer, closure: Closure | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.optimizer = optimizer
        self.closure = closure
        self.args = args
        self.kwargs = kwargs
        self.groups = prepared_params(optimizer)
        self.ignored = ignored_params(optimizer)
        self.engines = list(dict.fromkeys(p.engine for p in self.groups))
        self.context = self.engines[0].context
        self.with_grads: list[ParamState] = []

        self.state = StepState.AGREEING
        self.loss: Any = None  # what `step` returns
        self.skipped = False
        self.flag: OverflowFlag | None = None  # in place of `skipped`, if the accelerator decides
        self._checks_overflow = any(e.autocast_dtype is not None or e.scaler is not None for e in optimizer._engines)
        self._device_decides = False
        self._open = contextlib.ExitStack()  # the mutation and the region
        self._region: SpmdRegion | None = None
        self._slowest_rank = 0

    def _transition(self, new: StepState) -> None:
        self.state = states.transition("step", self.state, new, _TRANSITIONS)

    def run(self) -> None:
        """Agree, check for overflow and clip. Then run the first of `UPDATES` that applies."""
        refuse_graph_capture(self.context.device, STEPPING)
        if _compat.in_autograd_node() and self.engines[0].syncing:
            raise ZeroshardError(
                f"{STEPPING} was called within backward, before the ranks have averaged the gradients. Step "
                "afterwards, or from a register_post_accumulate_grad_hook, which runs once they have."
            )
        if self.engines[0].config.max_grad_norm is not None:
            refuse_to_clip(self.ignored)
        if any(e.config.compact_state for e in self.engines) and any(p.bucket.is_compact for p in self.groups):
            adam.refuse_others(self.optimizer, self.optimizer._unprepared)
        if self.closure is not None and _calls_closure_once(self.optimizer):
            with torch.enable_grad(), signals.allowed():
                self.loss = self.closure()
            self.closure = None
        if self.context.session.join is not None:
            self.context.session.join.before_step(self.optimizer)
        began = time.perf_counter()
        try:
            self._enter_region(grads_are_ready=self.closure is None)
            update = next(update for update in UPDATES if update.applies(self))
            with self._failing_for_good():
                idle = IdleExperts(self.optimizer, self.with_grads if self.closure is None else [], self.engines)
                update.run(self)
            self._open.close()
            idle.put_back(STEPPING)
        except _Overflow:
            self.skipped = True
        finally:
            self._open.close()
            self._transition(StepState.DONE)
        self.context.session.steps += 1
        rounding.restart(self.optimizer, self.engines, self.with_grads, self.flag)
        for engine in self.engines:
            engine.timer.end_step(time.perf_counter() - began, self._slowest_rank)
        for p in self.groups:
            p.bound_since_step = False

    def _enter_region(self, grads_are_ready: bool) -> None:
        """Raises _Overflow on every rank if any has a non-finite gradient."""
        vote = self._agree(grads_are_ready)
        self._slowest_rank = int(vote.slowest[1])
        caught = vote.signals
        if stopping.is_listening():
            caught = self.context.agree_across_the_model(STEPPING, caught, union)
        stopping.agree(caught)
        for bucket in {p.bucket for p in self.with_grads}:
            bucket.before_edit()
        with self.context.session.failing_together(STEPPING):
            for engine in self.engines:
                engine.context.tiers.rebalance()
        DigestVote(vote.settings).check(f"{STEPPING} (its learning rates and other settings)")
        if vote.which_grads is None:
            raise ZeroshardError("Some ranks cleared gradients that others kept. Call zero_grad() alike on every rank.")
        self._region = self._open.enter_context(self.context.spmd_region(STEPPING))
        self._transition(StepState.IN_REGION)
        if not grads_are_ready:
            return

        if self._device_decides:
            with _compat.no_torch_function():
                self.flag = OverflowFlag(self.with_grads)
        elif self._checks_overflow and self.context.agree_across_the_model(STEPPING, vote.overflowed, max):
            raise _Overflow
        max_norm = self.engines[0].config.max_grad_norm
        if max_norm is not None:
            clip(list(self.groups), max_norm, 2.0)

    def _agree(self, grads_are_ready: bool) -> _StepVote:
        """Open a mutation. If any rank has gradients of its own, as after no_sync(), average those first."""
        session = self.context.session
        for engine in self.engines:
            engine.before_step()
        while True:
            self._device_decides = False
            session.finish_failed_backward()
            with _compat.no_torch_function():
                own = self._vote(grads_are_ready)
            vote = self._open.enter_context(session.mutation(STEPPING, own))
            if not vote.has_local_grads:
                return vote
            self._open.close()
            self.engines[0].backward.average_local(self.engines)

    def _vote(self, grads_are_ready: bool) -> _StepVote:
        grad_states = [p.grad_state() for p in self.groups]
        has_grad = [each is not GradState.NONE for each in grad_states]
        self.with_grads = [p for p, has in zip(self.groups, has_grad, strict=True) if has]
        has_local_grads = GradState.LOCAL in grad_states or GradState.SHARDED_PLUS_LOCAL in grad_states
        overflowed = False
        if grads_are_ready and self._checks_overflow and not has_local_grads:
            if not self.ignored and overflow.can_stay_on_device(self.with_grads) and self.is_stock_adam():
                self._device_decides = True
            else:
                overflowed = overflow.overflowed(self.with_grads) or overflow.in_plain(self.ignored)
        session = self.context.session
        slowest = [round(self.engines[0].timer.seconds_at_work(), 6), session.world_ranks[session.rank]]
        settings = _digest_settings(self.optimizer)
        which_grads = xxhash.xxh3_128_intdigest(bytes(has_grad))
        return _StepVote(has_local_grads, overflowed, which_grads, settings, slowest, stopping.caught())

    @contextlib.contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        """An error in mid-update leaves weights that are half updated, and nobody may train on with those."""
        try:
            yield
        except _Overflow:
            raise
        except BaseException as error:
            if self._region is not None:
                session = self.context.session
                session.death_behind(error, STEPPING)  # which would be the first failure
                session.fail(
                    f"{session.name(session.rank)} stopped halfway through {STEPPING}, so the weights are partly "
                    f"updated. Resume from a checkpoint. The cause: {type(error).__name__}: {error}"
                )
            raise

    # The updates

    def is_stock_adam(self) -> bool:
        is_plain = self.closure is None and self.optimizer._wrapped_step is None
        return is_plain and adam.applies(self.optimizer, self.optimizer._unprepared, self.with_grads)

    def run_fused_adam(self) -> None:
        """One pass over each shard. Each bucket's all-gather starts as soon as the bucket is updated."""
        self._fuse(self.with_grads)
        if self.ignored:
            with _holding_only(self.optimizer, self.ignored):
                own_step(self.optimizer, None, self.args, self.kwargs)

    def _fuse(self, param_states: list[ParamState]) -> None:
        with _compat.no_torch_function(), torch.no_grad():
            adam.update(self.optimizer, {p: self.groups[p] for p in param_states}, self.flag)
            torch.autograd.graph.increment_version([p.version_probe for p in param_states])

    def is_stock_adam_in_part(self) -> bool:
        is_plain = self.closure is None and self.optimizer._wrapped_step is None
        has_fp32 = any(p.bucket.dtype == torch.float32 for p in self.groups)
        return is_plain and has_fp32 and adam.applies(self.optimizer, self.optimizer._unprepared, ())

    def run_adam_by_dtype(self) -> None:
        """The fused update takes the fp32 masters, and Adam's own code the rest."""
        self._fuse([p for p in self.with_grads if p.bucket.dtype == torch.float32])
        rest = [p.outer for p in self.groups if p.bucket.dtype != torch.float32]
        with _holding_only(self.optimizer, [*rest, *self.ignored]):
            self.run_optimizers_own_code()

    def is_stock_muon(self) -> bool:
        is_plain = self.closure is None and self.optimizer._wrapped_step is None and not self.ignored
        return is_plain and muon.applies(self.optimizer, self.optimizer._unprepared, self.with_grads)

    def run_muon(self) -> None:
        """Each matrix goes to one rank, which orthogonalises it and sends the others their parts."""
        with _compat.no_torch_function(), torch.no_grad():
            muon.update(self.optimizer, {p: self.groups[p] for p in self.with_grads}, STEPPING)
            torch.autograd.graph.increment_version([p.version_probe for p in self.with_grads])

    def run_optimizers_own_code(self) -> None:
        """Any optimizer works on sharded tensors within a region. See Note [SPMD regions]."""
        state.shard(self.optimizer)
        closure = None if self.closure is None else self._run_closure
        with refusals.naming_extensions(self.optimizer):
            result = own_step(self.optimizer, closure, self.args, self.kwargs)
        if not _calls_closure_once(self.optimizer):
            self.loss = result
        state.shard(self.optimizer)
        self._leave_region()

    def _run_closure(self) -> Any:
        """The closure runs forward and backward, in which ranks may differ. So the region ends, and starts again."""
        assert self.closure is not None
        self._leave_region()
        self._transition(StepState.IN_CLOSURE)
        with signals.allowed():
            self.loss = self.closure()
        self._transition(StepState.AGREEING)
        self._enter_region(grads_are_ready=True)
        return self.loss

    def _leave_region(self) -> None:
        """Check that all ranks made the same edits, and all-gather the buckets that those changed."""
        region = self._region
        assert region is not None
        if self.context.mesh.shard_size > 1:  # first, or ranks that differ would launch different all-gathers
            self.context.session.vote(f"the end of {STEPPING}", region.digest.vote()).check(STEPPING)
        with torch.no_grad():
            for bucket in sorted(region.changed, key=lambda bucket: bucket.serial):  # ranks may edit in any order
                bucket.refresh_all(is_an_update=True)
        self._region = None  # only now, since the weights are spoiled if the ranks differed
        self._open.close()


class Update(NamedTuple):
    """One way to change the masters. `run` is called within a region, and must all-gather what it changes."""

    applies: Callable[[Step], bool]
    run: Callable[[Step], None]


UPDATES = [
    Update(Step.is_stock_adam, Step.run_fused_adam),
    Update(Step.is_stock_adam_in_part, Step.run_adam_by_dtype),
    Update(Step.is_stock_muon, Step.run_muon),
    Update(lambda step: True, Step.run_optimizers_own_code),
]


@contextlib.contextmanager
def _holding_only(optimizer: Optimizer, params: Sequence[torch.Tensor]) -> Iterator[None]:
    wanted = set(params)
    with contextlib.ExitStack() as undo:
        for group in optimizer.param_groups:
            undo.callback(group.__setitem__, "params", group["params"])
            group["params"] = [param for param in group["params"] if param in wanted]
        yield


def own_step(optimizer: PreparedOptimizer, closure: Closure | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    step = optimizer._wrapped_step or functools.partial(_compat.unhooked_step(optimizer._unprepared), optimizer)
    if closure is None:
        return step(*args, **kwargs)  # it may take no closure
    return step(closure, *args, **kwargs)


def _calls_closure_once(optimizer: PreparedOptimizer) -> bool:
    """torch's optimizers call it once, before all else. So we can call it for them, before the ranks agree."""
    cls = optimizer._unprepared
    return cls.__module__.startswith(("torch.optim.", "zeroshard.")) and not issubclass(cls, LBFGS)


def _digest_settings(optimizer: Optimizer) -> list[float] | None:
    """Of their logarithms, so that a tiny learning rate counts as much as a beta."""
    settings = [value for group in optimizer.param_groups for key, value in group.items() if key != "params"]
    numbers = [leaf for leaf in _compat.tree_leaves(settings) if _is_number(leaf) and leaf != 0]
    return Digest(math.log(abs(number)) for number in numbers).vote().numbers


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (type(value) is torch.Tensor and value.is_cpu and value.numel() == 1)
