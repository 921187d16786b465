"""Backward: take each gradient from autograd, and at the end have the ranks agree and finish averaging."""

from __future__ import annotations

import contextlib
import enum
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from zeroshard import _compat, scaler
from zeroshard.comm.control.session import Session
from zeroshard.engine.cache import Keepers
from zeroshard.engine.param import ParamState
from zeroshard.engine.reducer import BACKWARD
from zeroshard.engine.reports import Reports
from zeroshard.engine.special import grad_hooks
from zeroshard.process import states
from zeroshard.process.hardware import refuse_graph_capture
from zeroshard.tensor.digest import DeviceNumbers, DigestVote

if TYPE_CHECKING:
    from zeroshard.engine.engine import Engine

_NO_CHANGE = contextlib.nullcontext()


class BackwardState(enum.Enum):
    IDLE = enum.auto()
    RUNNING = enum.auto()  # from the first gradient on
    FAILED = enum.auto()  # it raised. Autograd does not tell us, so the next thing that the rank does finds out


_TRANSITIONS = {
    BackwardState.IDLE: (BackwardState.RUNNING,),
    BackwardState.RUNNING: (BackwardState.IDLE, BackwardState.FAILED),
    BackwardState.FAILED: (BackwardState.IDLE,),
}


class _EndOfPass:
    """Autograd's callback. Autograd holds the only strong reference, so it dies with a backward pass that raises."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward

    def __call__(self) -> None:
        if self._backward.end_of_pass() is self:
            self._backward.finish()


class Backward:
    """The running backward pass, across all the prepared models of a process group that it reaches.

    Every rank runs each backward pass outside `no_sync`. On an accelerator, autograd's thread makes these calls.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()  # by serial
        self.state = BackwardState.IDLE
        self.passes = 0
        self.end_of_pass: Callable[[], _EndOfPass | None] = lambda: None  # a weak reference
        self.before_next_pass: Callable[[], None] | None = None  # called once
        self._reached: dict[int, Engine] = {}
        self._checked: set[int] = set()  # the models among those that have brought a gradient
        self._loss_scale = 1.0
        self._flushing = False  # whether `finish` is sending what is left before its agreement
        session.call_before_agreeing(self._finish_if_failed)

    def _transition(self, state: BackwardState) -> None:
        self.state = states.transition("backward", self.state, state, _TRANSITIONS)

    @staticmethod
    def on_gradient(reference: weakref.ref[ParamState], grads: tuple[torch.Tensor | None, ...]) -> tuple[None] | None:
        """The hook on each parameter's accumulation node. Autograd gets no gradient back, so it leaves `.grad` to us.

        It may block, to bound the memory of the reductions in flight.
        """
        p = reference()
        if p is None:
            return None
        engine = p.engine
        backward = engine.backward
        no_grad = torch.no_grad() if torch.is_grad_enabled() else _NO_CHANGE
        with _compat.no_torch_function(), no_grad, _compat.unobserved():
            grad = grads[0] if p.param.requires_grad else None
            if grad is not None and _compat.is_zero_tensor(grad):
                grad = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
            if _compat.accumulation_hooks(p.param):
                grad_hooks.adapt_accumulation_hooks(p)
            if not engine.syncing or engine.serial not in backward._checked or backward.end_of_pass() is None:
                backward._on_first_gradient(engine)
            if engine.syncing:
                engine.reducer.add(p, grad)
            elif grad is not None:
                engine.reducer.add_local(p, grad, scaler.backward_scale())
        return (None,)

    def _on_first_gradient(self, engine: Engine) -> None:
        """Of this model in this pass. Under no_sync(), where there is no pass to join, any gradient may be."""
        engine.check_parameters()
        engine.before_backward()
        if self.before_next_pass is not None:
            self.before_next_pass()
            self.before_next_pass = None
        if engine.syncing:
            with self.session.uninterrupted(BACKWARD):
                self._join(engine)
                self._checked.add(engine.serial)
        if engine.timer.backward_began is None:
            engine.timer.begin_backward()

    def _join(self, engine: Engine) -> None:
        """Make the model part of the running pass, which this begins if there is none."""
        if self.end_of_pass() is None:
            refuse_graph_capture(engine.context.device, "a backward pass")
            self.session.refuse_forks("a backward pass")
            if self.state is BackwardState.RUNNING:
                self._finish_failed()
            if self.session.join is not None:
                self.session.join.before_backward(scaler.backward_scale())
            self._begin(scaler.backward_scale())
            callback = _EndOfPass(self)
            self.end_of_pass = weakref.ref(callback)
            _compat.after_backward(callback)
        self._reach(engine)

    def _begin(self, loss_scale: float) -> None:
        self._transition(BackwardState.RUNNING)
        self.session.shared(Keepers).release()
        self.passes += 1
        self._loss_scale = loss_scale
        self._checked = set()

    def include(self, engine: Engine) -> None:
        """Other ranks reduce this model's gradients, so this rank's pass must too, though it has brought none yet."""
        if self.state is BackwardState.IDLE and not self._flushing:
            if _compat.in_backward():
                self._join(engine)
            else:  # the pass has raised
                self._begin(scaler.backward_scale())
        self._reach(engine)

    def _reach(self, engine: Engine) -> None:
        if engine.serial not in self._reached:
            self._reached[engine.serial] = engine
            engine.before_backward()
            engine.reducer.begin(self._loss_scale)

    def finish(self, run_hooks: bool = True) -> None:
        """End the pass. Every rank calls this, and it blocks until `param.grad` is the average on each.

        Each reducer gets four calls, in this order. See Note [Reduction order].

        1. `flush` sends the buckets that are still to go in the agreed order.
        2. `report` says what this rank used and what it still holds. The ranks then agree, and merge their reports.
        3. `second_round` sends what any rank still holds.
        4. `conclude` waits for the sums, sets `param.grad`, and learns the order for the next pass.
        """
        with self.session.uninterrupted(BACKWARD):
            with_hooks = self._finish()
        if run_hooks and with_hooks:
            grad_hooks.run_accumulation_hooks(with_hooks)

    def _finish(self) -> list[ParamState]:
        """Returns the parameters whose accumulation hooks are due."""
        completed = self.state is BackwardState.RUNNING
        self.end_of_pass = lambda: None
        self._transition(BackwardState.IDLE)

        used: list[ParamState] = []
        with _compat.no_torch_function(), torch.no_grad(), _compat.unobserved():
            reached = self._flush()
            numbers = self.session.shared(DeviceNumbers)
            by_model = {str(serial): engine.reducer.report() for serial, engine in reached.items()}
            own = Reports(by_model, numbers.vote().numbers)
            with self.session.mutation(self._operation(completed), own) as merged:
                reports = {int(serial): report for serial, report in merged.parsed().items()}
                engines = [self._engine(serial) for serial in sorted(reports)]
                for engine in engines:
                    if engine.serial not in reached:  # only other ranks' passes reached it, so this one sends zeros
                        engine.before_backward()
                        engine.reducer.begin(self._loss_scale)
                    engine.reducer.second_round(reports[engine.serial])
                for engine in engines:
                    with torch.enable_grad():
                        used += engine.reducer.conclude(reports[engine.serial], completed)
                    engine.after_backward()
            numbers.check(DigestVote(merged.numbers))
            if completed and any(report.had_grad is None for report in reports.values()):
                raise self.session.fail(
                    "Before this backward pass, some ranks had cleared gradients that others had kept. "
                    "Call zero_grad() at the same points on every rank."
                )
            return [p for p in used if _compat.accumulation_hooks(p.param)]

    def _flush(self) -> dict[int, Engine]:
        """Returns the models that the pass has reached."""
        reached = self._reached
        self._flushing = True
        try:
            for engine in list(reached.values()):
                engine.reducer.flush()
            self.session.end_pass()
        finally:
            self._flushing = False
            self._reached = {}
        return reached

    def _operation(self, completed: bool) -> str:
        operation = BACKWARD
        if self._loss_scale != 1:
            operation += f" with a loss scale of {self._loss_scale:g}"
        if not completed:
            operation += ", which raised an error"
        return operation

    def _engine(self, serial: int) -> Engine:
        if serial not in self.engines:
            raise self.session.fail(
                f"Another rank trains a model that {self.session.name(self.session.rank)} has deleted. "
                "Keep it on every rank."
            )
        return self.engines[serial]

    def average_local(self, engines: list[Engine], loss_scale: float = 1.0) -> None:
        """Average the gradients that are still each rank's own, as a pass that adds none. See `finish`."""
        self._begin(loss_scale)
        for engine in engines:
            self._reach(engine)
        self.finish(run_hooks=False)

    def _finish_if_failed(self) -> None:
        """A pass that is still running, though the training thread is past it, has raised."""
        if self.state is not BackwardState.RUNNING:
            return
        if not _compat.in_backward() and self.session.on_the_loops_thread():
            self._finish_failed()

    def _finish_failed(self) -> None:
        with self.session.uninterrupted(BACKWARD):
            self._transition(BackwardState.FAILED)
            self.finish()
