"""Lends modules plain copies of their parameters while they compute."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.profiler import record_function

from zeroshard import _compat
from zeroshard.engine import attachments
from zeroshard.engine.borrowed import borrow, write_back
from zeroshard.engine.precision import autocast_if_off, widened
from zeroshard.engine.saving import regathering
from zeroshard.engine.schedule import Pass, Schedule
from zeroshard.engine.slot import Slot, slot_of
from zeroshard.engine.widening import Watched, Watcher, in_place, name_of, operands, uses_values
from zeroshard.tensor.backing import Home
from zeroshard.tensor.sharded import ShardedParameter


class Unit:
    """A module whose parameters are gathered together when it is called."""

    def __init__(self, name: str, module: nn.Module, whole: bool, slots: dict[torch.Tensor, Slot]) -> None:
        self.name, self.module = name or type(module).__name__, module
        owners = list(module.modules()) if whole else [module]
        self.places = [
            (owner, attribute, slots[param])
            for owner in owners
            for attribute, param in owner._parameters.items()
            if param in slots
        ]
        self.rnns = [owner for owner in owners if isinstance(owner, nn.RNNBase)]
        self.buckets = list({slot.bucket: None for _, _, slot in self.places})


class _Scope:
    """One call of a unit, or one operation on parameters outside theirs."""

    def __init__(self, unit: Unit | None) -> None:
        self.unit = unit
        self.contexts: list[Any] = []
        self.widen = False
        self.pinned: list[Any] = []
        self.loans: list[tuple[Slot, torch.Tensor, int]] = []  # each with its version when it was made
        self.shadows: list[tuple[nn.Module, str, torch.Tensor | None]] = []  # each with what it hides

    def enter(self, context: Any) -> bool:
        if context is not None:
            context.__enter__()
            self.contexts.append(context)
        return context is not None


class Lender:
    """A borrowed tensor goes in the module's `__dict__`, where it hides the parameter from `self.weight` alone."""

    def __init__(self, home: Home, schedule: Schedule, precision: torch.dtype | None, regather: bool) -> None:
        self.home, self.schedule, self.precision, self.regather = home, schedule, precision, regather
        self.scopes: list[_Scope] = []
        self.roots: set[Unit] = set()
        self.before_forward: Callable[[], None] = lambda: None
        self.before_training: Callable[[], None] = lambda: None
        self._watcher = Watcher(home.device) if precision else None
        self._passes = 0

    def install(self, unit: Unit, undo: contextlib.ExitStack) -> None:
        enter, leave = (torch.compiler.disable(functools.partial(method, unit)) for method in (self.enter, self.leave))
        undo.enter_context(unit.module.register_forward_pre_hook(attachments.hook(enter), prepend=True))
        undo.enter_context(unit.module.register_forward_hook(attachments.hook(leave), always_call=True))
        for rnn in unit.rnns:  # cuDNN would move the weights to memory of its own
            attachments.attach(undo, rnn, "flatten_parameters", attachments.hook(attachments.Inert()))

    def recover(self, entering: Unit | None = None) -> None:
        """Close the scopes that Ctrl-C left open. torch runs no hook for it, as it does for an exception."""
        unit = self.scopes[0].unit if self.scopes else None
        if unit is not None and _compat.calls_running(unit.module) <= (unit is entering):
            while self.scopes:
                self._close(self.scopes.pop())

    def carry_edits(self, slot: Slot) -> None:
        """Write back now, and not when the scope closes, what forward has changed in a borrowed copy."""
        for scope in self.scopes:
            for at, (lent, copy, version) in enumerate(scope.loans):
                if lent is slot and slot.witness._version != version:
                    scope.loans[at] = slot, copy, slot.witness._version
                    with _compat.no_torch_function():
                        write_back(slot, copy)

    def recall(self, slot: Slot) -> None:
        """The parameter was frozen or unfrozen within forward, so its further uses must borrow it anew."""
        for scope in self.scopes:
            for owner, attribute, lent in scope.unit.places if scope.unit else ():
                if lent is slot:
                    owner.__dict__.pop(attribute, None)

    def enter(self, unit: Unit, *_: Any) -> None:
        if self.scopes and self.scopes[0].unit is unit:
            self.recover(unit)
        if not self.scopes and not _compat.in_backward():
            self.home.session.settle()
            if torch.is_grad_enabled():
                self.before_training()
            if unit in self.roots:
                self.before_forward()
                self._passes += 1
            if self._watcher is not None:
                self._watcher.tick(self._passes + self.home.session.steps)
            self.schedule.begin(Pass.TRAINING if torch.is_grad_enabled() else Pass.INFERENCE)
        scope = _Scope(unit)
        self.scopes.append(scope)
        if torch.autograd._profiler_enabled():
            scope.enter(record_function(f"zeroshard unit {unit.name}"))
        scope.widen = scope.enter(autocast_if_off(self.home.device, self.precision))
        # A parameter may have been replaced, as `functional_call` does, or be plain within `gathered`.
        places = [
            (owner, attribute, slot)
            for owner, attribute, slot in unit.places
            if owner._parameters.get(attribute) is slot.param and isinstance(slot.param, ShardedParameter)
        ]
        with _compat.no_torch_function():
            copies = self._lend(scope, list({slot: None for _, _, slot in places}))
        for owner, attribute, slot in places:
            scope.shadows.append((owner, attribute, owner.__dict__.get(attribute)))
            owner.__dict__[attribute] = copies[slot]
        for rnn in unit.rnns:
            _compat.rebind_rnn(rnn)

    def leave(self, unit: Unit, module: nn.Module, args: Any, output: Any) -> Any:
        if not any(scope.unit is unit for scope in self.scopes):
            return None  # an earlier hook raised before ours ran
        while (scope := self.scopes.pop()).unit is not unit:
            self._close(scope)  # interrupted, as by Ctrl-C
        self._close(scope)
        if self._watcher is not None and not self.scopes:
            self._watcher.unwatch()
        if not self.scopes and unit in self.roots and not torch.is_grad_enabled() and not _compat.in_backward():
            self.schedule.end(Pass.INFERENCE)
        return widened(output, self.precision) if scope.widen and self.precision else None

    def _lend(self, scope: _Scope, slots: Sequence[Slot]) -> dict[Slot, torch.Tensor]:
        scope.pinned = list({slot.bucket: None for slot in slots})
        for bucket in scope.pinned:
            bucket.pins += 1
        if self.regather:
            scope.enter(regathering(self.schedule))
        with _compat.outside_transforms() if _compat.in_transform() else contextlib.nullcontext():
            flats = {bucket: self.schedule.need(bucket) for bucket in scope.pinned}
            copies = borrow(slots, [flats[slot.bucket] for slot in slots])
        for slot, copy in zip(slots, copies, strict=True):
            slot.lent = True
            scope.loans.append((slot, copy, slot.witness._version))
        loans = dict(zip(slots, copies, strict=True))
        if self._watcher is not None:
            self._watcher.watch(loans, scope.unit.module if scope.unit else None)
        return loans

    def _close(self, scope: _Scope) -> None:
        for owner, attribute, hidden in reversed(scope.shadows):
            owner.__dict__.pop(attribute, None)
            if hidden is not None:
                owner.__dict__[attribute] = hidden
        for rnn in scope.unit.rnns if scope.unit else ():
            _compat.rebind_rnn(rnn)
        for context in reversed(scope.contexts):
            context.__exit__(None, None, None)
        for bucket in scope.pinned:
            bucket.pins -= 1
        for slot, copy, version in scope.loans:
            if slot.witness._version != version:
                with _compat.no_torch_function():
                    write_back(slot, copy)

    def computing(self, slot: Slot) -> bool:
        """Whether a use of the parameter now is part of forward, or of a checkpoint's replay of it."""
        return bool(self.scopes) or (slot.lent and _compat.in_backward() and torch.is_grad_enabled())

    def call(self, func: Callable[..., Any], slots: Sequence[Slot], args: Any, kwargs: Any) -> Any:
        """Run one operation on parameters whose own unit is not being called, such as a tied head's weight."""
        scope = _Scope(None)
        try:
            copies = {slot.param: copy for slot, copy in self._lend(scope, slots).items()}
            args, kwargs = _compat.tree_map_only(ShardedParameter, lambda p: copies.get(p, p), (args, kwargs))
            result = Watched.__torch_function__(func, (), args, kwargs) if self._watcher else func(*args, **kwargs)
            if self.scopes and isinstance(result, torch.Tensor) and _aliases(result, list(copies.values())):
                self.scopes[-1].loans += scope.loans  # it may be edited later
            return result
        finally:
            self._close(scope)


def _aliases(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    return tensor.layout == torch.strided and _compat.storage_id(tensor) in map(_compat.storage_id, others)


_CONVERSIONS = {"to", "type", "float", "half", "bfloat16", "cpu", "cuda", "_has_compatible_shallow_copy_type"}


def _on_use(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any use of a sharded parameter. During forward it is borrowed; otherwise the sharded tensor's rules apply."""
    name = name_of(func)
    if not uses_values(func, name):
        if name == "dtype" and (slot := args[0]._slot()) and slot.engine.lender.computing(slot):
            return slot.bucket.compute
        result = func(*args, **kwargs)
        return _like_inputs(result, args[1]) if func is torch.autograd.grad else result
    if kwargs.get("out") is not None or in_place(name) or (name in _CONVERSIONS and _compat.in_module_conversion()):
        return func(*args, **kwargs)
    used = dict.fromkeys(map(slot_of, operands(args, kwargs)))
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
