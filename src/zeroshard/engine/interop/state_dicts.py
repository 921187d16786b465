"""Makes `model.state_dict()` give whole tensors: on the device if all of them fit there, else on the host."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine import attachments
from zeroshard.engine.engine import Engine
from zeroshard.tensor import parts
from zeroshard.tensor.joint import JointRead
from zeroshard.tensor.sharded import ShardedTensor


def _copy_in(state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """With `assign=True`, torch would put unprepared parameters in place of ours, and each rank would train alone."""
    metadata.pop("assign_to_params_buffers", None)


class StateDicts:
    """One model's hooks on `state_dict()` and `load_state_dict()`. See Note [State dicts]."""

    def __init__(self, engine: Engine, quantised_parts: set[torch.Tensor]) -> None:
        roots, context, undo = engine.roots, engine.context, engine.undo
        self._context = context
        self._parts = quantised_parts
        self._nbytes = nbytes = sum(bucket.numel * bucket.dtype.itemsize for bucket in engine.buckets)

        # Of the latest dict:
        self._joint = JointRead(nbytes)
        self._device = context.device
        self._latest: tuple[str, Callable[[], torch.Tensor | None]] = "", lambda: None

        for module in dict.fromkeys(module for root in roots for module in root.modules()):
            if module in roots or module._parameters:
                is_quantised = any(parts.parts_of(param) for param in module.parameters(recurse=False))
                gather = self._gather_all if module in roots or is_quantised else self._gather_own
                undo.enter_context(_compat.on_state_dict(module, attachments.hook(gather)))
                attachments.leave_hooks_out_of_copies(undo, module)
            if module._parameters:
                undo.enter_context(_compat.before_loading_own_tensors(module, attachments.hook(_copy_in)))
        if context.mesh.shard_size > 1:
            undo.enter_context(roots[-1].register_load_state_dict_pre_hook(attachments.hook(self._agree_to_load)))

    def _agree_to_load(self, *_: object) -> None:
        """Each copy takes an agreement too, but torch would bury an error from one of those in an error of its own."""
        if self._context.lone_edits is None:
            self._context.session.agree("model.load_state_dict()")

    def _gather_own(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        self._gather(state, [prefix + name for name in module._parameters])

    def _gather_all(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        self._gather(state, [key for key in state if key.startswith(prefix)])

    def _gather(self, state: dict[str, Any], keys: list[str]) -> None:
        for key in keys:
            tensor = state.get(key)
            # With keep_vars=True the parameters and their parts come themselves, and stay as they are.
            if not isinstance(tensor, torch.Tensor) or isinstance(tensor, nn.Parameter) or tensor in self._parts:
                continue
            if not parts.has_sharded_parts(_compat.local_of(tensor)):
                continue
            if not self._is_begun(state):
                self._joint = JointRead(self._nbytes)
                self._device = self._context.tiers.device_for_whole(self._nbytes)
            state[key] = self._whole(tensor)
            self._latest = key, weakref.ref(state[key])

    def _whole(self, tensor: Any) -> torch.Tensor:
        if _compat.is_dtensor(tensor):
            return tensor.around(self._whole(_compat.local_of(tensor)))
        if isinstance(tensor, ShardedTensor):
            return self._context.shared.copies.hand_out(tensor, self._device, self._joint)
        if _compat.inner_tensors(tensor) is not None:  # a wrapper, such as torchao's
            return _compat.with_inner_tensors(tensor, self._whole)
        return tensor.to(self._device)

    def _is_begun(self, state: dict[str, Any]) -> bool:
        """torch calls a hook for each module. This says whether an earlier one has added to the dict."""
        key, reference = self._latest
        return key in state and state[key] is reference()
