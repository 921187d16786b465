"""Update: the optimizer's step. The ranks agree, check for overflow, clip, update their shards, and all-gather."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch.optim import LBFGS, Optimizer

from zeroshard import _compat
from zeroshard.comm.control.votes import if_alike, union
from zeroshard.engine.engine import engine_for
from zeroshard.engine.param import UNAVERAGED, GradState, ParamState
from zeroshard.errors import ZeroshardError
from zeroshard.optim import adam, muon, overflow, refusals, state
from zeroshard.optim.overflow import OverflowFlag
from zeroshard.optim.params import AdoptedOptimizer, clip, ignored_params, prepared_params, refuse_to_clip
from zeroshard.process import signals, states, stopping
from zeroshard.process.streams import refuse_graph_capture
from zeroshard.tensor.context import SpmdRegion
from zeroshard.tensor.digest import Digest, DigestVote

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
    wants_to_rearrange: bool  # an extension on any rank
    which_grads: int | None  # a hash of which parameters have a gradient; None once two ranks differ
    settings: list[float] | None  # a digest of the learning rates and so on; None once two ranks differ
    slowest: list[float]  # the most seconds that a rank has worked since the last step, and that rank
    signals: list[int]  # that a StopSignal has caught on any rank

    def merge(self, other: _StepVote) -> _StepVote:
        return _StepVote(
            self.has_local_grads or other.has_local_grads,
            self.overflowed or other.overflowed,
            self.wants_to_rearrange or other.wants_to_rearrange,
            if_alike(self.which_grads, other.which_grads),
            DigestVote(self.settings).merge(DigestVote(other.settings)).numbers,
            max(self.slowest, other.slowest),
            sorted({*self.signals, *other.signals}),
        )


class _Overflow(Exception):
    """Skips the step. It is an exception, since it may have to leave the optimizer's own code from a closure."""


def run_step(optimizer: AdoptedOptimizer, closure: Closure | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Step:
    """Make one call of `optimizer.step()`, and return its record. Every rank calls this, on its training thread."""
    first = optimizer._engines[0]
    refuse_graph_capture(first.context.device, STEPPING)
    if _compat.in_autograd_node() and first.reducer.is_syncing:
        raise ZeroshardError(
            f"{STEPPING} was called within backward, before the ranks have averaged the gradients. Step "
            "afterwards, or from a register_post_accumulate_grad_hook, which runs once they have."
        )
    loss = None
    if closure is not None and _calls_closure_once(optimizer):
        with torch.enable_grad(), signals.allowed():
            loss = closure()
        closure = None
    # Once each, since one extension may serve several of the models.
    for before_step in dict.fromkeys(call for engine in optimizer._engines for call in engine.extensions.before_step):
        before_step(optimizer)

    step = Step(optimizer, closure, args, kwargs)
    step.loss = loss
    step.run()
    return step


class Step:
    """One step of an optimizer, from the ranks' agreement to the all-gathers of the new weights."""

    def __init__(
        self, optimizer: AdoptedOptimizer, closure: Closure | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """Find the optimizer's parameters, and refuse what cannot be stepped. The optimizer will call the `closure`."""
        self.optimizer = optimizer
        self.closure = closure
        self.args = args
        self.kwargs = kwargs
        self.groups = prepared_params(optimizer)
        self.engines = list(dict.fromkeys(map(engine_for, self.groups)))
        self.context = self.engines[0].context
        self.ignored: list[torch.Tensor] = []
        if any(engine.ignored for engine in optimizer._engines):
            self.ignored = ignored_params(optimizer)

        buckets = {p.bucket for p in self.groups}
        is_mixed = any(engine.autocast_dtype is not None for engine in self.engines)
        if is_mixed and any(bucket.dtype.itemsize == 2 for bucket in buckets):
            refusals.refuse_without_masters(self.groups)
        if self.ignored and self.engines[0].config.max_grad_norm is not None:
            refuse_to_clip(self.ignored)
        if any(bucket.is_compact for bucket in buckets):
            adam.refuse_others(optimizer, optimizer._unprepared)

        self.state = StepState.AGREEING
        self.with_grads: list[ParamState] = []
        self.loss: Any = None  # what `step` returns
        self.skipped = False
        self.flag: OverflowFlag | None = None  # in place of `skipped`, if the accelerator decides
        self._checks_overflow = any(e.autocast_dtype is not None or e.scaler is not None for e in optimizer._engines)
        # Our own updates may replace the optimizer's code only if that would do nothing more.
        self._is_plain = closure is None and optimizer._wrapped_step is None
        self._is_adam = self._is_plain and adam.applies(optimizer, optimizer._unprepared)
        self._device_decides = False
        self._open = contextlib.ExitStack()  # the mutation and the region
        self._region: SpmdRegion | None = None
        self._slowest_rank = 0

    def run(self) -> None:
        """Agree, check for overflow, clip and update."""
        session = self.context.session
        began = time.perf_counter()
        try:
            self._agree_and_clip(grads_are_ready=self.closure is None)
            self._update()
        except _Overflow:
            self.skipped = True
        finally:
            self._open.close()
            self.state = states.transition("step", self.state, StepState.DONE, _TRANSITIONS)

        session.steps += 1
        for engine in self.engines:
            for after_step in engine.extensions.after_step:
                after_step(self.optimizer, self.with_grads, None if self.flag is None else self.flag.read)
            engine.timer.end_step(time.perf_counter() - began, self._slowest_rank)
        for p in self.groups:
            p.bound_since_step = False

    # Agreeing

    def _agree_and_clip(self, grads_are_ready: bool) -> None:
        """Agree to step, and clip. Raise _Overflow on every rank if any has a gradient that is not finite."""
        session = self.context.session
        group = self.engines[0].group
        for engine in self.engines:
            engine.forward.unbind_for_step()
        if group.caches.in_use:
            group.caches.release()
        if group.tensors.copies.entries:  # the user may have edited the weights through a state dict
            group.tensors.copies.settle()

        has_rearranged = False
        while True:
            session.finish_pending()  # a backward pass that has raised changes what this rank has to report
            with _compat.no_torch_function():
                own = self._vote(grads_are_ready)
            vote = self._open.enter_context(session.mutation(STEPPING, own))
            if vote.has_local_grads:  # of some rank's own, as after no_sync(). Average those, and then agree again
                self._open.close()
                group.backward.average_local([engine.reducer for engine in self.engines])
            elif vote.wants_to_rearrange and not has_rearranged:
                self._open.close()
                for engine in self.engines:
                    for rearrange in engine.extensions.rearrange:
                        rearrange(self.optimizer)
                has_rearranged = True
            else:
                break

        self._slowest_rank = int(vote.slowest[1])
        if stopping.listening:
            stopping.agree(self.context.agree_across_the_model(STEPPING, vote.signals, union))
        for bucket in {p.bucket for p in self.with_grads}:
            bucket.before_edit()
        with session.failing_together(STEPPING):
            for engine in self.engines:
                engine.context.tiers.rebalance()
        DigestVote(vote.settings).check(f"{STEPPING} (its learning rates and other settings)")
        if vote.which_grads is None:
            raise ZeroshardError("Some ranks cleared gradients that others kept. Call zero_grad() alike on every rank.")
        self._region = self._open.enter_context(self.context.spmd_region(STEPPING))
        self.state = states.transition("step", self.state, StepState.IN_REGION, _TRANSITIONS)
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

    def _vote(self, grads_are_ready: bool) -> _StepVote:
        """Say where this rank's gradients stand, and with which settings it is about to step."""
        grad_states = [p.grad_state() for p in self.groups]
        has_grad = [each is not GradState.NONE for each in grad_states]
        self.with_grads = [p for p, has in zip(self.groups, has_grad, strict=True) if has]
        has_local_grads = any(each in grad_states for each in UNAVERAGED)

        overflowed = self._device_decides = False
        if grads_are_ready and self._checks_overflow and not has_local_grads:
            # Only the fused update can skip itself on the device. Any other needs the answer on the host.
            is_fused = self._is_adam and all(p.bucket.dtype == torch.float32 for p in self.with_grads)
            if is_fused and not self.ignored and overflow.can_stay_on_device(self.with_grads):
                self._device_decides = True
            else:
                overflowed = overflow.overflowed(self.with_grads) or overflow.in_plain(self.ignored)

        session = self.context.session
        slowest = [round(self.engines[0].timer.seconds_at_work(), 6), session.world_ranks[session.rank]]
        which_grads = xxhash.xxh3_128_intdigest(bytes(has_grad))
        caught = stopping.caught() if stopping.listening else []
        rearranges = any(wants() for engine in self.engines for wants in engine.extensions.wants_to_rearrange)
        settings = _digest_settings(self.optimizer)
        return _StepVote(has_local_grads, overflowed, rearranges, which_grads, settings, slowest, caught)

    # Updating

    def _update(self) -> None:
        """Change the masters in the first way that fits the optimizer. Each way all-gathers what it has changed."""
        optimizer = self.optimizer
        with_grads = self.with_grads
        in_fp32 = [p for p in with_grads if p.bucket.dtype == torch.float32]
        try:
            for engine in self.engines:
                for before_update in engine.extensions.before_update:
                    before_update(optimizer, with_grads if self.closure is None else [])

            if self._is_adam and len(in_fp32) == len(with_grads):
                self._run_fused_adam(with_grads)
                if self.ignored:
                    with _holding_only(optimizer, self.ignored):
                        own_step(optimizer, None, self.args, self.kwargs)
            elif self._is_adam and any(p.bucket.dtype == torch.float32 for p in self.groups):
                self._run_fused_adam(in_fp32)  # and Adam's own code takes the rest
                rest = [p.outer for p in self.groups if p.bucket.dtype != torch.float32]
                with _holding_only(optimizer, [*rest, *self.ignored]):
                    self._run_optimizers_own_code()
            elif self._is_plain and not self.ignored and muon.applies(optimizer, optimizer._unprepared, with_grads):
                with _compat.no_torch_function(), torch.no_grad():
                    muon.update(optimizer, {p: self.groups[p] for p in with_grads}, STEPPING)
                    torch.autograd.graph.increment_version([p.version_probe for p in with_grads])
                    self._refresh(list(dict.fromkeys(p.bucket for p in with_grads)))
            else:
                self._run_optimizers_own_code()
        except _Overflow:
            raise
        except BaseException as error:
            if self._region is not None:  # the weights are half updated, and nobody may train on with those
                session = self.context.session
                session.death_behind(error, STEPPING)  # which would be the first failure
                session.fail(
                    f"{session.name(session.rank)} stopped halfway through {STEPPING}, so the weights are partly "
                    f"updated. Resume from a checkpoint. The cause: {type(error).__name__}: {error}"
                )
            raise

    def _run_fused_adam(self, param_states: list[ParamState]) -> None:
        """Update in one pass over each shard. Any all-gather of new weights runs beside the next bucket's update."""
        with _compat.no_torch_function(), torch.no_grad():
            for bucket in adam.update(self.optimizer, {p: self.groups[p] for p in param_states}, self.flag):
                bucket.after_update()
                self.engines[0].group.agreed_order.after_update(bucket)
            torch.autograd.graph.increment_version([p.version_probe for p in param_states])

    def _refresh(self, buckets: Sequence[Any]) -> None:
        """Start the all-gathers of buckets whose masters another update has written."""
        for bucket in buckets:
            bucket.refresh_all(is_an_update=True)
            self.engines[0].group.agreed_order.after_update(bucket)

    def _run_optimizers_own_code(self) -> None:
        """Run the optimizer's own `step` on sharded tensors. See Note [SPMD regions]."""
        state.shard(self.optimizer)
        closure = None if self.closure is None else self._run_closure
        with refusals.naming_extensions(self.optimizer):
            result = own_step(self.optimizer, closure, self.args, self.kwargs)
        if not _calls_closure_once(self.optimizer):
            self.loss = result
        state.shard(self.optimizer)
        self._leave_region()

    def _run_closure(self) -> Any:
        """Run the closure outside the region, since ranks may differ in its forward and backward."""
        assert self.closure is not None
        self._leave_region()
        self.state = states.transition("step", self.state, StepState.IN_CLOSURE, _TRANSITIONS)
        with signals.allowed():
            self.loss = self.closure()
        self.state = states.transition("step", self.state, StepState.AGREEING, _TRANSITIONS)
        self._agree_and_clip(grads_are_ready=True)
        return self.loss

    def _leave_region(self) -> None:
        """Check that all ranks made the same edits, and all-gather the buckets that those changed."""
        region = self._region
        assert region is not None
        if self.context.mesh.shard_size > 1:  # first, or ranks that differ would launch different all-gathers
            self.context.session.vote(f"the end of {STEPPING}", region.digest.vote()).check(STEPPING)
        with torch.no_grad():
            self._refresh(sorted(region.changed, key=lambda bucket: bucket.serial))  # ranks may edit in any order
        self._region = None  # only now, since the weights are wrong if the ranks differed
        self._open.close()


@contextlib.contextmanager
def _holding_only(optimizer: Optimizer, params: Sequence[torch.Tensor]) -> Iterator[None]:
    """Hide the optimizer's other parameters from it, within the block."""
    wanted = set(params)
    with contextlib.ExitStack() as undo:
        for group in optimizer.param_groups:
            undo.callback(group.__setitem__, "params", group["params"])
            group["params"] = [param for param in group["params"] if param in wanted]
        yield


def own_step(optimizer: AdoptedOptimizer, closure: Closure | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call the `step` that the optimizer had before it was adopted, without its hooks."""
    step = optimizer._wrapped_step or functools.partial(_compat.unhooked_step(optimizer._unprepared), optimizer)
    if closure is None:
        return step(*args, **kwargs)  # it may take no closure
    return step(closure, *args, **kwargs)


def _calls_closure_once(optimizer: AdoptedOptimizer) -> bool:
    """Say whether the optimizer calls its closure once and first, as torch's do. If so, we call it beforehand."""
    cls = optimizer._unprepared
    return cls.__module__.startswith(("torch.optim.", "zeroshard.")) and not issubclass(cls, LBFGS)


def _digest_settings(optimizer: Optimizer) -> list[float] | None:
    """Digest the logarithms of the optimizer's numbers, so that a tiny learning rate counts as much as a beta."""
    settings = [value for group in optimizer.param_groups for key, value in group.items() if key != "params"]
    logarithms = []
    for leaf in _compat.tree_leaves(settings):
        is_number = isinstance(leaf, int | float) or (type(leaf) is torch.Tensor and leaf.is_cpu and leaf.numel() == 1)
        if is_number and leaf != 0:
            logarithms.append(math.log(abs(leaf)))
    return Digest(logarithms).vote().numbers
