"""A backward pass under a loss scale, in which leaves that are not prepared parameters still get true gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from zeroshard import _compat
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError


@contextlib.contextmanager
def unscaling_other_leaves(root: torch.Tensor, scale: float) -> Iterator[None]:
    """For a backward pass from `root` whose gradients are `scale` times too large. The reducer unscales the rest."""

    def unscale(grads: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
        return tuple(None if grad is None else grad / scale for grad in grads)

    with contextlib.ExitStack() as undo:
        for node in _other_leaves(root):
            undo.enter_context(node.register_prehook(unscale))
        yield


def _other_leaves(root: torch.Tensor) -> Iterator[_compat.Node]:
    """The accumulation nodes of leaves that are not prepared parameters, such as a pipeline stage's input."""
    if not root.requires_grad:
        raise ZeroshardError("The loss does not require grad. Compute it from the model, outside torch.no_grad().")
    seen = {torch.autograd.graph.get_gradient_edge(root).node}
    stack = list(seen)
    while stack:
        node = stack.pop()
        if hasattr(node, "variable") and state_of(node.variable) is None:
            yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
