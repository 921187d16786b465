"""The plain tensors that a module computes with, in place of its sharded parameters."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine.parameter_hooks import adapt_gradient_hooks
from zeroshard.engine.slot import Slot, slot_of
from zeroshard.tensor.backing import editing
from zeroshard.tensor.sharded import flatten_like


class Borrowed(torch.Tensor):
    """A view of a gathered bucket. Operations on it run at full speed, since it intercepts none.

    An edit through `.data` leaves no trace on a tensor, so `.data` is the sharded parameter's own.
    """

    __torch_function__ = _compat.disabled_torch_function  # type: ignore[assignment]
    _lender: weakref.ref[Any]  # the parameter

    @property  # type: ignore[override]
    def data(self) -> Any:
        return self._settled().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        param = self._settled()
        with _compat.no_torch_function():
            param.data = values.to(param.dtype) if values.dtype == self.dtype else values

    def _settled(self) -> Any:
        """The parameter, once it has the edits that were made to this copy."""
        param: Any = self._lender()
        if (slot := slot_of(param)) is not None:
            slot.engine.lender.carry_edits(slot)
        return param

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._lender(), name)  # what the user attached to the parameter

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name.startswith("_") or name == "data":
            super().__setattr__(name, value)
        else:
            setattr(self._lender(), name, value)

    def requires_grad_(self, mode: bool = True) -> Any:
        param: Any = self._lender()
        return param.requires_grad_(mode)

    def register_hook(self, hook: Any) -> Any:
        return self._lender().register_hook(hook)  # type: ignore[union-attr]

    def retain_grad(self) -> None:
        """A parameter keeps its gradient anyway."""

    @property  # type: ignore[misc]
    def grad(self) -> Any:  # type: ignore[override]
        """The parameter's own, except to torch, whose compiler would try to trace it."""
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return None if asker.startswith("torch.") else self._lender().grad  # type: ignore[union-attr]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return deepcopy(self._settled(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


class _Lend(torch.autograd.Function):
    """Ties gathered copies to their parameters in the graph. Gradients pass through unchanged.

    It saves no tensor, so one node can serve pass after pass.
    """

    @staticmethod
    def forward(ctx: Any, copies: list[torch.Tensor], *params: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.params = params
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        passed = list(grads)
        with _compat.no_torch_function():
            for param in ctx.params:
                if param._backward_hooks:
                    adapt_gradient_hooks(param)
            for at in ctx.by_rows:
                seen = ctx.params[at]._backward_hooks or torch.is_grad_enabled() or not _compat.in_plain_backward()
                if seen and (grad := grads[at]) is not None:
                    passed[at] = grad.to_dense()
        return None, *passed


def borrow(slots: Sequence[Slot], flat: torch.Tensor) -> dict[Slot, torch.Tensor]:
    """Views of the slots' gathered bucket, which share the parameters' gradients and version counters."""
    copies: dict[Slot, torch.Tensor] = {}
    groups: list[list[Slot]] = [[]]
    with torch.inference_mode(False), torch.enable_grad():
        for slot in slots:
            copies[slot] = copy = _compat.with_version_of(slot.witness, slot.view(flat))
            copy._lender = weakref.ref(slot.param)  # type: ignore[attr-defined]
            copy.__class__ = Borrowed
            if slot.param.requires_grad and slot.param._backward_hooks:  # such a hook must not hear of an unused weight
                groups.append([slot])
            elif slot.param.requires_grad:
                groups[0].append(slot)
        for group in filter(None, groups):
            tied = _Lend.apply([copies[slot] for slot in group], *[slot.param for slot in group])
            _compat.run_first(tied[0].grad_fn)
            tied[0].grad_fn.by_rows = [at for at, slot in enumerate(group) if slot.by_rows]
            copies.update(zip(group, tied, strict=True))
    return copies


def write_back(slot: Slot, copy: torch.Tensor) -> None:
    """Carry an in-place edit of a borrowed tensor to the master, which keeps its precision where nothing changed."""
    with torch.no_grad():
        values = flatten_like(copy.detach(), slot.like)
        with editing([slot.param._backing], "edit within forward", [values]):
            own, master = values[slice(*slot.master.span)], slot.master.read().to(values.device)
            slot.master.write(torch.where(own == master.to(own.dtype), master, own.to(master.dtype)))
