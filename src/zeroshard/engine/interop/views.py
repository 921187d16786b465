"""The plain tensors that a module computes with, in place of its sharded parameters."""

from __future__ import annotations

import weakref
from copy import deepcopy
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine.param import ParamState, state_of
from zeroshard.tensor.sharded import flatten_like
from zeroshard.tensor.storage import editing


class UnshardedView(torch.Tensor):
    """A view of an unsharded bucket, which behaves as its parameter does.

    Operations on it run at full speed, since it intercepts none. An edit through `.data` leaves no trace on a
    tensor, so `.data` is the sharded parameter's own.
    """

    __torch_function__ = _compat.disabled_torch_function  # type: ignore[assignment]
    _param: weakref.ref[Any]

    @property  # type: ignore[override]
    def data(self) -> Any:
        return self._written_back().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        param = self._written_back()
        with _compat.no_torch_function():
            param.data = values.to(param.dtype) if values.dtype == self.dtype else values

    def _written_back(self) -> Any:
        """The parameter, once it has the edits that were made to this view."""
        param: Any = self._param()
        if (p := state_of(param)) is not None:
            p.engine.forward.views[p.bucket].write_back([p])
        return param

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._param(), name)  # what the user attached to the parameter

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name.startswith("_") or name == "data":
            super().__setattr__(name, value)
        else:
            setattr(self._param(), name, value)

    def requires_grad_(self, mode: bool = True) -> Any:
        param: Any = self._param()
        return param.requires_grad_(mode)

    def register_hook(self, hook: Any) -> Any:
        return self._param().register_hook(hook)  # type: ignore[union-attr]

    def retain_grad(self) -> None:
        """A parameter keeps its gradient anyway."""

    @property  # type: ignore[misc]
    def grad(self) -> Any:  # type: ignore[override]
        """The parameter's own, except to torch, whose compiler would try to trace it."""
        return None if _compat.called_by_torch() else self._param().grad  # type: ignore[union-attr]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return deepcopy(self._written_back(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def write_back(p: ParamState, view: torch.Tensor) -> None:
    """Carry an in-place edit of a view to the master, which keeps its precision where nothing changed.

    Every rank calls this, and it blocks.
    """
    with torch.no_grad():
        values = flatten_like(view.detach(), p.like)
        with editing([p.param._sharded_storage], "edit within forward", [values]):
            own = values[slice(*p.master.span)]
            master = p.master.read().to(values.device)
            p.master.write(torch.where(own == master.to(own.dtype), master, own.to(master.dtype)))
