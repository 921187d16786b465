"""DeepSpeed's rules for gradients: they leave `param.grad` once they are reduced, and an unused one is zero."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.engine.engine import engine_for, engine_of
from zeroshard.engine.extensions import Extension
from zeroshard.engine.interop import unaveraged
from zeroshard.engine.param import GradState, ParamState, state_of
from zeroshard.optim.state import param_states_of


class HeldGradients(Extension):
    """Once DeepSpeed has reduced a gradient, `param.grad` is None. So nothing that a script does to it has any effect.

    Here too: the averaged gradients are held from the end of one backward pass to the next pass or the step.
    """

    def __init__(self, model: nn.Module, is_reduced: Callable[[], bool]) -> None:
        self._engine = engine = engine_of(model, "initialize")
        self._is_reduced = is_reduced
        self._held: dict[ParamState, torch.Tensor] = {}
        self.next_pass_starts_afresh = False
        for earlier in [each for each in engine.extensions.all if isinstance(each, HeldGradients)]:
            engine.extensions.remove(earlier)
        engine.extensions.add(self)

    @property
    def is_released(self) -> bool:
        """Whether the model has been released, or prepared anew."""
        return not vars(self._engine)

    def __bool__(self) -> bool:
        return bool(self._held)

    def before_backward(self) -> None:
        if self.next_pass_starts_afresh:
            self._held = {}
        self.give_back()

    def after_backward(self) -> None:
        if not self._is_reduced() or self._engine.group.backward.running.only_averages:  # as clipping and the step do
            return
        with _compat.no_torch_function():
            for p in self._engine.param_states:
                if (grad := _compat.grad_of(p.param)) is not None:
                    self._held[p] = grad
                    _compat.raw_grad.__set__(p.param, None)

    def give_back(self) -> None:
        self.next_pass_starts_afresh = False
        with _compat.no_torch_function():
            while self._held:
                p, grad = self._held.popitem()
                _compat.raw_grad.__set__(p.param, grad)

    def of(self, p: ParamState, otherwise: torch.Tensor | None) -> torch.Tensor | None:
        return p.like_outer(self._held[p]) if p in self._held else otherwise


def gradient_of(param: torch.Tensor) -> torch.Tensor | None:
    """Return a parameter's gradient, even while it is held."""
    p = state_of(param)
    if p is not None:
        for extension in engine_for(p).extensions.all:
            if isinstance(extension, HeldGradients):
                return extension.of(p, param.grad)
    return param.grad


def give_zeros_to_the_unused(optimizer: Optimizer) -> None:
    """Give a gradient of zeros to each parameter that no rank has used. Every rank calls this before a step.

    DeepSpeed updates flat tensors, so such a parameter still decays, and its momentum goes on.
    """
    with _compat.no_torch_function(), torch.no_grad():
        trained = [p for _, p in param_states_of(optimizer) if p.param.requires_grad]
        unaveraged.average(trained)
        unused = [p for p in trained if p.grad_state() is GradState.NONE]
        if not unused:
            return
        with unused[0].bucket.context.session.mutation("optimizer.step()"):
            for p in unused:
                p.bucket.grad_buffer.allocate()
                p.grad_shard.write(torch.zeros(p.grad_shard.numel, dtype=p.bucket.dtype, device=p.param.device))
                p.param.grad = p.new_grad()
