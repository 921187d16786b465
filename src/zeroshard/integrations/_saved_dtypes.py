"""A model that came in 16 bits trains on fp32 masters. Its `save_pretrained` writes it in 16 bits again."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from zeroshard.engine import attachments
from zeroshard.engine.engine import engine_of
from zeroshard.engine.param import state_of
from zeroshard.integrations._settings import temporarily

HostState = Callable[[nn.Module], dict[str, Any]]


def install(model: nn.Module, host_state: HostState) -> None:
    """On each model of transformers or diffusers within this one, until it is released."""
    undo = engine_of(model, "prepare").undo
    for module in model.modules():
        cls: Any = type(module)
        if hasattr(cls, "save_pretrained") and isinstance(getattr(cls, "dtype", None), property):
            widened = [p for p in map(state_of, module.parameters()) if p is not None and p.master_is_wider]
            if widened:
                save = functools.partial(_save_pretrained, module, widened[0].original_dtype, host_state)
                plain = (functools.partial, (cls.save_pretrained, module))
                attachments.attach(undo, module, "save_pretrained", attachments.Attachment(save, plain))


def _save_pretrained(module: nn.Module, dtype: torch.dtype, host_state: HostState, *args: Any, **kwargs: Any) -> Any:
    save = type(module).save_pretrained  # type: ignore[attr-defined]
    state = inspect.signature(save).bind(module, *args, **kwargs).arguments.get("state_dict")
    if state is not None and not any(getattr(value, "dtype", None) == dtype for value in state.values()):
        return save(module, *args, **kwargs)  # the caller wants the masters
    with contextlib.ExitStack() as undo:
        if state is None:
            own = host_state(module)
            attachments.attach(undo, module, "state_dict", lambda: own)
        undo.enter_context(_reporting(type(module), dtype))
        utils = sys.modules.get("transformers.modeling_utils")
        if hasattr(utils, "get_parameter_dtype"):  # which transformers 4 asks in place of the model
            undo.enter_context(temporarily(utils, "get_parameter_dtype", lambda _: dtype))
        return save(module, *args, **kwargs)


@contextlib.contextmanager
def _reporting(cls: Any, dtype: torch.dtype) -> Iterator[None]:
    """transformers writes the model's `dtype` into its config, and `from_pretrained` casts to that."""
    earlier = vars(cls).get("dtype")
    cls.dtype = dtype
    try:
        yield
    finally:
        if earlier is None:
            del cls.dtype
        else:
            cls.dtype = earlier
