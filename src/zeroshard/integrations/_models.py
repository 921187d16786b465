"""What every framework needs of a prepared model, where it would have used DDP's wrapper."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import Config, ZeroshardError, ZeroshardWarning, _compat
from zeroshard.checkpoint import saving
from zeroshard.checkpoint.training_state import undistributed
from zeroshard.comm.control.meetings import Meetings, Wish
from zeroshard.comm.control.session import Session
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.control.votes import Json, if_alike
from zeroshard.comm.tape import Kind
from zeroshard.engine.engine import engine_of, engines_in
from zeroshard.engine.param import state_of
from zeroshard.integrations import _saved_dtypes
from zeroshard.memory.buffer import HOST
from zeroshard.tensor import parts

_PATIENCE = 60.0  # seconds
_WORTH_SAYING = (
    "shard_size",
    "offload_optimizer",
    "offload_params",
    "memory_budget",
    "compact_state",
    "compress_traffic",
)
_configs: weakref.WeakKeyDictionary[nn.Module, Config] = weakref.WeakKeyDictionary()


def is_prepared(model: nn.Module) -> bool:
    return len(engines_in(model)) == 1


def on_device(config: Config, device: torch.device | None) -> Config:
    """The config with the framework's device, unless it names one itself."""
    return dataclasses.replace(config, device=device) if config.device is None else config


def prepare_once(model: nn.Module, optimizer: Optimizer | None, config: Config) -> None:
    """A framework sets a model up for each run. One that the script prepared by itself keeps its own options."""
    if is_prepared(model):
        if _configs.get(model, config) == config:
            return
        zeroshard.release(model)
    zeroshard.prepare(model, optimizer, config)
    _configs[model] = config
    _saved_dtypes.install(model, host_state)
    if dist.get_rank() == 0:
        print(f"zeroshard: {_describe(model)}", file=sys.stderr, flush=True)


def _describe(model: nn.Module) -> str:
    engine = engine_of(model, "prepare")
    config = engine.config
    mesh = engine.context.mesh
    params = list(model.parameters())
    counts = sum(param.numel() for param in params), sum(param.numel() for param in params if param.requires_grad)
    how = [f"stage {config.stage} on {mesh.size} rank{'s' * (mesh.size > 1)}", config.precision]
    how += [f"{name}={getattr(config, name)}" for name in _WORTH_SAYING if getattr(config, name)]
    return f"{type(model).__name__}, {counts[0]:,} parameters of which {counts[1]:,} train: {', '.join(how)}"


def all_have_come(session: Session, operation: str, token: Json = None) -> bool:
    """For a call that one rank alone may make: whether all are making it now, with the same token.

    It blocks until they are, or until one is seen to wait elsewhere. A main process, which is the one that scripts
    let act alone, waits a minute at most. All get the same answer.
    """
    if not isinstance(session, TreeSession):
        return True
    with session.uninterrupted(operation):
        session.finish_failed_backward()
        patience = _PATIENCE if os.environ.get("LOCAL_RANK", "0") == "0" else math.inf
        wish = Wish(operation, max(Kind) + 1, patience)
        return session.shared(Meetings).meet(wish, [operation, token], if_alike) is not None


def can_save_sharded(model: nn.Module, optimizers: Sequence[Optimizer], otherwise: str) -> bool:
    """If `zeroshard.save` would refuse them, this warns, and adds `otherwise`. Every rank calls it, and it blocks."""
    cause = saving.obstacle(model, optimizers)
    if cause is not None:
        warnings.warn(f"{otherwise} The cause: {cause}", ZeroshardWarning, stacklevel=2)
    return cause is None


def parameters_of(optimizer: Optimizer) -> set[nn.Parameter]:
    return {param for group in optimizer.param_groups for param in group["params"]}


def accumulating(model: nn.Module, config: Config) -> contextlib.AbstractContextManager[Any]:
    """For a backward pass that no step follows. `no_sync` keeps whole gradients, which stages 2 and 3 must not."""
    no_sync = getattr(model, "no_sync", None)
    return no_sync() if no_sync is not None and config.stage < 2 else contextlib.nullcontext()


def share_buffers(model: nn.Module) -> None:
    """Give every rank rank 0's buffers, after a step.

    DDP does so before the next forward pass, to the same effect. There it would stop one rank from evaluating alone.
    """
    session = engine_of(model, "a step").context.session
    if session.size == 1:
        return
    kinds: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for buffer in model.buffers():
        if buffer.numel() and buffer.layout == torch.strided:
            # Through `data`, since the graph of another optimizer's loss may still hold the buffer.
            kinds.setdefault((buffer.dtype, buffer.device), []).append(buffer.data)
    for buffers in kinds.values():
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
        dist.broadcast(flat.view(torch.uint8), group=session.group, group_src=0)
        if session.rank != 0:
            for buffer, values in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.copy_(values.view(buffer.shape))


def sharded_state(model: nn.Module) -> dict[str, Any]:
    """The state dict with the parameters themselves in it, for a rank that runs a save's hooks but writes nothing."""
    signature = inspect.signature(model.state_dict).parameters
    takes_it = "keep_vars" in signature or any(each.kind is each.VAR_KEYWORD for each in signature.values())
    return model.state_dict(keep_vars=True) if takes_it else model.state_dict()


def host_state(
    model: nn.Module,
    wanted: Callable[[str, nn.Parameter], bool] | None = None,
    exact: bool = False,
    together: bool = False,
) -> dict[str, Any]:
    """The state dict in host memory. The device holds one whole parameter at a time, and tied ones stay tied.

    Unless it must be `exact`, each weight has the dtype that it came in, and not that of its master. DTensors are
    joined if the other ranks take part, as `together` says, and else refused.
    """
    state = sharded_state(model)
    copies = {}
    for key, value in list(state.items()):
        if not isinstance(value, nn.Parameter):
            state[key] = value.detach().cpu() if isinstance(value, torch.Tensor) else value
        elif wanted is not None and not wanted(key, value):
            del state[key]
        elif _compat.inner_tensors(value) is not None:
            state[key] = parts.with_whole_parts(value.detach(), HOST)
        else:
            if value not in copies:
                p = state_of(value)
                dtype = value.dtype if exact or p is None else p.original_dtype
                if p is not None and p.division is not None and not (together and p.dtensor is not None):
                    raise ZeroshardError(
                        f"{key} is divided between ranks, so one rank cannot save it. Call zeroshard.export() or "
                        "zeroshard.save() on every rank."
                    )
                with zeroshard.gathered(value):
                    copies[value] = undistributed(value).detach().to("cpu", dtype, copy=True)
            state[key] = copies[value].detach()
    return state


def joined_state(model: nn.Module, writes: bool, exact: bool = False) -> dict[str, Any]:
    """As `host_state`, for a model that `autotp_size` has split. Every rank calls this, and a writer gets the state."""
    if not all_have_come(engine_of(model, "saving").context.sessions[-1], "saving the weights"):
        raise ZeroshardError("With autotp_size, no rank has whole weights. Save the model on every rank, not on one.")
    if writes:
        return host_state(model, exact=exact, together=True)
    for param in dict.fromkeys(value for value in sharded_state(model).values() if _compat.is_dtensor(value)):
        undistributed(param)
    return {}


def checkpoint_state(model: nn.Module, writes: bool) -> dict[str, Any]:
    """For a checkpoint that every rank assembles and one writes. Training goes on from it, so it has the masters."""
    return host_state(model, exact=True) if writes else sharded_state(model)
