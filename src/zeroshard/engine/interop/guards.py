"""Refuses the changes to a prepared model under which it would train wrongly, and in silence."""

from __future__ import annotations

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard import _patches
from zeroshard.engine.engine import Engine
from zeroshard.engine.extensions import Extension
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError
from zeroshard.process import streams


class Guards(Extension):
    """Each check takes next to no time while nothing has changed. No other rank is involved."""

    def __init__(self, engine: Engine) -> None:
        _patches.count_registrations()
        self._engine = engine
        self._registrations = _patches.registrations
        self._node_hooks = [table for p in engine.param_states for table in p.node_hooks]
        self._stream_of_nodes = streams.current(engine.context.device)  # on which autograd runs the accumulation nodes

    def before_forward(self, module: nn.Module) -> None:
        if not torch.is_grad_enabled():
            return
        context = self._engine.context
        self._refuse_hooks_on_nodes()
        if context.shared.former_memory.watched:
            context.shared.former_memory.refuse_edits()
        if self._registrations != _patches.registrations:  # if only new layers train, no gradient reaches us
            self._refuse_new_parameters()
        if streams.current(context.device) != self._stream_of_nodes:
            # The loop has a stream of its own. Autograd orders the two, and its warning asks for what users cannot do:
            # to let go of the accumulation nodes, which hold our hooks.
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)

    def on_first_gradient(self, begins_pass: bool) -> None:
        if self._registrations != _patches.registrations:
            self._refuse_new_parameters()

    def before_step(self, optimizer: Optimizer) -> None:
        self._refuse_hooks_on_nodes()

    def _refuse_new_parameters(self) -> None:
        """Refuse a trainable parameter that was added since `prepare`: each rank would train a copy of its own."""
        engine = self._engine
        own = {*engine.ignored, *(p.outer for p in engine.param_states)}  # ours are plain within gathered()
        for name, param in engine.model.named_parameters():
            if param not in own and isinstance(param, nn.Parameter) and param.requires_grad and not state_of(param):
                raise ZeroshardError(
                    f"{name} joined the model after prepare(), so its gradient is not averaged. Add or replace layers "
                    "before prepare(), or call zeroshard.release(model), change it, and prepare it again."
                )
        self._registrations = _patches.registrations

    def _refuse_hooks_on_nodes(self) -> None:
        """Refuse another hook on an accumulation node. We take each gradient before that runs, so it would see none."""
        if sum(map(len, self._node_hooks)) > len(self._engine.param_states):  # ours, one for each
            p = next(p for p in self._engine.param_states if sum(map(len, p.node_hooks)) > 1)
            raise ZeroshardError(
                f"The AccumulateGrad node of {p.name} has a hook, which would run before the gradient is averaged and "
                "find none. Use the parameter's register_post_accumulate_grad_hook or register_hook instead."
            )
