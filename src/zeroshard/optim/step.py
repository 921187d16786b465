"""Update: the optimizer's step. The ranks agree, check for overflow, clip, update their shards, and all-gather."""

from __future__ import annotations

import contextlib
import copyreg
import enum
import functools
import math
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import LBFGS, Optimizer

from zeroshard import _compat, scaler, signals, states, stopping
from zeroshard.comm.control.votes import if_alike, union
from zeroshard.engine.engine import Engine
from zeroshard.engine.interop import unaveraged
from zeroshard.engine.interop.loss_scale import unscaling_other_leaves
from zeroshard.engine.param import GradState, ParamState, state_of
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.hardware import refuse_graph_capture
from zeroshard.optim import adam, muon, overflow, state, state_dicts
from zeroshard.optim.overflow import OverflowFlag
from zeroshard.optim.state import ParamGroup
from zeroshard.scaler import DynamicGradScaler
from zeroshard.tensor import norms
from zeroshard.tensor.context import SpmdRegion
from zeroshard.tensor.digest import Digest, DigestVote

STEPPING = "optimizer.step()"
_TOO_MANY_SKIPS = 50  # more than a loss scale needs to come down from 2**32
Closure = Callable[[], Any]


class _ByMark(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return hasattr(type(instance), "_unprepared")


class PreparedOptimizer(Optimizer, metaclass=_ByMark):
    """What a prepared optimizer adds to its own class, of which it stays an instance. See adoption.py."""

    _unprepared: type[Optimizer]
    _engines: list[Engine]  # keeps them alive
    _wrapped_step: Callable[..., Any] | None = None  # the user's own, from before `prepare`
    _skips_in_a_row = 0
    _has_scaled_a_loss = False
    _has_warned = False
    _skipped: bool | OverflowFlag = False

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step was skipped on every rank, because some rank had a non-finite gradient.

        On an accelerator, asking may block until the device has reached that step.
        """
        if isinstance(self._skipped, OverflowFlag):
            self.step_was_skipped = self._skipped.read()
        return self._skipped is True

    @step_was_skipped.setter
    def step_was_skipped(self, skipped: bool) -> None:
        self._skipped = skipped
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row == _TOO_MANY_SKIPS:
            warnings.warn(
                f"The last {_TOO_MANY_SKIPS} steps were all skipped, since a gradient was not finite in each, so the "
                "model is not training. Look for a NaN in the loss or the data, with torch.autograd.detect_anomaly().",
                ZeroshardWarning,
                stacklevel=2,
            )

    @property  # type: ignore[override]
    def state(self) -> Any:
        """Its counts of steps are right only once it is known whether the last step was skipped."""
        self.step_was_skipped  # noqa: B018
        return vars(self)["state"]

    @state.setter
    def state(self, value: Any) -> None:
        vars(self)["state"] = value

    @property
    def loss_scale(self) -> float:
        """What `backward` multiplies the loss by."""
        if isinstance(self._scaler, DynamicGradScaler):
            return self._scaler.get_scale()
        return float(self._scaler or 1)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """`loss.backward(**kwargs)` under the loss scale. The gradients that it leaves are the true ones."""
        if loss.numel() != 1:
            raise ZeroshardError("optimizer.backward() takes a scalar loss. Reduce it, or use backward_by_grad().")
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        self.backward_by_grad(wide, torch.ones_like(wide), **kwargs)

    def backward_by_grad(self, tensor: torch.Tensor, grad: torch.Tensor, **kwargs: Any) -> None:
        """`tensor.backward(grad, **kwargs)` under the loss scale. `grad` is a true gradient, not a scaled one."""
        self._has_scaled_a_loss = True
        scale = self.loss_scale
        with scaler.scaling_backward(scale):
            if scale == 1:
                torch.autograd.backward(tensor, grad, **kwargs)
            else:
                with unscaling_other_leaves(tensor, scale):
                    torch.autograd.backward(tensor, grad * scale, **kwargs)

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip this optimizer's gradients as `torch.nn.utils.clip_grad_norm_` does, and return their norm."""
        _refuse_to_clip(_ignored_params(self))
        return _clip(list(prepared_params(self)), float(max_norm), float(norm_type))

    @_compat.hooked_step
    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        """Every rank calls this. It blocks until all have come, but not for the all-gather of the new weights."""
        _compat.mark_stepped(self)
        if self._engines[0].context.region is not None:  # within the step of an optimizer that wraps this one
            return _own_step(self, closure, args, kwargs)
        with self._engines[0].context.session.uninterrupted(STEPPING):
            return self._step_all_ranks(closure, args, kwargs)

    def _step_all_ranks(self, closure: Closure | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.step_was_skipped  # noqa: B018 (settles the last step)
        step = Step(self, closure, args, kwargs)
        step.run()
        if step.flag is None:
            self.step_was_skipped = step.skipped
        else:
            self._skipped = step.flag
        if isinstance(self._scaler, DynamicGradScaler):
            self._warn_if_unscaled()
            overflowed = functools.partial(bool, step.skipped) if step.flag is None else step.flag.read
            self._scaler._observe(self, overflowed, self._engines[0].backward.passes)
        return step.loss

    @_compat.never_compiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._unprepared.zero_grad(self, *args, **kwargs)
        for engine in self._engines:
            engine.cleared.after_zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """With whole, plain tensors. One rank alone may call this, and it blocks."""
        return state_dicts.unsharded(self._unprepared.state_dict(self), self._engines[0].context)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank calls this, and it blocks."""
        context = self._engines[0].context
        own_load = functools.partial(self._unprepared.load_state_dict, self)
        if context.region is None:
            state_dicts.load(self, own_load, state_dict, context)
        else:  # within the step of an optimizer that wraps this one
            own_load(state_dict)

    @property
    def _scaler(self) -> DynamicGradScaler | float | None:
        return self._engines[0].scaler

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return False  # GradScaler asks. It must unscale before the step, which may clip.

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        pass

    def _warn_if_unscaled(self) -> None:
        if self._engines[0].autocast_dtype != torch.float16 or self._has_scaled_a_loss or self._has_warned:
            return
        self._has_warned = True
        if not _compat.in_method_of(torch.amp.GradScaler, DynamicGradScaler):
            warnings.warn(
                "In fp16, `loss.backward()` applies no loss scale, so small gradients become zero. "
                "Use `optimizer.backward(loss)` instead.",
                ZeroshardWarning,
                stacklevel=5,
            )

    def __reduce_ex__(self, protocol: object) -> Any:
        """A copy or a pickle is a plain optimizer."""
        return copyreg._reconstructor, (self._unprepared, object, None), self.__getstate__()  # type: ignore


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
    which_grads: int | None  # a checksum of which parameters have a gradient; None once two ranks differ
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
        self.ignored = _ignored_params(optimizer)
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
            _refuse_to_clip(self.ignored)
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
                update.run(self)
        except _Overflow:
            self.skipped = True
        finally:
            self._open.close()
            self._transition(StepState.DONE)
        self.context.session.steps += 1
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
            _clip(list(self.groups), max_norm, 2.0)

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
        return _StepVote(has_local_grads, overflowed, zlib.crc32(bytes(has_grad)), settings, slowest, stopping.caught())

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
        with _compat.no_torch_function(), torch.no_grad():
            adam.update(self.optimizer, {p: self.groups[p] for p in self.with_grads}, self.flag)
            torch.autograd.graph.increment_version([p.version_probe for p in self.with_grads])
        if self.ignored:
            with _holding_only(self.optimizer, self.ignored):
                _own_step(self.optimizer, None, self.args, self.kwargs)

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
        result = _own_step(self.optimizer, closure, self.args, self.kwargs)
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
        """All-gather the buckets that the optimizer's code changed, and check that all ranks used the same numbers."""
        region = self._region
        assert region is not None
        self._region = None
        with torch.no_grad():
            for bucket in region.changed:
                bucket.refresh_all(is_an_update=True)
        if self.context.mesh.shard_size > 1:
            self.context.session.vote(f"the end of {STEPPING}", region.digest.vote()).check(STEPPING)
        self._open.close()


class Update(NamedTuple):
    """One way to change the masters. `run` is called within a region, and must all-gather what it changes."""

    applies: Callable[[Step], bool]
    run: Callable[[Step], None]


UPDATES = [
    Update(Step.is_stock_adam, Step.run_fused_adam),
    Update(Step.is_stock_muon, Step.run_muon),
    Update(lambda step: True, Step.run_optimizers_own_code),
]


def prepared_params(optimizer: Optimizer) -> dict[ParamState, ParamGroup]:
    """The optimizer's parameters, each with its group. They must all be prepared on one process group."""
    groups = {}
    with _compat.no_torch_function():
        for number, group in enumerate(optimizer.param_groups):
            for param in group["params"]:
                p = state_of(param)
                if p is not None:
                    groups[p] = group
                elif param.requires_grad and not _is_ignored(optimizer, param):
                    raise ZeroshardError(
                        f"Group {number} of the optimizer has a parameter of shape {tuple(param.shape)} that is in no "
                        "prepared model, or is within zeroshard.gathered(). Put it in a module and prepare() that too, "
                        "name it in `ignore`, or give it an optimizer of its own."
                    )
    if len({engine.context.session for engine in {p.engine for p in groups}}) != 1:
        raise ZeroshardError(
            "The optimizer's parameters must be prepared on one process group. Use one for each group."
        )
    return groups


def _is_ignored(optimizer: Any, param: torch.Tensor) -> bool:
    return any(param in engine.ignored for engine in optimizer._engines)


def _ignored_params(optimizer: PreparedOptimizer) -> list[torch.Tensor]:
    """Those of the optimizer's that train as each rank's own."""
    if not any(engine.ignored for engine in optimizer._engines):
        return []
    params = (param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if _is_ignored(optimizer, param) and param.requires_grad]


def _refuse_to_clip(ignored: Sequence[torch.Tensor]) -> None:
    if ignored:
        raise ZeroshardError(
            "The optimizer has ignored parameters, whose gradients differ by rank, so each rank would clip the shared "
            "ones by its own factor. Clip the two sets apart with clip_grad_norm_, or give them an optimizer each."
        )


@contextlib.contextmanager
def _holding_only(optimizer: Optimizer, params: Sequence[torch.Tensor]) -> Iterator[None]:
    wanted = set(params)
    with contextlib.ExitStack() as undo:
        for group in optimizer.param_groups:
            undo.callback(group.__setitem__, "params", group["params"])
            group["params"] = [param for param in group["params"] if param in wanted]
        yield


def _own_step(
    optimizer: PreparedOptimizer, closure: Closure | None, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    step = optimizer._wrapped_step or functools.partial(_compat.unhooked_step(optimizer._unprepared), optimizer)
    if closure is None:
        return step(*args, **kwargs)  # it may take no closure
    return step(closure, *args, **kwargs)


def _calls_closure_once(optimizer: PreparedOptimizer) -> bool:
    """torch's optimizers call it once, before all else. So we can call it for them, before the ranks agree."""
    cls = optimizer._unprepared
    return cls.__module__.startswith(("torch.optim.", "zeroshard.")) and not issubclass(cls, LBFGS)


def _clip(param_states: Sequence[ParamState], max_norm: float, order: float) -> torch.Tensor:
    with _compat.no_torch_function(), torch.no_grad():
        unaveraged.average(param_states)
        grads = [grad for p in param_states if (grad := _compat.grad_of(p.param)) is not None]
        total = norms.total_norm(grads, order, param_states[0].bucket.context).float()
        if grads:
            torch._foreach_mul_(grads, torch.clamp(max_norm / (total + 1e-6), max=1.0))
    return total


def _digest_settings(optimizer: Optimizer) -> list[float] | None:
    """Of their logarithms, so that a tiny learning rate counts as much as a beta."""
    settings = [value for group in optimizer.param_groups for key, value in group.items() if key != "params"]
    numbers = [leaf for leaf in _compat.tree_leaves(settings) if _is_number(leaf) and leaf != 0]
    return Digest(math.log(abs(number)) for number in numbers).vote().numbers


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (type(value) is torch.Tensor and value.is_cpu and value.numel() == 1)
