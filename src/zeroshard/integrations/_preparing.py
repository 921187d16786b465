"""A framework sets its model up for each run. This prepares it the first time, and again once it has changed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import Config, _compat
from zeroshard.api import building, unsharding
from zeroshard.engine.engine import Engine, engine_of, engines, engines_in
from zeroshard.engine.param import ParamState, state_of
from zeroshard.engine.setup import staging
from zeroshard.integrations import _models, _own_weights, _saved_dtypes
from zeroshard.tensor.sharded import local_part

_WORTH_SAYING = (
    *("shard_size", "offload_optimizer", "offload_params", "memory_budget", "recompute", "compact_state"),
    "compress_traffic",
)
_configs: weakref.WeakKeyDictionary[Engine, Config] = weakref.WeakKeyDictionary()  # of those that a framework made


def is_prepared(model: nn.Module) -> bool:
    return len(engines_in(model)) == 1


def is_current(engine: Engine) -> bool:
    """Whether its model has not been released."""
    return bool(vars(engine))


def lacks_masters(model: nn.Module) -> bool:
    """Whether it has weights that train in 16 bits, and that were frozen or had no optimizer when it was prepared."""
    return any(map(_lacks_masters, engines_in(model)))


def _lacks_masters(engine: Engine) -> bool:
    params = engine.param_states if engine.autocast_dtype is not None else ()
    return any(p.bucket.dtype.itemsize == 2 and p.param.requires_grad for p in params)


def on_device(config: Config, device: torch.device | None) -> Config:
    """The config with the framework's device, unless it names one itself."""
    return dataclasses.replace(config, device=device) if config.device is None else config


def prepare_once(model: nn.Module, optimizer: Optimizer | None, config: Config, trains: bool = True) -> None:
    """A model that the script prepared by itself keeps its own options. One that never `trains` gets no masters.

    Every rank calls this, and it blocks. But one rank alone may ask for a prepared model that it will only evaluate.
    """
    earlier = sorted(_engines_of(model), key=lambda engine: engine.serial)
    if earlier:
        first = earlier[0]
        config = config if first in _configs or len(earlier) > 1 else first.config
        if len(earlier) == 1 and _configs.get(first, config) == config and not (trains and _has_changed(model, first)):
            return
        _release(earlier, model, config)
    with _frozen([] if trains else [param for param in model.parameters() if param.dtype.itemsize == 2]):
        (_prepare_as_deepspeed if _models.follows_deepspeed(config) else zeroshard.prepare)(model, optimizer, config)
    engine = engine_of(model, "prepare")
    _configs[engine] = config
    _own_weights.OwnWeights(engine)
    _saved_dtypes.install(model, _models.host_state)
    if dist.get_rank() == 0:
        print(f"zeroshard: {_describe(engine)}", file=sys.stderr, flush=True)


def _prepare_as_deepspeed(model: nn.Module, optimizer: Optimizer | None, config: Config) -> None:
    """DeepSpeed broadcasts no buffers. From stage 1 on, it skips a step with a non-finite gradient even in fp32."""
    if config.stage > 0 and config.precision == "fp32" and config.loss_scale is None:
        config = dataclasses.replace(config, loss_scale=1.0)
    own = {
        name: buffer.detach().to("cpu", copy=True)
        for name, buffer in model.named_buffers()
        if type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_meta
    }
    zeroshard.prepare(model, optimizer, config)
    for name, buffer in model.named_buffers():
        if name in own and not torch.equal(buffer, values := own[name].to(buffer)):
            buffer.data = values


def _engines_of(model: nn.Module) -> set[Engine]:
    """Also that of a model around this one, from which peft has taken it out."""
    return {*engines_in(model), *(p.engine for p in map(state_of, model.parameters()) if p is not None)}


def _has_changed(model: nn.Module, engine: Engine) -> bool:
    """Whether the model is, on any rank, no longer the one that the engine can train."""
    with _compat.no_torch_function():
        held = {p.outer for p in engine.param_states}
        now = set(model.parameters())
        is_new = any(local_part(param) is not None for param in now - held - engine.ignored)
    is_within = any(module in engines for module in model.modules())
    has_own = any(p.is_own for p in engine.param_states)
    changed = is_new or _lacks_masters(engine) or has_own or not is_within or not held <= now
    return engine.context.session.agree("prepare()", changed, max)


def _release(earlier: list[Engine], model: nn.Module, config: Config) -> None:
    """Each weight goes from its bucket to shards of its own, so the model is never whole on a rank."""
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
    """The weight gets the dtype that it came in again, and the first rank's values."""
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


def _describe(engine: Engine) -> str:
    config = engine.config
    size = engine.context.mesh.size
    params = list(engine.model.parameters())
    counts = sum(param.numel() for param in params), sum(param.numel() for param in params if param.requires_grad)
    how = [f"stage {config.stage} on {size} rank{'s' * (size > 1)}", config.precision]
    how += [f"{name}={getattr(config, name)}" for name in _WORTH_SAYING if getattr(config, name)]
    line = f"{type(engine.model).__name__}, {counts[0]:,} parameters of which {counts[1]:,} train: {', '.join(how)}"
    defaults = config.file.defaults(config.stage, config.precision) if config.file else []
    return f"{line}. Not stated, and so by default: {', '.join(defaults)}" if defaults else line
