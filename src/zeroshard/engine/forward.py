"""Forward: before each unit runs, have the scheduler unshard its buckets, and give the modules views of them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.comm.control.meetings import PassKind
from zeroshard.engine import attachments, saved_weights
from zeroshard.engine.bucket import BucketState
from zeroshard.engine.extensions import Extensions
from zeroshard.engine.param import ParamState, state_of
from zeroshard.engine.schedule import Scheduler
from zeroshard.engine.views import BucketViews
from zeroshard.errors import ZeroshardError
from zeroshard.process.streams import refuse_graph_capture
from zeroshard.tensor.context import ShardContext


class Unit(NamedTuple):
    """A module whose call unshards the buckets of these parameters."""

    name: str
    module: nn.Module
    param_states: list[ParamState]
    views: list[BucketViews]  # one for each of those buckets
    is_root: bool  # whether it is the model itself


class _ThreadState(threading.local):
    """Other threads may evaluate while the loop trains. All share the bound views, and a mutation waits for them."""

    def __init__(self) -> None:
        self.running: list[Unit] = []  # outermost first
        # Each context stays entered until the unit at its depth returns. The outermost unit has depth 1.
        self.entered: list[tuple[int, AbstractContextManager[Any]]] = []


class ForwardHooks:
    """Binds a bucket's views when a unit first needs them. They stay until it is resharded or forward ends.

    So the work is done bucket by bucket, and entering one more small unit of a bound bucket costs next to nothing.
    One rank alone may run forward. The hooks run on the thread that calls the model, and block only for all-gathers.
    """

    def __init__(
        self, context: ShardContext, scheduler: Scheduler, units: Sequence[Unit], extensions: Extensions
    ) -> None:
        self.scheduler = scheduler
        self.views = scheduler.views
        self.units = units
        self.is_in_training_mode = False  # whether the outermost module of the latest pass was
        self.after_pass: list[Callable[[], None]] = []  # each is called once, when no thread is within the model
        self._context = context
        self._session = context.session
        self._extensions = extensions
        self._thread = _ThreadState()
        self._threads_running: set[int] = set()
        self._bound: dict[BucketViews, None] = {}
        self._latest: BucketViews | None = None

    @property
    def running(self) -> list[Unit]:
        """The units that this thread is within, outermost first."""
        return self._thread.running

    def install(self, undo: contextlib.ExitStack) -> None:
        """Hook the units' modules, until `undo` closes."""
        pre_forward = torch.compiler.disable(self.pre_forward)
        post_forward = torch.compiler.disable(self.post_forward)
        for unit in self.units:
            before = attachments.hook(functools.partial(pre_forward, unit))
            after = attachments.hook(functools.partial(post_forward, unit))
            undo.enter_context(unit.module.register_forward_pre_hook(before, prepend=True))
            undo.enter_context(unit.module.register_forward_hook(after, always_call=True))
            attachments.leave_hooks_out_of_copies(undo, unit.module)
        for owner in {attribute.owner for views in self.views.values() for attribute in views.attributes}:
            attachments.watch_parameters(undo, owner, self.invalidate)

    # Before a unit

    def pre_forward(self, unit: Unit, module: nn.Module, args: Sequence[object]) -> None:
        """Unshard the buckets of a unit that is about to compute, and bind their views."""
        running = self._thread.running
        if running and running[0] is unit:
            self._finish_interrupted(entering=unit)
        is_outermost = not running
        scheduler = self.scheduler
        with self._session.gate.lock:
            if is_outermost:
                if not _compat.in_backward():  # a checkpoint's replay belongs to the backward pass
                    self._begin_pass(unit)
                self._threads_running.add(threading.get_ident())
            running.append(unit)
            for views in unit.views:  # first, so that unsharding one of them cannot reshard another
                views.bucket.pins += 1

            for before_unit in self._extensions.before_unit:
                before_unit(args)
            if scheduler.cache.awaits_input and args and isinstance(args[0], torch.Tensor):
                scheduler.cache.fit_to(args[0])
            if _compat.profiling():
                self._enter(_compat.span("unit", unit.name), len(running))
            if is_outermost:
                for around_forward in self._extensions.around_forward:
                    self._enter(around_forward(), 1)
            # Autograd must not keep the weights that it saves, or resharding would free nothing. Only the innermost
            # hooks on saved tensors are called, so ours go on top again if the user has added some.
            if scheduler.reshards and (is_outermost or saved_weights.users_hooks_are_active()):
                self._enter(saved_weights.hooks_for(scheduler), len(running))

            for views in unit.views:
                if views is not self._latest or views.bucket.state is not BucketState.BOUND:
                    # A bucket of a quantised weight's parts has no parameters of its own, and is needed all the same.
                    self.bind(views, even_if_replaced=not views.param_states)

    def _begin_pass(self, unit: Unit) -> None:
        refuse_graph_capture(self._context.device, "a forward pass")
        if torch.jit.is_tracing():
            raise ZeroshardError(
                "torch.jit.trace would record the gathering of sharded weights. Trace a copy.deepcopy of the model."
            )
        session = self._session
        session.finish_pending()
        if session.on_the_loops_thread():
            copies = self._context.shared.copies
            if copies.entries:  # the user may have edited the weights through a state dict
                copies.settle()
            for before_forward in self._extensions.before_forward:
                before_forward(unit.module)
        else:
            self._enter(session.reading(), 1)  # the loop must not change the weights under this thread

        is_only_pass = not self._threads_running - {threading.get_ident()}
        if is_only_pass:
            self.is_in_training_mode = unit.module.training
        self.scheduler.begin_forward(PassKind.FORWARD if torch.is_grad_enabled() else PassKind.INFERENCE, is_only_pass)

    def _enter(self, context: AbstractContextManager[Any] | None, depth: int) -> None:
        """Enter a context, until the unit at this depth returns."""
        if context is not None:
            context.__enter__()
            self._thread.entered.append((depth, context))

    def bind(self, views: BucketViews, even_if_replaced: bool = False) -> None:
        """Unshard a bucket and bind its views. That is skipped if the modules hold none of its parameters now."""
        with self._session.gate.lock, _compat.unobserved():
            if views.bucket.state is BucketState.BOUND:
                self.scheduler.unshard(views.bucket)  # it only notes the use
            else:
                attributes = views.to_bind()
                if attributes or even_if_replaced:
                    unsharded = self.scheduler.unshard(views.bucket)
                    self._bound[views] = None
                    views.bind(attributes, unsharded)
            self._latest = views

    # After a unit

    def post_forward(self, unit: Unit, module: nn.Module, args: object, output: object) -> object:
        """Unpin the buckets of a unit that has returned or raised. The scheduler reshards them when it needs to."""
        running = self._thread.running
        depth = len(running)
        while depth and running[depth - 1] is not unit:  # those within it were interrupted, as by Ctrl-C
            depth -= 1
        if not depth:
            return None  # an earlier hook raised before `pre_forward` ran

        with self._session.gate.lock:
            self._leave_units(remaining=depth - 1)
            if running:
                return None
            is_last = not self._threads_running
            while is_last and self.after_pass:
                self.after_pass.pop()()
            if not _compat.in_backward():
                self.scheduler.end_forward(is_final=is_last and unit.is_root and not torch.is_grad_enabled())

        result = output
        for after_forward in self._extensions.after_forward:
            result = after_forward(result)
        return None if result is output else result

    def _leave_units(self, remaining: int) -> None:
        """Leave this thread's innermost units, until so many remain."""
        running = self._thread.running
        entered = self._thread.entered
        while len(running) > remaining:
            unit = running.pop()
            for views in unit.views:
                views.bucket.pins -= 1
        while entered and entered[-1][0] > remaining:
            entered.pop()[1].__exit__(None, None, None)
        if not remaining:
            self._threads_running.discard(threading.get_ident())
            self.unbind_if_idle()
        elif self.scheduler.reshards:
            # Ranks must agree on each edit, and they may reshard at different moments. So do not wait for that.
            for views in unit.views:
                views.write_back(unit.param_states)

    def unbind_if_idle(self) -> None:
        """Give the modules their parameters back, unless another thread is still computing with the views."""
        with self._session.gate.lock:
            if not self._threads_running:
                self._unbind_all()
            elif self._session.on_the_loops_thread():  # its edits must not be left to another thread
                for views in list(self._bound):
                    views.write_back(views.param_states)

    def _unbind_all(self) -> None:
        bound = self._bound
        self._bound = {}
        with contextlib.ExitStack() as each:  # even if writing back an edit raises
            for views in reversed(bound):
                each.callback(views.unbind)

    # For what is not an ordinary call of a module

    def unbind_for_step(self) -> None:
        """Unbind the views, since a step may come within forward, or after one that was interrupted.

        Another thread's pass keeps its views, and the step waits for its end.
        """
        if self._thread.running:
            self._finish_interrupted()
        with self._session.gate.lock:
            if self._thread.running:
                self._unbind_all()
            else:
                self._threads_running.discard(threading.get_ident())  # if a signal came as its pass began
                self.unbind_if_idle()

    def _finish_interrupted(self, entering: Unit | None = None) -> None:
        """Leave the units that KeyboardInterrupt has ended. torch runs forward hooks only after an Exception."""
        outermost = self._thread.running[0]
        calls_of_its_own = 1 if outermost is entering else 0
        if _compat.calls_running(outermost.module) <= calls_of_its_own:
            self._leave_units(remaining=0)

    def invalidate(self, param: object) -> None:
        """Unbind the view of a parameter that is about to be replaced, frozen or unfrozen. Its next use binds anew."""
        p = state_of(param)
        stale = [self.views[p.bucket]] if p is not None and p.bucket in self.views else list(self._bound)
        for views in stale:
            views.unbind()

    def computing(self, p: ParamState) -> bool:
        """Say whether a use of the parameter now is part of forward, or of a checkpoint's replay of it."""
        return bool(self._thread.running) or (p.bound_since_step and _compat.in_backward() and torch.is_grad_enabled())
