"""Tells the cache of weights when a pass is the first of a generation, so that this gathers the model only once."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from zeroshard.engine import attachments
from zeroshard.engine.cache import WeightCache
from zeroshard.engine.engine import Engine


def watch(engine: Engine) -> None:
    """Hook each module that can `generate`, ahead of the engine's own hooks."""
    hook = attachments.hook(torch.compiler.disable(functools.partial(_before_forward, engine.scheduler.cache)))
    for module in engine.model.modules():
        if callable(getattr(type(module), "generate", None)):
            engine.undo.enter_context(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
            attachments.leave_hooks_out_of_copies(engine.undo, module)


def _before_forward(cache: WeightCache, module: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    """A caller that passes a cache of keys and values, or asks for one, means to call again."""
    has_cache = kwargs.get("past_key_values", kwargs.get("cache")) is not None or kwargs.get("use_cache") is True
    cache.expects_more_passes = has_cache and not torch.is_grad_enabled()
