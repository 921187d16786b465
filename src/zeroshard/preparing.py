"""`prepare`, the one added line, and `sharded_init`, which may come before it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from zeroshard import _compat, agreement, building, configfile, hardware
from zeroshard.comm import joining
from zeroshard.comm.native import Native
from zeroshard.comm.pairwise import Pairwise
from zeroshard.comm.server import dropped_by_all
from zeroshard.comm.session import PREPARING
from zeroshard.comm.transport import Mesh, Transport
from zeroshard.comm.window import open_window
from zeroshard.config import Config, resolve
from zeroshard.engine import ddp, initial
from zeroshard.engine.engine import Engine
from zeroshard.engine.slot import slot_of
from zeroshard.engine.staging import BUILDING, Staging, staging_of
from zeroshard.engine.survey import COMPUTE_DTYPES, Survey, survey, widen_norm_buffers
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.estimate import estimate
from zeroshard.memory import meter, placement, raw
from zeroshard.memory.buffer import HOST, Kind
from zeroshard.optim import state
from zeroshard.optim.optimizer import adopt, adopt_later_optimizers
from zeroshard.optim.scaler import DynamicGradScaler
from zeroshard.tensor.backing import Home

Model = TypeVar("Model", bound=nn.Module)
ConfigSource = Config | str | os.PathLike[str] | None
_warned_slow: set[tuple[torch.device, torch.dtype]] = set()


def prepare(
    model: Model, optimizer: Optimizer | None = None, config: ConfigSource = None, **options: Any
) -> tuple[Model, Any]:
    """Shard a model and its optimizer over the ranks, in place, and return both. Every rank calls this.

    `config` is a `Config` or the path of a DeepSpeed or Accelerate file. Keywords override it. After `sharded_init`,
    it defaults to the options given there.
    """
    is_module = isinstance(model, nn.Module)
    staging = staging_of(model) if is_module else None
    config = staging.config if staging and config is None else config
    devices = [param.device for param in model.parameters() if not param.is_meta] if is_module else []
    device = _chosen_device(config, options) or (staging.home.device if staging else _models_device(devices))
    moves = staging is not None or any(each != device for each in devices)
    link = _join(config, options, device, model.process_group if isinstance(model, DistributedDataParallel) else None)
    session = link.session

    with session.all_or_none(PREPARING):  # nothing changes until every rank has passed every check
        settings = resolve(config, options)
        _check_arguments(model, optimizer)
        _check_devices(model, settings)
        optimizer = configfile.honour(settings.file, model, optimizer, session.size)
        _mesh(settings, link)
        plan = survey(model, settings, device)
        building.initialisers(model)
        description = agreement.describe(model, optimizer, settings, device.type)
        limit = placement.budget_bytes(settings, device)
    first = session.meet(PREPARING, description if session.rank == 0 else None)
    with session.all_or_none(PREPARING):
        agreement.compare(description, first or description, session.name(session.rank), session.name(0))
    link.server.clear(session.meet(PREPARING, link.server.dropped(), dropped_by_all))

    mesh, baseline = _mesh(settings, link), staging.baseline if staging else _baseline(model, device)
    needs = functools.partial(estimate, plan.shapes(), ranks=mesh.size, shards=mesh.shards, moments=_moments(optimizer))
    limit = limit and session.meet(PREPARING, limit, min)
    with session.all_or_none(PREPARING):
        if limit:
            settings = dataclasses.replace(settings, stage=placement.stage_within(limit, settings, device, needs))
        tiers = placement.tiers_for(settings, device, link.wire.pool(device), limit, baseline, needs(settings.stage))
    if building.on_meta(model):
        building.materialise(model, _staging(settings, link, device))

    home = Home(transport_for(device)(link, mesh, tiers.pool), tiers, _partners(settings))
    if (
        settings.stage == 3
        and isinstance(home.transport, Pairwise)
        and tiers.roomy
        and not tiers.default.get(Kind.PARAMETERS)
    ):
        home.window = open_window(link, mesh)
    with session.failing_together(PREPARING), torch.no_grad():
        _shard(model, optimizer, settings, plan, home)
        if moves:
            _move_the_rest(model, optimizer, device)
    if device == HOST:
        tiers.cpu_kernels()  # loading them takes memory for a moment, which must not fall on a step's peak
    tiers.pool.clear()
    raw.trim()
    _warn_if_slow(device, settings.precision)
    _warn_if_left_on_the_cpu(device, settings)
    return model, optimizer


@contextlib.contextmanager
def sharded_init(config: ConfigSource = None, **options: Any) -> Iterator[None]:
    """Within it, a model is sharded as it is built, and is never whole on any rank. `prepare` follows.

    It takes `prepare`'s options, with stage 3 as the default, and hands them on. Every rank builds the same model, and
    gets the weights that the first rank's seed would give without it.
    """
    device = _chosen_device(config, options) or hardware.local_device()
    link = _join(config, options, device)
    with link.session.all_or_none(BUILDING):
        from_scratch = config is None and configfile.handed_on() is None
        settings = resolve(config, {"stage": 3} | options if from_scratch else options)
        if settings.device is not None:
            hardware.find_device(settings.device)
    with building.building(_staging(settings, link, device)):
        yield


def transport_for(device: torch.device) -> type[Transport]:
    return Pairwise if device.type == "cpu" else Native


def _staging(config: Config, link: joining.Link, device: torch.device) -> Staging:
    baseline = meter.in_use(device) if device == HOST else 0
    with link.session.all_or_none(BUILDING):
        mesh, limit = _mesh(config, link), placement.budget_bytes(config, device)
        tiers = placement.tiers_for(config, device, link.wire.pool(device), limit, baseline, None)
    if device == HOST:
        tiers.cpu_kernels()  # while there is no model yet
    return Staging(config, Home(transport_for(device)(link, mesh, tiers.pool), tiers, None), baseline)


def _shard(model: nn.Module, optimizer: Optimizer | None, config: Config, plan: Survey, home: Home) -> None:
    if home.session.watch is not None:
        home.session.watch.timeout = config.timeout
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            _compat.disarm_ddp(module)
    if config.precision != "fp32":
        widen_norm_buffers(model)
    engine = Engine(model, config, plan, home, initial.fill)
    initial.broadcast_rest(model, home)
    engine.scaler = config.loss_scale or (DynamicGradScaler() if config.precision == "fp16" else None)
    adopt_later_optimizers()
    ddp.watch_later_wrappers()
    if optimizer is not None:
        adopt(optimizer)
        state.shard(optimizer)
    # Past this meeting, every rank has the shards that another may ask for.
    with home.session.writing(PREPARING, home.server.dropped(), dropped_by_all) as dropped:
        home.server.clear(dropped)


def _models_device(devices: list[torch.device]) -> torch.device:
    return devices[0] if devices else hardware.local_device()


def _move_the_rest(model: nn.Module, optimizer: Optimizer | None, device: torch.device) -> None:
    """The shards were made on the device. Buffers, and the parameters and state that stay whole, follow them."""
    model.to(device)
    if optimizer is not None:
        state.move_whole_state(optimizer)


def _unchecked_option(name: str, config: ConfigSource, options: dict[str, Any]) -> Any:
    """An option that is needed to reach the other ranks, and so before the checks. No config file sets one."""
    return options.get(name, getattr(config, name, None))


def _chosen_device(config: ConfigSource, options: dict[str, Any]) -> torch.device | None:
    """None without the `device` option, and also for a wrong one, which the checks then refuse on every rank."""
    try:
        wanted = Config(device=_unchecked_option("device", config, options)).device
        return None if wanted is None else hardware.find_device(wanted)
    except ZeroshardError:
        return None


def _join(config: ConfigSource, options: dict[str, Any], device: torch.device, default: Any = None) -> joining.Link:
    """Reach the other ranks before checking anything, so that they hear of an error on this one."""
    group = _unchecked_option("process_group", config, options) or default
    if not isinstance(group, dist.ProcessGroup | None):
        Config(process_group=group)  # raises; there is no telling which ranks to tell
    if hardware.is_accelerator(device):
        torch.accelerator.set_device_index(device)
    joining.start_process_group(device)
    return joining.join(group or _compat.world(), Config.timeout)


def _partners(config: Config) -> Any:
    group = config.model_parallel_group
    return joining.join(group, config.timeout).session if group and group.size() > 1 else None


def _baseline(model: nn.Module, device: torch.device) -> int:
    """The memory that a budget does not count: on the CPU, all that the process holds but the model."""
    weights = sum(param.nbytes for param in model.parameters() if not param.is_meta)
    return meter.in_use(device) - weights if device == HOST else 0


def _moments(optimizer: Optimizer | None) -> int:
    """How many tensors of each parameter's size the optimizer will keep, or a guess."""
    if isinstance(optimizer, torch.optim.SGD):
        return int(any(group["momentum"] for group in optimizer.param_groups))
    return 0 if optimizer is None else 2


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


def _check_devices(model: nn.Module, config: Config) -> None:
    if config.device is not None:
        hardware.find_device(config.device)
        return
    devices = {param.device: name for name, param in model.named_parameters() if not param.is_meta}
    if len(devices) > 1:
        (one, first), (other, second) = list(devices.items())[:2]
        raise ZeroshardError(
            f"{first} is on {one} but {second} is on {other}. Name this rank's one device with the `device` option."
        )


def _mesh(config: Config, link: joining.Link) -> Mesh:
    rank, size = link.session.rank, link.session.size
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


def _warn_if_left_on_the_cpu(device: torch.device, config: Config) -> None:
    if device == HOST and config.device is None and (accelerator := hardware.accelerator_type()):
        warnings.warn(
            f"The model is on the CPU and will train there, though this machine has a {accelerator} device. "
            f'Pass device="{accelerator}" to move it there bucket by bucket, or device="cpu" to stay.',
            ZeroshardWarning,
            stacklevel=3,
        )
