"""DistributedDataParallel round a prepared model. The engine averages the gradients, so DDP must not.

A wrapper from before `prepare` is switched off. One that is made afterwards, as Accelerate, Trainer and Fabric make it,
never sees the prepared parameters, and treats buffers and any other parameters as it always does.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from zeroshard import _compat
from zeroshard.engine import attachments
from zeroshard.engine.slot import slot_of
from zeroshard.errors import ZeroshardError

if TYPE_CHECKING:
    from zeroshard.engine.engine import Engine

_PLACEHOLDER = "zeroshard_placeholder"
# DDP's arguments that work on the parameters themselves, each with what to use instead.
_REFUSED = {
    "mixed_precision": "Pass `precision` to prepare() instead.",
    "delay_all_reduce_named_params": "Drop it: zeroshard chooses the order in which gradients are reduced.",
}


@functools.cache
def watch_later_wrappers() -> None:
    """From now on, hide prepared parameters from each new wrapper. torch has no hook for this.

    Otherwise DDP would gather the whole model to broadcast it, allocate a whole gradient, and reduce zeros into it.
    """
    construct = DistributedDataParallel.__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def constructing(self: DistributedDataParallel, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        engines = _engines_in(module)
        if not engines:
            construct(self, module, *args, **kwargs)
            return
        _check_arguments(signature.bind(self, module, *args, **kwargs).arguments)
        with _hiding_prepared_parameters(module):
            construct(self, module, *args, **kwargs)
            if _PLACEHOLDER in module._parameters:
                _compat.skip_static_ddp_reduction(self)
        _check_ranks(self)
        plain_no_sync = functools.partial, (DistributedDataParallel.no_sync, self)
        vars(self)["no_sync"] = attachments.Attachment(functools.partial(_no_sync, self), plain_no_sync)
        for engine in engines:
            engine.wrappers.add(self)

    DistributedDataParallel.__init__ = constructing  # type: ignore[method-assign, assignment]


def rearm(wrapper: DistributedDataParallel) -> None:
    """After a model's release: have its wrapper average the parameters that are plain again."""
    with _hiding_prepared_parameters(wrapper.module):
        _compat.rearm_ddp(wrapper)


def _engines_in(module: nn.Module) -> list[Engine]:
    slots = filter(None, map(slot_of, module.parameters()))
    return list({slot.engine: None for slot in slots})


@contextlib.contextmanager
def _hiding_prepared_parameters(module: nn.Module) -> Iterator[None]:
    """DDP refuses a module with nothing to train, so it is also shown one element that never gets a gradient."""
    with contextlib.ExitStack() as undo:
        trained = None
        for owner in module.modules():
            for name, param in list(owner._parameters.items()):
                if param is not None and slot_of(param) is not None:
                    undo.callback(owner._parameters.__setitem__, name, param)
                    owner._parameters[name] = None
                    if param.requires_grad:
                        trained = param
        if trained is not None and not any(param.requires_grad for _, param in _reduced_parameters(module)):
            undo.callback(module._parameters.pop, _PLACEHOLDER)
            module._parameters[_PLACEHOLDER] = nn.Parameter(torch.zeros(1, device=trained.device))
        yield


def _reduced_parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Those that DDP has not been told to ignore."""
    ignored = _compat.ddp_ignore_list(module)
    return [(name, param) for name, param in module.named_parameters() if name not in ignored]


@contextlib.contextmanager
def _no_sync(wrapper: DistributedDataParallel) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(DistributedDataParallel.no_sync(wrapper))
        for engine in _engines_in(wrapper.module):
            stack.enter_context(engine.no_sync())
        yield


def _check_arguments(arguments: dict[str, Any]) -> None:
    for name, fix in _REFUSED.items():
        if arguments.get(name) is not None:
            raise ZeroshardError(f"DistributedDataParallel's `{name}` cannot be used on a prepared model. {fix}")


def _check_ranks(wrapper: DistributedDataParallel) -> None:
    wanted = dist.get_process_group_ranks(wrapper.process_group)
    for name, param in _reduced_parameters(wrapper.module):
        slot = slot_of(param)
        if slot is None or not param.requires_grad:
            continue
        prepared_on = dist.get_process_group_ranks(slot.bucket.home.session.group)
        if prepared_on != wanted:
            raise ZeroshardError(
                f"DistributedDataParallel was given ranks {wanted}, but {name} was prepared on ranks {prepared_on}. "
                "Pass the same `process_group` to both, or drop the wrapper."
            )
