"""Prepare: the one added line. It validates, has the ranks agree, chooses where shards will live, and shards."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from zeroshard import configfile
from zeroshard._compat import local_of
from zeroshard.api import autoep, autotp, breakdowns, building, cautions, float8, meshes, startup, validation
from zeroshard.api.assembly import build_engine
from zeroshard.api.startup import ConfigSource
from zeroshard.comm.connect import Connection
from zeroshard.comm.control.session import Session
from zeroshard.comm.health.advice import PREPARING
from zeroshard.comm.model_parallel import ModelParallel, all_or_none
from zeroshard.comm.transport import BucketTraffic
from zeroshard.config import Config, resolve
from zeroshard.engine.engine import Contexts, Engine, group_of
from zeroshard.engine.interop import ddp
from zeroshard.engine.options import quantised
from zeroshard.engine.setup import initial_values
from zeroshard.engine.setup.divisions import divisions_of
from zeroshard.engine.setup.plan import ShardingPlan, plan_sharding, upcast_norm_buffers
from zeroshard.engine.setup.staging import Staging, staging_of
from zeroshard.errors import ZeroshardError
from zeroshard.layout.estimate import estimate
from zeroshard.memory import meter, pinned, placement, raw
from zeroshard.memory.buffer import HOST, Kind, Tiers
from zeroshard.optim import adam, adoption, state
from zeroshard.process import hardware
from zeroshard.tensor.context import ShardContext

Model = TypeVar("Model", bound=nn.Module)


class _Job(NamedTuple):
    """What `prepare` was asked for, once this rank has checked it."""

    model: nn.Module
    optimizer: Optimizer | None
    config: Config
    device: torch.device
    plan: ShardingPlan
    budget: int | None  # bytes


def prepare(
    model: Model, optimizer: Optimizer | None = None, config: ConfigSource = None, **options: Any
) -> tuple[Model, Any]:
    """Shard a model and its optimizer over the ranks, in place, and return both. Every rank calls this, and it blocks.

    Args:
        model: The same model on every rank. All get the first rank's weights and buffers.
        optimizer: Any torch optimizer of its parameters. One that is built later is taken over too.
        config: A `Config`, or the path of a DeepSpeed or Accelerate file. After `sharded_init`, it defaults to the
            options that were given there.
        options: Any fields of `Config`, such as `stage=3`. They override `config`.
    """
    staging = staging_of(model) if isinstance(model, nn.Module) else None
    if staging is not None and config is None:
        config = staging.config
    device = startup.chosen_device(config, options) or _device_of(model, staging)
    ddp_group = model.process_group if isinstance(model, DistributedDataParallel) else None
    options = options | _adapt(model, optimizer, config, options, device)
    mesh_setup = meshes.MeshSetup(model, config, options)
    connection = startup.join(config, options, device, ddp_group)
    with connection.session.uninterrupted(PREPARING), connection.session.naming_deaths(PREPARING):
        mesh_setup.connect(connection.session)
        job = _prepare(model, optimizer, config, options, device, connection, mesh_setup)
    if autotp.size_for(model, job.config) > 1 or autoep.size_in(job.config) > 1:
        autotp.accept_whole_weights(model)
    autotp.check_first_inputs(model, job.config)
    breakdowns.print_if_asked(model)
    cautions.warn(model, job.optimizer, job.config, job.plan, device)
    return model, job.optimizer


def _adapt(
    model: nn.Module, optimizer: Optimizer | None, config: ConfigSource, options: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    """Make the changes to a model that other libraries' features need, and return the options that follow."""
    try:
        resolved = resolve(config, options)
    except ZeroshardError:  # `_prepare` raises it again, on every rank
        return {}
    if not isinstance(model, nn.Module):
        return {}
    float8.unwrap_weights(model, optimizer)
    autoep.split(model, optimizer, resolved, device)
    return autotp.split(model, optimizer, resolved, device)


def _prepare(
    model: nn.Module,
    optimizer: Optimizer | None,
    config: ConfigSource,
    options: dict[str, Any],
    device: torch.device,
    connection: Connection,
    mesh_setup: meshes.MeshSetup,
) -> _Job:
    session = connection.session

    # Nothing changes until every rank has passed every check.
    with all_or_none(mesh_setup.sessions, PREPARING):
        job = _validate(model, optimizer, resolve(config, options), device, connection)
        mesh_setup.check(device)
        description = validation.describe(model, job.optimizer, job.config, device.type, job.plan.divisions)
    _agree(description, mesh_setup.sessions)
    model_parallel = mesh_setup.classify_dimensions(model, job.config)
    staging = staging_of(model)
    job, tiers = _place(job, connection, staging)
    if hardware.is_accelerator(device) and (job.config.compact_state or job.config.compress_traffic):
        tiers.kernels_on_device = startup.gpu_kernels(job.config, connection, device)

    moves = staging is not None or any(param.device != device for param in model.parameters() if not param.is_meta)
    if building.on_meta(model):
        building.materialise(model, building.new_staging(job.config, connection, device), job.plan.divisions)
    contexts = _make_contexts(job, connection, tiers, model_parallel)
    with session.failing_together(PREPARING), torch.no_grad():
        _shard(job, contexts)
        if moves:
            _move_the_rest(job)

    contexts[None].preload_cpu_kernels(compact=job.config.compact_state or job.config.compress_traffic)
    tiers.pool.clear()
    pinned.release_dropped()
    raw.trim()
    return job


def _device_of(model: object, staging: Staging | None) -> torch.device:
    if staging is not None:
        return staging.context.device
    params = model.parameters() if isinstance(model, nn.Module) else iter(())
    device = next((param.device for param in params if not param.is_meta), None)
    return device or hardware.local_device()


def _validate(
    model: nn.Module, optimizer: Optimizer | None, config: Config, device: torch.device, connection: Connection
) -> _Job:
    """Check this rank's arguments, and plan the buckets and units."""
    validation.check_arguments(model, optimizer)
    validation.check_devices(model, config)
    float8.check(model, config)
    optimizer = configfile.apply_sections(
        config.file, model, optimizer, connection.session.size * autotp.size_in(config)
    )
    startup.mesh_for(config, connection)  # refuses a shard_size that does not fit
    plan = plan_sharding(model, config, device, divisions_of(model, config, connection.session.group))
    if optimizer is not None and config.compact_state:
        compact = {planned.outer for bucket in plan.buckets for planned in bucket if planned.formats.stored}
        if any(param in compact for group in optimizer.param_groups for param in group["params"]):
            adam.refuse_others(optimizer, getattr(optimizer, "_unprepared", type(optimizer)))
    building.initialisers(model)  # refuses a meta tensor that nothing would fill
    return _Job(model, optimizer, config, device, plan, placement.budget_bytes(config, device))


def _agree(description: validation.Description, sessions: list[Session]) -> None:
    """Raise on every rank if any has another model, optimizer or options than the first of its process group."""
    session = sessions[0]
    first = session.agree(PREPARING, description if session.rank == 0 else None)
    with all_or_none(sessions, PREPARING):
        validation.compare(description, first or description, session.name(session.rank), session.name(0))


def _place(job: _Job, connection: Connection, staging: Staging | None) -> tuple[_Job, Tiers]:
    """Choose the tier for each kind of shard. A budget may also raise the job's stage."""
    session = connection.session
    config = job.config
    mesh = startup.mesh_for(config, connection)
    baseline = _memory_without(job.model, job.device) if staging is None else staging.baseline
    needs_at = functools.partial(
        estimate,
        job.plan.shapes(),
        ranks=mesh.size,
        set_size=mesh.shard_size,
        moments=placement.moments_of(job.optimizer),
    )
    budget = None if job.budget is None else session.agree(PREPARING, job.budget, min)
    with session.all_or_none(PREPARING):
        if budget:
            config = dataclasses.replace(config, stage=placement.stage_within(budget, config, job.device, needs_at))
        pool = connection.p2p.pool(job.device)
        tiers = placement.tiers_for(config, job.device, pool, budget, baseline, needs_at(config.stage))
        on_host = sum(local_of(p).nbytes for p in job.model.parameters() if p.is_cpu) if staging is None else 0
        placement.refuse_if_the_host_is_full(tiers, config, needs_at(config.stage), freed=on_host)
    return job._replace(config=config, budget=budget), tiers


def _make_contexts(job: _Job, connection: Connection, tiers: Tiers, model_parallel: ModelParallel | None) -> Contexts:
    config = job.config
    is_plain = not (config.compact_state or config.compress_traffic)
    masters_stay = config.stage == 3 and is_plain and tiers.params_stay_put and Kind.PARAMETERS not in tiers.default
    groups = {first.expert_ranks: first.division and first.division.expert_group for first, *_ in job.plan.buckets}
    contexts = {}
    for key, group in ({None: None} | groups).items():
        experts, replicas = meshes.experts_in(group, connection.session) if group else (None, None)
        transport = startup.new_transport(config, connection, tiers.pool, replicas)
        if masters_stay:
            transport.place_masters_in_shared_memory()
        contexts[key] = ShardContext(transport, tiers, group_of(connection).tensors, model_parallel, experts)
    return contexts


def _shard(job: _Job, contexts: Contexts) -> None:
    """Shard the model and the optimizer's state, and from now on notice optimizers and DDP wrappers that come later."""
    context = contexts[None]
    context.session.set_timeout(job.config.timeout)
    configfile.note_use(job.config.file)
    configfile.note_options(job.config)
    ddp.disarm_wrappers(job.model)
    if job.config.precision != "fp32":
        upcast_norm_buffers(job.model)

    plain = [each.param for bucket in job.plan.buckets for each in bucket if each.dtensor is each.part_of is None]
    for group in context.model_parallel.tensor_groups if context.model_parallel else ():
        initial_values.broadcast_replicated(plain, group, job.device)
    engine = build_engine(job.model, job.config, job.plan, contexts, job.budget)
    initial_values.broadcast_rest(job.model, context, {*job.plan.ignored, *job.plan.divisions})

    ddp.watch_later_wrappers()
    adoption.adopt_every_optimizer()
    if job.optimizer is not None:
        adoption.adopt(job.optimizer)
        state.shard(job.optimizer)
    _warm_up(engine)
    with context.session.mutation(PREPARING):
        pass  # past it, every rank has the shards that another may ask for


def _warm_up(engine: Engine) -> None:
    """Have each transport set up what the first step will need."""
    trained = {p.bucket for p in engine.param_states if p.param.requires_grad}
    needs_all_to_all = any(isinstance(optimizer, torch.optim.Muon) for optimizer in engine.optimizers)
    for context in engine.contexts.values():
        buckets = [
            BucketTraffic(bucket.shard_numel, bucket.compute_dtype, bucket in trained, bucket.is_compressed)
            for bucket in engine.buckets
            if bucket.context is context and (bucket in trained or not bucket.resident)
        ]
        context.transport.warm_up(buckets, needs_all_to_all)


def _move_the_rest(job: _Job) -> None:
    """The shards were made on the device. Buffers, and the parameters and state that stay whole, follow them."""
    quantised.move_small_parts(job.model, job.device)
    job.model.to(job.device)
    if job.optimizer is not None:
        state.move_whole_state(job.optimizer)


def _memory_without(model: nn.Module, device: torch.device) -> int:
    """The memory that a budget does not count: on the CPU, all that the process holds but the model."""
    if device != HOST:
        return 0
    return meter.in_use(device) - sum(local_of(param).nbytes for param in model.parameters() if not param.is_meta)
