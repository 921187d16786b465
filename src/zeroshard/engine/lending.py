"""Lends modules plain copies of their parameters while they compute."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine import attachments
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.loan import Loan
from zeroshard.engine.precision import autocast_if_off, widened
from zeroshard.engine.saving import regathering
from zeroshard.engine.schedule import Pass, Schedule
from zeroshard.engine.slot import Slot, slot_of
from zeroshard.engine.widening import Watched, Watcher, in_place, name_of, operands, uses_values
from zeroshard.hardware import refuse_graph_capture
from zeroshard.tensor.backing import Home
from zeroshard.tensor.sharded import ShardedParameter


class Unit:
    """A module whose parameters are gathered together when it is called."""

    def __init__(self, name: str, module: nn.Module, slots: Sequence[Slot], loans: dict[Bucket, Loan]) -> None:
        self.name, self.module, self.slots = name or type(module).__name__, module, slots
        self.loans = list({loans[slot.bucket]: None for slot in slots})


class Lender:
    """Opens a bucket's loan when a unit first needs it, and closes it when it is evicted or the outermost unit returns.

    So the work is done bucket by bucket, and entering one more small unit of an open bucket costs next to nothing.
    """

    def __init__(
        self, home: Home, schedule: Schedule, loans: dict[Bucket, Loan], precision: torch.dtype | None, regather: bool
    ) -> None:
        self.home, self.schedule, self.loans, self.precision, self.regather = home, schedule, loans, precision, regather
        self.running: list[Unit] = []  # outermost first
        self.roots: set[Unit] = set()
        self.before_forward: Callable[[], None] = lambda: None
        self.before_training: Callable[[], None] = lambda: None
        self._contexts: list[tuple[int, Any]] = []  # each with the depth of the unit that entered it
        self._opened: dict[Loan, None] = {}
        self._latest: Loan | None = None
        self._watcher = Watcher(home.device) if precision else None
        self._passes = 0

    def install(self, units: Sequence[Unit], undo: contextlib.ExitStack) -> None:
        enter, leave = torch.compiler.disable(self.enter), torch.compiler.disable(self.leave)
        for unit in units:
            before, after = (attachments.hook(functools.partial(method, unit)) for method in (enter, leave))
            undo.enter_context(unit.module.register_forward_pre_hook(before, prepend=True))
            undo.enter_context(unit.module.register_forward_hook(after, always_call=True))
            for slot in unit.slots:
                slot.unit = unit.module
        for owner in {place.owner for loan in self.loans.values() for place in loan.places}:
            attachments.watch_parameters(undo, owner, self.recall)
            if isinstance(owner, nn.RNNBase):  # cuDNN would move the weights to memory of its own
                attachments.attach(undo, owner, "flatten_parameters", attachments.hook(attachments.Inert()))

    def recover(self, entering: Unit | None = None) -> None:
        """Leave the units that Ctrl-C left running. torch runs no hook for it, as it does for an exception."""
        unit = self.running[0] if self.running else None
        if unit is not None and _compat.calls_running(unit.module) <= (unit is entering):
            self._unwind(0)

    def carry_edits(self, slot: Slot) -> None:
        """Write back now, and not when the loan closes, what forward has changed in a borrowed tensor."""
        self.loans[slot.bucket].carry_edits([slot])

    def recall(self, param: Any) -> None:
        """The parameter is about to be replaced, frozen or unfrozen, so its further uses must borrow it anew."""
        slot = slot_of(param)
        for loan in [self.loans[slot.bucket]] if slot and slot.bucket in self.loans else list(self._opened):
            loan.close()

    def enter(self, unit: Unit, *_: Any) -> None:
        running = self.running
        if running and running[0] is unit:
            self.recover(unit)
        outermost = not running
        if outermost and not _compat.in_backward():
            self._begin_pass(unit)
        running.append(unit)
        for loan in unit.loans:
            loan.bucket.pins += 1
        if torch.autograd._profiler_enabled():
            self._enter_context(_compat.span("unit", unit.name))
        if self.precision:
            self._enter_context(autocast_if_off(self.home.device, self.precision))
        if outermost and self.regather:
            self._enter_context(regathering(self.schedule))
        for loan in unit.loans:
            if loan is not self._latest or not loan.bucket.on_loan:
                self._use(loan)

    def _begin_pass(self, unit: Unit) -> None:
        refuse_graph_capture(self.home.device, "a forward pass")
        self.home.session.settle()
        if torch.is_grad_enabled():
            self.before_training()
        if unit in self.roots:
            self.before_forward()
            self._passes += 1
        if self._watcher is not None:
            self._watcher.tick(self._passes + self.home.session.steps)
        self.schedule.begin(Pass.TRAINING if torch.is_grad_enabled() else Pass.INFERENCE)

    def _enter_context(self, context: Any) -> None:
        if context is not None:
            context.__enter__()
            self._contexts.append((len(self.running), context))

    def _use(self, loan: Loan, even_if_replaced: bool = False) -> None:
        was_open = loan.bucket.on_loan
        places = [] if was_open else loan.wanted()
        if was_open or places or even_if_replaced:
            with _compat.outside_transforms() if _compat.in_transform() else contextlib.nullcontext():
                flat = self.schedule.need(loan.bucket)
                if not was_open:
                    self._opened[loan] = None
                    loan.open(places, flat)
                    if self._watcher is not None:
                        self._watcher.watch(loan)
        self._latest = loan

    def leave(self, unit: Unit, module: nn.Module, args: Any, output: Any) -> Any:
        running = self.running
        if unit not in running:
            return None  # an earlier hook raised before ours ran
        depth = len(running) - 1
        while running[depth] is not unit:  # those within it were interrupted, as by Ctrl-C
            depth -= 1
        widen = self.precision and any(at == depth + 1 and type(made) is torch.autocast for at, made in self._contexts)
        self._unwind(depth)
        if not depth and self._watcher is not None:
            self._watcher.unwatch()
        if not depth and unit in self.roots and not _compat.in_backward():
            if not torch.is_grad_enabled():
                self.schedule.end(Pass.INFERENCE)
            self.home.transport.flush("the end of forward")
        return widened(output, self.precision) if widen and self.precision else None

    def _unwind(self, depth: int) -> None:
        """Leave units until `depth` of them run."""
        while len(self.running) > depth:
            unit = self.running.pop()
            for loan in unit.loans:
                loan.bucket.pins -= 1
        while self._contexts and self._contexts[-1][0] > depth:
            self._contexts.pop()[1].__exit__(None, None, None)
        if not depth:
            self.close_loans()
        elif self.regather:  # ranks meet for each edit, and evict at moments that may differ
            for loan in unit.loans:
                loan.carry_edits(unit.slots)

    def close_loans(self) -> None:
        opened, self._opened = self._opened, {}
        with contextlib.ExitStack() as each:  # even if carrying an edit raises
            for loan in reversed(opened):
                each.callback(loan.close)

    def computing(self, slot: Slot) -> bool:
        """Whether a use of the parameter now is part of forward, or of a checkpoint's replay of it."""
        return bool(self.running) or (slot.lent and _compat.in_backward() and torch.is_grad_enabled())

    def call(self, func: Callable[..., Any], slots: Sequence[Slot], args: Any, kwargs: Any) -> Any:
        """Run one operation that was given the parameters themselves, such as a tied head's weight."""
        loans = list({self.loans[slot.bucket]: None for slot in slots})
        for loan in loans:
            loan.bucket.pins += 1
        try:
            for loan in loans:
                self._use(loan, even_if_replaced=True)
            copies = {slot.param: self.loans[slot.bucket].copies[slot] for slot in slots}
            args, kwargs = _compat.tree_map_only(ShardedParameter, lambda p: copies.get(p, p), (args, kwargs))
            with (self.regather and not self.running and regathering(self.schedule)) or contextlib.nullcontext():
                return Watched.__torch_function__(func, (), args, kwargs) if self._watcher else func(*args, **kwargs)
        finally:
            for loan in loans:
                loan.bucket.pins -= 1
            if not self.running:
                self.close_loans()


_CONVERSIONS = {"to", "type", "float", "half", "bfloat16", "cpu", "cuda", "_has_compatible_shallow_copy_type"}


def _on_use(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any use of a sharded parameter. During forward it is borrowed; otherwise the sharded tensor's rules apply."""
    name = name_of(func)
    if not uses_values(func, name):
        if name in ("requires_grad_", "__set__") and (slot := slot_of(args[0])) and slot.bucket.on_loan:
            slot.engine.lender.recall(args[0])
        if name == "dtype" and (slot := args[0]._slot()) and slot.engine.lender.computing(slot):
            return slot.bucket.compute
        result = func(*args, **kwargs)
        return _like_inputs(result, args[1]) if func is torch.autograd.grad else result
    used = dict.fromkeys(map(slot_of, operands(args, kwargs)))
    if kwargs.get("out") is not None or in_place(name) or (name in _CONVERSIONS and _compat.in_module_conversion()):
        with contextlib.ExitStack() as stack:
            for slot in (slot for slot in used if slot and slot.bucket.on_loan):
                stack.enter_context(slot.engine.lender.loans[slot.bucket].edited_at_source(slot))
            return func(*args, **kwargs)
    slots = [slot for slot in used if slot and slot.engine.lender.computing(slot)]
    if not slots:
        return func(*args, **kwargs)
    lender = slots[0].engine.lender
    return lender.call(func, [slot for slot in slots if slot.engine.lender is lender], args, kwargs)


def _like_inputs(grads: Sequence[torch.Tensor | None], inputs: Sequence[Any]) -> tuple[torch.Tensor | None, ...]:
    """Gradients travel in 16 bits, but `autograd.grad` owes each in its parameter's dtype."""
    pairs = zip(grads, inputs, strict=True)
    return tuple(grad.to(leaf.dtype) if grad is not None and slot_of(leaf) else grad for grad, leaf in pairs)


ShardedParameter.on_use = staticmethod(_on_use)  # type: ignore[assignment]
