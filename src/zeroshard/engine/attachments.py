"""What the engine hangs on a model, in a form that a copy or a pickle of the model leaves behind."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from zeroshard import _compat


class Attachment:
    """Calls `function`. A copy of the model is a plain one, so a copy of this is `plain` instead."""

    def __init__(self, function: Callable[..., Any], plain: tuple[Any, ...]) -> None:
        self._function = function
        self._plain = plain

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._plain


class Inert:
    """A hook that does nothing. Pickled models name this class, so it must keep its name and place."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """Return the forward of a copy of a bypassed DDP wrapper. Pickled models name this function."""
    return functools.partial(operator.call, module)


def hook(function: Callable[..., Any]) -> Attachment:
    """Wrap a hook so that a copy of the model gets one that does nothing."""
    return Attachment(function, (Inert, ()))


class _WatchedParameters(dict[str, Any]):
    """A module's `_parameters`, which says when an entry is about to change. `functional_call` writes here directly."""

    before_change: Callable[[Any], None]

    def __setitem__(self, name: str, value: Any) -> None:
        self.before_change(self.get(name))
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self.before_change(self.get(name))
        super().__delitem__(name)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def watch_parameters(undo: contextlib.ExitStack, module: nn.Module, before_change: Callable[[Any], None]) -> None:
    """Call back with each parameter of the module that is about to be replaced or deleted, until `undo` closes."""
    module._parameters = watched = _WatchedParameters(module._parameters)
    watched.before_change = before_change
    undo.callback(lambda: module.__dict__.update(_parameters=dict(module._parameters)))


def own_forward(module: nn.Module) -> tuple[Any, ...]:
    """Say how a copy of `module` gets the forward that the module has now."""
    earlier = module.__dict__.get("forward")
    return (functools.partial, (earlier,) if earlier else (type(module).forward, module))


def attach(undo: contextlib.ExitStack, module: nn.Module, name: str, method: Callable[..., Any]) -> None:
    """Give one module a method, until `undo` closes."""
    earlier = module.__dict__.get(name)
    module.__dict__[name] = method
    undo.callback(lambda: module.__dict__.update({name: earlier}) if earlier else module.__dict__.pop(name, None))


def leave_hooks_out_of_copies(undo: contextlib.ExitStack, module: nn.Module) -> None:
    """Give copies of the module none of our hooks. Inert ones would do, but TorchScript tries to compile each."""
    if "__getstate__" in vars(module):
        return
    own = (functools.partial, (type(module).__getstate__, module))
    attach(undo, module, "__getstate__", Attachment(functools.partial(_state_without_hooks, module), own))


def _state_without_hooks(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    if not isinstance(state, dict):
        return state
    state = {name: value for name, value in state.items() if name != "__getstate__"}
    for name in state.keys() & _compat.HOOK_TABLES:
        users = ((key, hook) for key, hook in state[name].items() if not isinstance(hook, Attachment))
        state[name] = collections.OrderedDict(users)
    return state
