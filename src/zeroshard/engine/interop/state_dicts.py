"""Makes `model.state_dict()` give whole, plain tensors: on the device if all of them fit there, else on the host."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine import attachments
from zeroshard.engine.interop.handed_out import HandedOut
from zeroshard.tensor import parts
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.joint import JointRead
from zeroshard.tensor.sharded import ShardedParameter, ShardedTensor, whole


def _copy_in(state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """With `assign=True`, torch would put unprepared parameters in place of ours, and each rank would train alone."""
    metadata.pop("assign_to_params_buffers", None)


class StateDicts:
    """The tensors are copies, where plain PyTorch gives aliases. See handed_out.py for an edit of one."""

    def __init__(
        self, roots: Sequence[nn.Module], context: ShardContext, nbytes: int, undo: contextlib.ExitStack
    ) -> None:
        self._context = context
        self.parts: set[int] = set()  # the ids of sharded parts of quantised parameters
        self._nbytes = nbytes  # of the whole model
        self._joint = JointRead(nbytes)  # of the latest dict
        self._latest: tuple[str, Callable[[], torch.Tensor | None]] = "", lambda: None
        self._last: dict[tuple[Any, ...], tuple[str, weakref.ref[torch.Tensor]]] = {}
        self._handed_out = context.session.shared(HandedOut)
        undo.callback(self._handed_out.forget, context)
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
        self._context.session.agree("model.load_state_dict()")

    def _gather_own(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        self._gather(state, [prefix + name for name in module._parameters])

    def _gather_all(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        self._gather(state, [key for key in state if key.startswith(prefix)])

    def _gather(self, state: dict[str, Any], keys: list[str]) -> None:
        for key in keys:
            tensor = state.get(key)
            if _compat.is_dtensor(tensor):
                if not isinstance(tensor, nn.Parameter) and isinstance(_compat.local_of(tensor), ShardedTensor):
                    state[key] = _compat.local_of(tensor)
                    self._gather(state, [key])
                    state[key] = tensor.around(state[key])  # type: ignore[union-attr]
                continue
            if _compat.inner_tensors(tensor) is not None and not isinstance(tensor, nn.Parameter):
                state[key] = parts.with_whole_parts(tensor, self._device_for(state))
            # With keep_vars=True the parameters and their parts come themselves, and stay as they are.
            if (
                not isinstance(tensor, ShardedTensor)
                or isinstance(tensor, ShardedParameter)
                or id(tensor) in self.parts
            ):
                continue
            place = tensor._sharded_storage.shard.key, tensor.shape, tensor.stride(), tensor.storage_offset()
            tied_key, earlier = self._last.get(place, ("", lambda: None))
            if tied_key != key and earlier() is not None and _compat.local_of(state.get(tied_key)) is earlier():
                state[key] = _compat.local_of(state[tied_key]).detach()
                continue
            if not self._is_begun(state):
                self._joint = JointRead(self._nbytes)
            with torch.inference_mode(False), self._without_carrying_edits(state):
                state[key] = whole(tensor, self._device_for(state), self._joint)
                if not tensor.is_inference():
                    self._handed_out.add(tensor, state[key])
            self._last[place] = self._latest = key, weakref.ref(state[key])

    def _is_begun(self, state: dict[str, Any]) -> bool:
        """torch calls a hook for each module. This says whether an earlier one has added to the dict."""
        key, reference = self._latest
        return key in state and _compat.local_of(state[key]) is reference()

    @contextlib.contextmanager
    def _without_carrying_edits(self, state: dict[str, Any]) -> Iterator[None]:
        """Once for each dict is enough."""
        if not self._is_begun(state):
            self._handed_out.look()
        earlier = self._handed_out.paused
        self._handed_out.paused = True
        try:
            yield
        finally:
            self._handed_out.paused = earlier

    def _device_for(self, state: dict[str, Any]) -> torch.device:
        """The first tensor decides for all."""
        if self._is_begun(state):
            return state[self._latest[0]].device
        return self._context.tiers.device_for_whole(self._nbytes)
