"""A backward pass, across all the models of a group that it reaches. See Note [Plans]."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from zeroshard import _compat
from zeroshard.comm.session import Session
from zeroshard.engine.reducer import BACKWARD, Reducer, Report, merge_reports
from zeroshard.engine.slot import Slot, slot_of
from zeroshard.errors import ZeroshardError
from zeroshard.hardware import refuse_graph_capture

_scale = 1.0  # of the backward pass that is running; not thread-local, since autograd has threads of its own


class Model(Protocol):
    serial: int
    reducer: Reducer

    def backward_ended(self) -> None: ...


class _Pass:
    """Autograd holds the only strong reference, so it dies with a backward pass that raises."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward

    def end(self) -> None:
        if self._backward.running() is self:
            self._backward.finish()


class Backward:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.models: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()
        self.running: Callable[[], _Pass | None] = lambda: None
        self._reached: dict[int, Model] = {}
        self._scale = 1.0
        self._thread = threading.get_ident()

    @classmethod
    def of(cls, session: Session) -> Backward:
        existing = getattr(session.settle, "__self__", None)
        if existing is None:
            existing = cls(session)
            session.settle = existing.settle
        return existing

    def arrive(self, model: Model, slot: Slot, grad: torch.Tensor | None) -> None:
        if self.running() is None:
            refuse_graph_capture(slot.bucket.home.device, "a backward pass")
            if self._reached:
                self.finish(completed=False)
            current, self._scale = _Pass(self), _scale
            self.running = weakref.ref(current)
            _compat.after_backward(current.end)
        self._reach(model)
        model.reducer.arrive(slot, grad)

    def _reach(self, model: Model) -> None:
        if model.serial not in self._reached:
            self._reached[model.serial] = model
            model.reducer.begin(self._scale)

    def settle(self) -> None:
        """Wind up a backward pass that raised, so that the ranks' messages pair up again."""
        if self._reached and not _compat.in_backward() and threading.get_ident() == self._thread:
            self.finish(completed=False)

    def average_local(self, models: list[Model]) -> None:
        """Average the gradients that are still each rank's own, as a backward pass with nothing to add."""
        self._scale = 1.0
        for model in models:
            self._reach(model)
        self.finish(hooks=False)

    def finish(self, completed: bool = True, hooks: bool = True) -> None:
        reached, self._reached, self.running = self._reached, {}, lambda: None
        doing = BACKWARD + ("" if self._scale == 1 else f" with a loss scale of {self._scale:g}")
        doing += "" if completed else ", which raised an error"
        used: list[Slot] = []
        with _compat.no_torch_function(), torch.no_grad():
            for model in reached.values():
                model.reducer.flush()
            own = {str(serial): model.reducer.report() for serial, model in reached.items()}
            with self.session.writing(doing, own, _merge) as merged:
                models = {key: self._model(int(key), key in own) for key in sorted(merged, key=int)}
                for key, model in models.items():
                    model.reducer.second_round(merged[key], own.get(key))
                for key, model in models.items():
                    with torch.enable_grad():
                        used += model.reducer.conclude(merged[key], completed)
                    model.backward_ended()
            if completed and any(report["kept"] is None for report in merged.values()):
                raise self.session.fail(
                    "Before this backward pass, some ranks had cleared gradients that others had kept. "
                    "Call zero_grad() at the same points on every rank."
                )
            calls = [
                (hook, slot.param) for slot in used for hook in (slot.param._post_accumulate_grad_hooks or {}).values()
            ]
        with torch.no_grad():
            for hook, param in calls if hooks else ():
                hook(param)

    def _model(self, serial: int, reached: bool) -> Model:
        if serial not in self.models:
            raise self.session.fail(
                f"Another rank trains a model that {self.session.name(self.session.rank)} has deleted. "
                "Keep it on every rank."
            )
        if not reached:
            self.models[serial].reducer.begin(self._scale)
        return self.models[serial]


def current_scale() -> float:
    return _scale


@contextlib.contextmanager
def scaled(scale: float, root: torch.Tensor) -> Iterator[None]:
    """For a backward pass from `root` whose gradients are `scale` times too large. Every leaf gets the true one."""
    global _scale

    def unscale(grads: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
        return tuple(None if grad is None else grad / scale for grad in grads)

    with contextlib.ExitStack() as undo:
        for node in _other_leaves(root) if scale != 1 else ():
            undo.enter_context(node.register_prehook(unscale))
        _scale, earlier = scale, _scale
        try:
            yield
        finally:
            _scale = earlier


def _other_leaves(root: torch.Tensor) -> Iterator[Any]:
    """The accumulation nodes of leaves that are not prepared parameters, such as a pipeline stage's input."""
    if not root.requires_grad:
        raise ZeroshardError("The loss does not require grad. Compute it from the model, outside torch.no_grad().")
    seen = {torch.autograd.graph.get_gradient_edge(root).node}
    stack = list(seen)
    while stack:
        node = stack.pop()
        if hasattr(node, "variable") and slot_of(node.variable) is None:
            yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)


def _merge(ours: dict[str, Report], theirs: dict[str, Report]) -> dict[str, Report]:
    return ours | {key: merge_reports(ours[key], report) if key in ours else report for key, report in theirs.items()}
