"""A framework sets its model up for each run. This prepares it the first time, and again once it has changed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.api import building, offloading, unsharding
from zeroshard.config import Config
from zeroshard.engine import attachments
from zeroshard.engine.engine import Engine, engine_for, engine_of, engines, engines_in
from zeroshard.engine.param import ParamState, state_of
from zeroshard.engine.setup import staging
from zeroshard.frameworks.own_weights import OwnWeights
from zeroshard.tensor.sharded import is_shardable

_configs: weakref.WeakKeyDictionary[Engine, Config] = weakref.WeakKeyDictionary()  # of those that a framework made


def is_prepared(model: nn.Module) -> bool:
    return len(engines_in(model)) == 1


def lacks_masters(model: nn.Module) -> bool:
    """Say whether it has weights that train in 16 bits, and that were frozen or had no optimizer at `prepare`."""
    return any(map(_lacks_masters, engines_in(model)))


def _lacks_masters(engine: Engine) -> bool:
    params = engine.param_states if engine.autocast_dtype is not None else ()
    return any(p.bucket.dtype.itemsize == 2 and p.param.requires_grad for p in params)


def prepare_once(model: nn.Module, config: Config, trains: bool, prepare: Callable[[Config], object]) -> bool:
    """Call `prepare`, unless the model is prepared already and has not changed. Say whether it was called.

    A model that the script prepared by itself keeps its own options. One that never `trains` gets no masters. Every
    rank calls this, and it blocks. But one rank alone may ask for a prepared model that it will only evaluate.
    """
    earlier = sorted(_engines_of(model), key=lambda engine: engine.serial)
    if earlier:
        first = earlier[0]
        config = config if first in _configs or len(earlier) > 1 else first.config
        if len(earlier) == 1 and _configs.get(first, config) == config and not (trains and _has_changed(model, first)):
            return False
        _release(earlier, model, config)
    with _frozen([] if trains else [param for param in model.parameters() if param.dtype.itemsize == 2]):
        prepare(config)
    engine = engine_of(model, "prepare")
    _configs[engine] = config
    OwnWeights(engine)
    return True


def _engines_of(model: nn.Module) -> set[Engine]:
    """Find the engines within a model, and that of a model around it, from which peft has taken it out."""
    return {*engines_in(model), *(engine_for(p) for p in map(state_of, model.parameters()) if p is not None)}


def _has_changed(model: nn.Module, engine: Engine) -> bool:
    """Say whether the model is, on any rank, no longer the one that the engine can train."""
    with _compat.no_torch_function():
        held = {p.outer for p in engine.param_states}
        now = set(model.parameters())
        is_new = any(is_shardable(param) for param in now - held - engine.ignored)
    is_within = any(module in engines for module in model.modules())
    has_own = any(p.is_own for p in engine.param_states)
    changed = is_new or _lacks_masters(engine) or has_own or not is_within or not held <= now
    return engine.context.session.agree("prepare()", changed, max)


def _release(earlier: list[Engine], model: nn.Module, config: Config) -> None:
    """Release the engines. Each weight goes from its bucket to shards of its own, so the model is never whole."""
    for engine in earlier:
        context = engine.context
        if engine.is_split:
            unsharding.release_engine(engine)
            continue
        for_now = building.new_staging(
            dataclasses.replace(config, stage=3), context.transport.connection, context.device
        )
        unsharding.release_engine(engine, functools.partial(_stage, for_now, set(model.parameters())))


def _stage(for_now: staging.Staging, kept: set[nn.Parameter], p: ParamState) -> None:
    """Shard a released weight by itself, in the dtype that it came in and with the first rank's values."""
    param = p.param
    if param.dtype == p.bucket.dtype != p.original_dtype:
        param.grad = None
        param.data = param.data.to(p.original_dtype)
    has_hooks = _compat.gradient_hooks(param) or _compat.accumulation_hooks(param)
    if param in kept and not has_hooks:
        for_now.shard(param)


@contextlib.contextmanager
def _frozen(params: list[nn.Parameter]) -> Iterator[None]:
    trainable = [param for param in params if param.requires_grad]
    for param in trainable:
        param.requires_grad_(False)
    try:
        yield
    finally:
        for param in trainable:
            param.requires_grad_(True)


def config_of(model: nn.Module) -> Config:
    """Return the options that are in force for a prepared model."""
    return engine_of(model, "prepare").config


def process_group_of(model: nn.Module) -> dist.ProcessGroup:
    return engine_of(model, "prepare").context.session.group


def optimizers_of(model_or_parameter: nn.Module | torch.Tensor) -> list[Optimizer]:
    """List the optimizers that step any parameter of a prepared model, or of the model of this parameter."""
    if isinstance(model_or_parameter, nn.Module):
        return list(engine_of(model_or_parameter, "backward").optimizers)
    p = state_of(model_or_parameter)
    return [] if p is None else list(engine_for(p).optimizers)


def weight_bytes(model: nn.Module) -> int:
    """Return the size of all the prepared weights within a module, unsharded."""
    return sum(engine.nbytes for engine in engines_in(model))


def release_cached_weights(model: nn.Module) -> None:
    """Reshard what passes without gradients have kept, of any model of this one's process group."""
    engine = engine_of(model, "empty_partition_cache")
    engine.group.caches.release()
    for let_go in engine.extensions.let_go:
        let_go()


def offload_states(model: nn.Module, keeps_resident: bool) -> None:
    """Begin what `zeroshard.offloaded` does. With `keeps_resident`, the whole weights of stages 0 to 2 stay."""
    offloading.put_away([engine_of(model, "offload_states")], keeps_resident)


def reload_states(model: nn.Module) -> None:
    offloading.bring_back([engine_of(model, "reload_states")])


def replace_method(model: nn.Module, module: nn.Module, name: str, method: Callable[..., Any]) -> None:
    """Give a module within a prepared model a method, until the model is released. A copy gets its class's own."""
    plain = functools.partial, (getattr(type(module), name), module)
    attachments.attach(engine_of(model, "prepare").undo, module, name, attachments.Attachment(method, plain))
