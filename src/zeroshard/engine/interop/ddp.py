"""DistributedDataParallel round a prepared model. The engine averages the gradients, so DDP must not.

A wrapper from before `prepare` only goes on sharing buffers. One that is made afterwards, as the frameworks make it,
never sees the prepared parameters, and treats buffers and any other parameters as it always does.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from zeroshard import _compat, _patches
from zeroshard.engine import attachments
from zeroshard.engine.engine import Engine, engine_for
from zeroshard.engine.interop import join
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError

forward_of = attachments.forward_of  # pickled models may name it here
_PLACEHOLDER = "zeroshard_placeholder"
# DDP's arguments that work on the parameters themselves, each with what to use instead.
_REFUSED = {
    "mixed_precision": "Pass `precision` to prepare() instead.",
    "delay_all_reduce_named_params": "Drop it: zeroshard chooses the order in which gradients are reduced.",
}


def disarm_wrappers(model: nn.Module) -> None:
    """Before sharding: stop the wrappers that the model has from reducing, and free their buckets."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            _compat.disarm_ddp(module)


def bypass(wrapper: DistributedDataParallel, engine: Engine, undo: contextlib.ExitStack) -> None:
    """Have a disarmed wrapper call its module directly, until `undo` closes."""
    call = functools.partial(_call_module, wrapper, engine)
    attachments.attach(undo, wrapper, "forward", attachments.Attachment(call, plain=(forward_of, (wrapper.module,))))
    for name, method in _joining_methods(wrapper).items():
        attachments.attach(undo, wrapper, name, method)
    ignored = {name for name, buffer in wrapper.module.named_buffers() if buffer in engine.ignored}
    wrapper.parameters_to_ignore = {*wrapper.parameters_to_ignore, *ignored}


def _call_module(wrapper: DistributedDataParallel, engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _compat.ddp_inputs(wrapper, args, kwargs)
    joined = engine.context.shared.join
    if isinstance(joined, join.Join):
        joined.announce_forward(_compat.ddp_would_share_buffers(wrapper))
    else:
        _compat.ddp_share_buffers(wrapper, before_forward=True)
    output = wrapper.module(*args, **kwargs)
    _compat.ddp_share_buffers(wrapper, before_forward=False)
    wrapper.require_forward_param_sync = torch.is_grad_enabled() and engine.reducer.is_syncing
    return output


def _joining_methods(wrapper: DistributedDataParallel) -> dict[str, attachments.Attachment]:
    def method(function: Callable[..., Any], own: Callable[..., Any]) -> attachments.Attachment:
        return attachments.Attachment(functools.partial(function, wrapper), (functools.partial, (own, wrapper)))

    return {
        "join": method(_join, DistributedDataParallel.join),
        "join_hook": method(_refuse_join_hook, DistributedDataParallel.join_hook),
    }


@contextlib.contextmanager
def _join(
    wrapper: DistributedDataParallel,
    divide_by_initial_world_size: bool = True,
    enable: bool = True,
    throw_on_early_termination: bool = False,
) -> Iterator[None]:
    """See Note [Joining]."""
    engines = _engines_in(wrapper.module)
    with contextlib.ExitStack() as stack:
        if not engines:
            options = divide_by_initial_world_size, enable, throw_on_early_termination
            stack.enter_context(DistributedDataParallel.join(wrapper, *options))
        elif enable:
            join.refuse_options(divide_by_initial_world_size)
            ignored = {tensor for engine in engines for tensor in engine.ignored}
            for name, param in _reduced_parameters(wrapper.module):
                if param.requires_grad and state_of(param) is None and param not in ignored:
                    raise ZeroshardError(f"join() needs every parameter prepared, and {name} is not. Prepare it too.")
            bypass(wrapper, engines[0], stack)
            stack.enter_context(join.Join(wrapper, engines[0], throw_on_early_termination).running())
        yield


def _refuse_join_hook(wrapper: DistributedDataParallel, **options: Any) -> Any:
    if not _engines_in(wrapper.module):
        return DistributedDataParallel.join_hook(wrapper, **options)
    raise ZeroshardError(
        "torch's Join context cannot update the shards of a rank that has run out of data. Use `with model.join():`."
    )


def watch_later_wrappers() -> None:
    """From now on, hide prepared parameters from each new wrapper."""
    _patches.wrap_ddp_constructor(_construct)


def _construct(
    construct: Callable[..., None], wrapper: DistributedDataParallel, module: nn.Module, /, *args: Any, **kwargs: Any
) -> None:
    engines = _engines_in(module)
    if not engines:
        construct(wrapper, module, *args, **kwargs)
        return
    _check_arguments(inspect.signature(construct).bind(wrapper, module, *args, **kwargs).arguments)
    with _hiding_prepared_parameters(module):
        construct(wrapper, module, *args, **kwargs)
        if _PLACEHOLDER in module._parameters:
            _compat.skip_static_ddp_reduction(wrapper)
    _check_ranks(wrapper)
    plain_no_sync = functools.partial, (DistributedDataParallel.no_sync, wrapper)
    vars(wrapper)["no_sync"] = attachments.Attachment(functools.partial(_no_sync, wrapper), plain_no_sync)
    vars(wrapper).update(_joining_methods(wrapper))
    for engine in engines:
        engine.wrappers.add(wrapper)


def rearm(wrapper: DistributedDataParallel) -> None:
    """After a model's release: have its wrapper average the parameters that are plain again."""
    with _hiding_prepared_parameters(wrapper.module):
        _compat.rearm_ddp(wrapper)


def _engines_in(module: nn.Module) -> list[Engine]:
    param_states = filter(None, map(state_of, module.parameters()))
    return list({engine_for(p): None for p in param_states})


@contextlib.contextmanager
def _hiding_prepared_parameters(module: nn.Module) -> Iterator[None]:
    """DDP refuses a module with nothing to train, so it is also shown one element that never gets a gradient."""
    ignored = {tensor for engine in _engines_in(module) for tensor in engine.ignored}
    with contextlib.ExitStack() as undo:
        trained = None
        for owner in module.modules():
            for name, param in list(owner._parameters.items()):
                if param is not None and (state_of(param) is not None or param in ignored):
                    undo.callback(owner._parameters.__setitem__, name, param)
                    owner._parameters[name] = None
                    if param.requires_grad:
                        trained = param
        own_buffers = [name for name, buffer in module.named_buffers() if buffer in ignored]
        if own_buffers:
            _compat.ddp_ignore(module, own_buffers)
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
        p = state_of(param)
        if p is None or not param.requires_grad:
            continue
        prepared_on = dist.get_process_group_ranks(p.bucket.context.session.group)
        if prepared_on != wanted:
            raise ZeroshardError(
                f"DistributedDataParallel was given ranks {wanted}, but {name} was prepared on ranks {prepared_on}. "
                "Pass the same `process_group` to both, or drop the wrapper."
            )
