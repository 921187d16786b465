"""A model that came in 16 bits trains on fp32 masters. Its `save_pretrained` writes it in 16 bits again."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from zeroshard import frameworks
from zeroshard.integrations._settings import temporarily


def install(model: nn.Module) -> None:
    """Replace `save_pretrained` on each model of transformers or diffusers within this one, until it is released."""
    for module in model.modules():
        cls: Any = type(module)
        if hasattr(cls, "save_pretrained") and isinstance(getattr(cls, "dtype", None), property):
            dtype = frameworks.dtype_before_masters(module)
            if dtype is not None:
                frameworks.replace_method(model, module, "save_pretrained", functools.partial(_save, module, dtype))


def _save(module: nn.Module, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    save = type(module).save_pretrained  # type: ignore[attr-defined]
    state = inspect.signature(save).bind(module, *args, **kwargs).arguments.get("state_dict")
    if state is not None and not any(getattr(value, "dtype", None) == dtype for value in state.values()):
        return save(module, *args, **kwargs)  # the caller wants the masters
    with contextlib.ExitStack() as undo:
        if state is None:
            own = frameworks.host_state(module)
            earlier = vars(module).get("state_dict")
            vars(module)["state_dict"] = lambda: own
            undo.callback(
                lambda: vars(module).update(state_dict=earlier) if earlier else vars(module).pop("state_dict")
            )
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
