"""`prepare`: the one added line."""

from __future__ import annotations

import os
import warnings
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from zeroshard import _compat, agreement, configfile, hardware
from zeroshard.comm import joining
from zeroshard.comm.native import Native
from zeroshard.comm.pairwise import Pairwise
from zeroshard.comm.transport import Mesh, Transport
from zeroshard.config import Config, resolve
from zeroshard.engine import initial
from zeroshard.engine.engine import Engine
from zeroshard.engine.initial import PREPARING
from zeroshard.engine.slot import slot_of
from zeroshard.engine.survey import COMPUTE_DTYPES, survey, widen_norm_buffers
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.memory import raw
from zeroshard.memory.placement import tiers_for
from zeroshard.optim import state
from zeroshard.optim.optimizer import PreparedOptimizer, adopt, adopt_later_optimizers
from zeroshard.optim.scaler import DynamicGradScaler
from zeroshard.tensor.backing import Home

Model = TypeVar("Model", bound=nn.Module)
ConfigSource = Config | str | os.PathLike[str] | None
_warned_slow: set[tuple[torch.device, torch.dtype]] = set()


@overload
def prepare(
    model: Model, optimizer: None = None, config: ConfigSource = None, **options: Any
) -> tuple[Model, None]: ...
@overload
def prepare(
    model: Model, optimizer: Optimizer, config: ConfigSource = None, **options: Any
) -> tuple[Model, PreparedOptimizer]: ...
def prepare(model: Any, optimizer: Any = None, config: ConfigSource = None, **options: Any) -> tuple[Any, Any]:
    """Shard a model and its optimizer over the ranks, in place, and return both. Every rank calls this.

    `config` is a `Config` or the path of a DeepSpeed or Accelerate file. Keywords override it.
    """
    link = _join(model, config, options)
    session = link.session
    with session.all_or_none(PREPARING):  # nothing changes until every rank has passed every check
        settings = resolve(config, options)
        _check_arguments(model, optimizer)
        optimizer = configfile.honour(settings.file, model, optimizer, session.size)
        device = _device_of(model)
        mesh = _mesh(settings, session.rank, session.size)
        plan = survey(model, settings, device)
        tiers = tiers_for(settings, device, link.wire.pool(device))
        description = agreement.describe(model, optimizer, settings, device.type)
    first = session.meet(PREPARING, description if session.rank == 0 else None)
    with session.all_or_none(PREPARING):
        agreement.compare(description, first or description, session.name(session.rank), session.name(0))
    link.server.clear(session.meet(PREPARING, link.server.dropped(), lambda a, b: sorted({*a} & {*b})))

    if session.watch is not None:
        session.watch.timeout = settings.timeout
    partners = settings.model_parallel_group
    home = Home(
        transport_for(device)(link, mesh, tiers.pool),
        tiers,
        joining.join(partners, settings.timeout).session if partners and partners.size() > 1 else None,
    )
    with session.writing(PREPARING), torch.no_grad():
        _shard(model, optimizer, settings, plan, home)
    tiers.pool.clear()
    raw.trim()
    _warn_if_slow(device, settings.precision)
    return model, optimizer


def transport_for(device: torch.device) -> type[Transport]:
    return Pairwise if device.type == "cpu" else Native


def _shard(model: nn.Module, optimizer: Optimizer | None, config: Config, plan: Any, home: Home) -> None:
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            _compat.disarm_ddp(module)
    if config.precision != "fp32":
        widen_norm_buffers(model)
    engine = Engine(model, config, plan, home, initial.broadcast_bucket)
    initial.broadcast_rest(model, home)
    engine.scaler = config.loss_scale or (DynamicGradScaler() if config.precision == "fp16" else None)
    adopt_later_optimizers()
    if optimizer is not None:
        adopt(optimizer)
        state.shard(optimizer)


def _join(model: Any, config: ConfigSource, options: dict[str, Any]) -> joining.Link:
    """Reach the other ranks before checking anything, so that they hear of an error on this one."""
    group = options.get("process_group", getattr(config, "process_group", None))
    if group is None and isinstance(model, DistributedDataParallel):
        group = model.process_group
    if not isinstance(group, dist.ProcessGroup | None):
        Config(process_group=group)  # raises; there is no telling which ranks to tell
    params = list(model.parameters()) if isinstance(model, nn.Module) else []
    device = params[0].device if params and not params[0].is_meta else hardware.local_device()
    if device.type not in ("cpu", "mps"):
        torch.accelerator.set_device_index(device)
    joining.start_process_group(device)
    return joining.join(group or _compat.world(), Config.timeout)


def _check_arguments(model: Any, optimizer: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ZeroshardError(f"prepare() takes a torch.nn.Module first, not a {type(model).__name__}.")
    if optimizer is None:
        return
    if not isinstance(optimizer, Optimizer):
        raise ZeroshardError(
            f"prepare() takes a torch.optim.Optimizer second, not a {type(optimizer).__name__}. "
            "Pass a Config as `config=`."
        )
    if isinstance(optimizer, torch.optim.SparseAdam) or hasattr(optimizer, "consolidate_state_dict"):
        raise ZeroshardError(
            f"{type(optimizer).__name__} cannot step sharded parameters, whose gradients are dense and whose state "
            "zeroshard shards itself. Use a plain optimizer, such as torch.optim.Adam."
        )
    own = set(model.parameters())
    held = [param for group in optimizer.param_groups for param in group["params"]]
    strangers = [param for param in held if param not in own and slot_of(param) is None]
    if strangers or own.isdisjoint(held):
        raise ZeroshardError(
            f"The optimizer has a parameter of shape {tuple((strangers or held)[0].shape)} that is not in this model. "
            "Build it from `model.parameters()`, after any change to the layers. For one optimizer over several "
            "models, prepare each model, and pass the optimizer with the last."
        )


def _device_of(model: nn.Module) -> torch.device:
    devices = {param.device: name for name, param in model.named_parameters() if not param.is_meta}
    if len(devices) > 1:
        (one, first), (other, second) = list(devices.items())[:2]
        raise ZeroshardError(
            f"{first} is on {one} but {second} is on {other}. Move the model to this rank's one device."
        )
    return next(iter(devices), None) or hardware.local_device()


def _mesh(config: Config, rank: int, size: int) -> Mesh:
    shards = 1 if config.stage == 0 else config.shard_size or size
    if size % shards:
        raise ZeroshardError(f"shard_size={shards} does not divide the group's {size} ranks. Choose one that does.")
    return Mesh(rank, size, shards)


def _warn_if_slow(device: torch.device, precision: str) -> None:
    dtype = COMPUTE_DTYPES[precision]
    if dtype is not None and (device, dtype) not in _warned_slow and not hardware.computes_natively(device, dtype):
        _warned_slow.add((device, dtype))
        warnings.warn(
            f"This {device.type} device has no fast {precision} arithmetic, so training will be much slower than with "
            'precision="fp32".',
            ZeroshardWarning,
            stacklevel=3,
        )
