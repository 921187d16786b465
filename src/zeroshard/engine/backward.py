"""Backward: take each gradient from autograd, and at the end have the ranks agree and finish averaging."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence

import torch

from zeroshard import _compat, scaler
from zeroshard.comm.control.meetings import PassKind
from zeroshard.comm.control.session import Session
from zeroshard.engine.agreed_order import AgreedOrder
from zeroshard.engine.backward_pass import BackwardPass, BackwardState
from zeroshard.engine.cache import WeightCaches
from zeroshard.engine.param import ParamState
from zeroshard.engine.reducer import BACKWARD, Reducer
from zeroshard.engine.reports import Reports
from zeroshard.engine.schedule import Scheduler
from zeroshard.engine.special import grad_hooks
from zeroshard.process.streams import refuse_graph_capture
from zeroshard.tensor.digest import DeviceNumbers, DigestVote

Grads = tuple[torch.Tensor | None, ...]
_NO_CHANGE = contextlib.nullcontext()


class Backward:
    """The backward passes of one process group. A pass may reach several of its models, and ends once for all.

    Every rank runs each backward pass outside `no_sync`. On an accelerator, autograd's thread makes these calls.
    """

    def __init__(self, session: Session, device_numbers: DeviceNumbers, caches: WeightCaches) -> None:
        self.schedulers: weakref.WeakValueDictionary[int, Scheduler] = weakref.WeakValueDictionary()  # by model
        self.running = BackwardPass(session, self.finish, self._finish_if_raised)
        self.agreed_order = AgreedOrder(session, self.running, caches)
        self.before_next_pass: set[Callable[[], None]] = set()  # each is called once, at the first gradient
        self._session = session
        self._device_numbers = device_numbers
        self._caches = caches

    def hook_for(self, scheduler: Scheduler, p: ParamState) -> Callable[[Grads], Grads | None]:
        """Return the hook for a parameter's accumulation node.

        It refers to nothing strongly, since Python cannot collect a cycle that runs through autograd's graph.
        """
        return functools.partial(on_gradient, weakref.ref(self), weakref.ref(scheduler), p.index)

    def on_first_gradient(self, reducer: Reducer) -> None:
        """Add a model to the running pass at its first gradient. Under no_sync() this runs for every gradient."""
        running = self.running
        begins_pass = reducer.is_syncing and running.callback() is None
        if begins_pass:
            refuse_graph_capture(reducer.context.device, "a backward pass")
            self._session.refuse_forks("a backward pass")
            if running.state is BackwardState.RUNNING:  # an earlier pass has raised
                self._finish_raised()
        while self.before_next_pass:
            self.before_next_pass.pop()()
        for on_first_gradient in reducer.extensions.on_first_gradient:
            on_first_gradient(begins_pass)

        if not reducer.is_syncing:
            for before_backward in reducer.extensions.before_backward:
                before_backward()
            return
        with self._session.uninterrupted(BACKWARD):
            if self._caches.in_use:
                self._caches.release()
            running.include(reducer)
            running.with_gradients.add(reducer.serial)

    def finish(self, run_hooks: bool = True) -> None:
        """End the pass. Every rank calls this, and it blocks until `param.grad` is the average on each.

        See Note [Order of reductions].

        1. The buckets that are still to go in the order of reductions are sent.
        2. Each reducer reports what this rank used and what it still holds. The ranks agree, and merge their reports.
        3. A second round sends what any rank still holds.
        4. Each reducer waits for its sums and sets `param.grad`, and its scheduler learns the next pass's order.
        """
        session = self._session
        running = self.running
        with session.uninterrupted(BACKWARD), _compat.no_torch_function(), torch.no_grad(), _compat.unobserved():
            completed = running.state is BackwardState.RUNNING
            running.transition(BackwardState.IDLE)

            reached = running.reached
            running.is_flushing = True
            try:
                for serial in list(reached):
                    self.schedulers[serial].flush_reductions()
                self.agreed_order.end()  # which may reach more models, for the other ranks' sake
            finally:
                running.is_flushing = False
                running.reached = {}

            # Ranks compare this text, so a rank whose pass has raised, or has another scale, is named.
            operation = BACKWARD
            if running.loss_scale != 1:
                operation += f" with a loss scale of {running.loss_scale:g}"
            if not completed:
                operation += ", which raised an error"
            by_model = {str(serial): reducer.report() for serial, reducer in reached.items()}
            with session.mutation(operation, Reports(by_model, self._device_numbers.vote().numbers)) as merged:
                used = self._conclude(merged, reached, completed)

            self._device_numbers.check(DigestVote(merged.numbers))
            if completed and any(had_grad is None for _, had_grad, *_ in merged.by_model.values()):
                raise session.fail(
                    "Before this backward pass, some ranks had cleared gradients that others had kept. "
                    "Call zero_grad() at the same points on every rank."
                )
            with_hooks = [p for p in used if _compat.accumulation_hooks(p.param)]
        if run_hooks and with_hooks:
            grad_hooks.run_accumulation_hooks(with_hooks)

    def _conclude(self, merged: Reports, reached: dict[int, Reducer], completed: bool) -> list[ParamState]:
        """Run steps 3 and 4 of `finish`, for each model that any rank has reached. Return the used parameters."""
        models = []
        for serial, report in sorted((int(serial), report) for serial, report in merged.parsed().items()):
            if serial not in self.schedulers:
                raise self._session.fail(
                    f"Another rank trains a model that {self._session.name(self._session.rank)} has deleted. "
                    "Keep it on every rank."
                )
            models.append((self.schedulers[serial], report))

        # Every model sends before any waits, so that their second rounds overlap.
        for scheduler, report in models:
            if scheduler.reducer.serial not in reached:  # only other ranks' passes reached it, so this one sends zeros
                scheduler.reducer.begin(self.running.loss_scale)
            scheduler.reducer.second_round(scheduler.order.reductions, report)
        used = []
        for scheduler, report in models:
            with torch.enable_grad():
                used += scheduler.reducer.conclude(report, completed)
            if completed:
                scheduler.learn_reductions(report)
            scheduler.learn_uses(PassKind.FORWARD)
            for after_backward in scheduler.reducer.extensions.after_backward:
                after_backward()
        return used

    def average_local(self, reducers: Sequence[Reducer], loss_scale: float | None = None) -> None:
        """Average the gradients that are still each rank's own, as a pass that adds none. Every rank calls this."""
        # Partial averages may travel in fp16, so they need the scale that they were made under.
        loss_scale = loss_scale or next(filter(None, map(Reducer.scale_of_partial_grads, reducers)), 1.0)
        self.running.begin(loss_scale, only_averages=True)
        self._caches.release()
        with contextlib.ExitStack() as undo:
            for reducer in reducers:
                undo.callback(setattr, reducer, "is_accumulating", reducer.is_accumulating)
                reducer.is_accumulating = False
                self.running.include(reducer)
            self.finish(run_hooks=False)

    def _finish_if_raised(self) -> None:
        """Send what a pass still owes the other ranks, if the training thread is past it and it has not ended."""
        self.agreed_order.end_if_raised()
        if self.running.state is BackwardState.RUNNING and not _compat.in_backward():
            self._finish_raised()

    def _finish_raised(self) -> None:
        with self._session.uninterrupted(BACKWARD):
            self.running.transition(BackwardState.FAILED)
            self.finish()


def on_gradient(
    backward_reference: weakref.ref[Backward], scheduler_reference: weakref.ref[Scheduler], index: int, grads: Grads
) -> Grads | None:
    """Take a parameter's gradient from autograd, and send the buckets whose turn has come. That may block.

    This is the hook on each parameter's accumulation node. Autograd gets no gradient back, so it leaves `.grad` to us.
    """
    backward = backward_reference()
    scheduler = scheduler_reference()
    if backward is None or scheduler is None:
        return None
    reducer = scheduler.reducer
    running = backward.running
    p = reducer.param_states[index]

    no_grad = torch.no_grad() if torch.is_grad_enabled() else _NO_CHANGE  # as with create_graph=True
    with _compat.no_torch_function(), no_grad, _compat.unobserved():
        grad = grads[0] if p.param.requires_grad else None
        if grad is not None and _compat.is_zero_tensor(grad):
            grad = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
        if _compat.accumulation_hooks(p.param):
            grad_hooks.adapt_accumulation_hooks(p, reducer.is_syncing)
        if not reducer.is_syncing or reducer.serial not in running.with_gradients or running.callback() is None:
            backward.on_first_gradient(reducer)

        if reducer.is_syncing:
            complete = reducer.add(p, grad)
            if complete is not None:
                scheduler.on_complete(complete)
        elif grad is not None:
            reducer.add_local(p, grad, scaler.backward_scale())
    return (None,)
