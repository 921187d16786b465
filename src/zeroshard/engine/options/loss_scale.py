"""A backward pass under a loss scale, in which leaves that are not prepared parameters still get true gradients."""

# Note [Plain leaves under a loss scale]
# A leaf of the outer graph gets each gradient unscaled as it arrives. That will not do for a nested pass, such as that
# of a reentrant checkpoint: its caller may read a leaf's `grad` and hand it on to the outer graph, which must get it
# scaled. Nothing tells such a leaf from a parameter. So the `grad` of each leaf of a nested pass is scaled until the
# outermost pass ends, and is unscaled then.

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from zeroshard import _compat
from zeroshard.engine.param import state_of
from zeroshard.engine.special import grad_hooks
from zeroshard.errors import ZeroshardError

Grads = tuple[torch.Tensor | None, ...]


@contextlib.contextmanager
def unscaling_other_leaves(root: torch.Tensor, scale: float) -> Iterator[None]:
    """For a backward pass from `root` whose gradients are `scale` times too large. The reducer unscales the rest."""
    if not root.requires_grad:
        raise ZeroshardError("The loss does not require grad. Compute it from the model, outside torch.no_grad().")
    with contextlib.ExitStack() as undo:
        leaves = _Leaves(scale, undo)
        for node in _other_leaves([root]):
            leaves.add_outer(node)
        undo.enter_context(_before_each_pass(leaves.before_pass))
        yield


class _Leaves:
    """See Note [Plain leaves under a loss scale]."""

    def __init__(self, scale: float, undo: contextlib.ExitStack) -> None:
        self._scale = scale
        self._undo = undo
        # Weakly, since a checkpoint's inputs must be freed as backward goes on.
        self._scaled = WeakIdKeyDictionary()
        self._true_grads = WeakIdKeyDictionary()  # of the outer graph's leaves

    def add_outer(self, node: _compat.Node) -> None:
        leaf = node.variable
        grad_hooks.adapt_gradient_hooks(leaf)
        self._note_grad(leaf)
        self._undo.enter_context(node.register_prehook(functools.partial(self._on_arrival, leaf)))
        self._undo.enter_context(node.register_hook(functools.partial(self._note_grad, leaf)))

    def _note_grad(self, leaf: torch.Tensor, *_: object) -> None:
        self._true_grads[leaf] = leaf.grad

    def _on_arrival(self, leaf: torch.Tensor, grads: Grads) -> Grads:
        if leaf in self._scaled:
            return grads
        return tuple(None if grad is None else grad / self._scale for grad in grads)

    def before_pass(self, roots: Sequence[Any]) -> None:
        if not _compat.in_backward():
            return  # it is the outer pass, or that of another thread
        for node in _other_leaves(roots):
            leaf = node.variable
            if leaf in self._scaled:
                continue
            self._scaled[leaf] = True
            # Otherwise the gradient may have been handed on, and share its memory with another.
            in_place = leaf.grad is not None or isinstance(leaf, nn.Parameter)
            self._undo.callback(_unscale, weakref.ref(leaf), self._scale, in_place)
            set_aside = self._true_grads.get(leaf)
            if set_aside is not None and set_aside is not leaf.grad:  # by the caller, who will put it back
                set_aside.detach().mul_(self._scale)
            _multiply_grad(leaf, self._scale, in_place)
            grad_hooks.adapt_gradient_hooks(leaf)
            accumulation_hooks = _compat.accumulation_hooks(leaf) or {}
            for key, hook in accumulation_hooks.items():
                accumulation_hooks[key] = functools.partial(self._with_true_grad, hook)
                self._undo.callback(_put_back, accumulation_hooks, key, hook)

    def _with_true_grad(self, hook: Callable[[torch.Tensor], None], leaf: torch.Tensor) -> None:
        _multiply_grad(leaf, 1 / self._scale, in_place=True)
        try:
            hook(leaf)
        finally:
            _multiply_grad(leaf, self._scale, in_place=True)


def _unscale(reference: weakref.ref[torch.Tensor], scale: float, in_place: bool) -> None:
    if (leaf := reference()) is not None:
        _multiply_grad(leaf, 1 / scale, in_place)


def _multiply_grad(leaf: torch.Tensor, factor: float, in_place: bool) -> None:
    if leaf.grad is None:
        return
    if in_place and not leaf.grad.requires_grad:
        leaf.grad.mul_(factor)
    else:
        leaf.grad = leaf.grad * factor


def _put_back(table: dict[int, Any], key: int, hook: Callable[..., Any]) -> None:
    if key in table:  # unless it has been removed meanwhile
        table[key] = hook


@contextlib.contextmanager
def _before_each_pass(callback: Callable[[Sequence[Any]], None]) -> Iterator[None]:
    """Within it, `callback` gets the roots of each backward pass. torch has no hook for that."""
    names = vars(torch.autograd)
    run = names["_engine_run_backward"]

    def running(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        callback(roots)
        return run(roots, *args, **kwargs)

    names["_engine_run_backward"] = running
    try:
        yield
    finally:
        names["_engine_run_backward"] = run


def _other_leaves(roots: Sequence[Any]) -> Iterator[_compat.Node]:
    """The accumulation nodes of leaves that are not prepared parameters, such as a pipeline stage's input."""
    seen = set()
    for root in roots:
        if not isinstance(root, torch.Tensor):
            seen.add(root.node)
        elif root.requires_grad:
            seen.add(torch.autograd.graph.get_gradient_edge(root).node)
    stack = list(seen)
    while stack:
        node = stack.pop()
        children = node.next_functions
        if not children and hasattr(node, "variable") and state_of(node.variable) is None:
            yield node
        for child, _ in children:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
