"""Builds a model's engine, with the features that its job needs and no others. This is the one list of them."""

from __future__ import annotations

import functools

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from zeroshard import _patches
from zeroshard.api import out_of_memory
from zeroshard.config import Config
from zeroshard.engine.attachments import Attachment
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.engine import Contexts, Engine
from zeroshard.engine.interop import clipping, ddp, generation
from zeroshard.engine.interop.direct_use import PreparedParameter, apply_custom_function
from zeroshard.engine.interop.forked import ForkedWeights
from zeroshard.engine.interop.guards import Guards
from zeroshard.engine.interop.recurrent import RecurrentLayers
from zeroshard.engine.interop.state_dicts import StateDicts
from zeroshard.engine.options import quantised, recompute
from zeroshard.engine.options.budget import Budgeting
from zeroshard.engine.options.cleared import FreeClearedGradients
from zeroshard.engine.options.compression import CompressedBucket, InputBucket
from zeroshard.engine.options.precision import MixedPrecision
from zeroshard.engine.setup.plan import PlannedParam, ShardingPlan
from zeroshard.engine.weights.classes import Intercepted, WeightViews
from zeroshard.memory.buffer import Kind
from zeroshard.optim.idle_experts import IdleExperts
from zeroshard.optim.rounding import RoundingSeeds
from zeroshard.process.hardware import is_accelerator


def build_engine(
    model: nn.Module, config: Config, plan: ShardingPlan, contexts: Contexts, budget: int | None
) -> Engine:
    """Shard a model in place and hook it. Every rank calls this, and it blocks. The hooks keep the engine alive."""
    engine = Engine(model, config, plan, contexts, functools.partial(_new_bucket, config, contexts), PreparedParameter)

    # What changes the model's tensors or methods, once.
    quantised.shard(engine, plan)
    has_dtensors = any(p.dtensor is not None for p in engine.param_states)
    if has_dtensors:
        from zeroshard.engine.options import dtensors  # which takes a while, so only here

        dtensors.install(engine)
    StateDicts(engine, {each.param for planned in plan.buckets for each in planned if each.part_of is not None})
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            ddp.bypass(module, engine, engine.undo)
            engine.wrappers.add(module)
    engine.hook_model()

    if engine.scheduler.reshards:
        generation.watch(engine)
    _add_extensions(engine)
    blocks = []
    if config.recompute:  # last, since it wraps the `forward` that a block has by then
        blocks = recompute.install(engine.roots[-1], config.units, config.recompute, engine.context.device, engine.undo)
    if budget is not None and any(p.param.requires_grad for p in engine.param_states):
        engine.extensions.add(Budgeting(engine, budget, blocks if config.recompute == "auto" else []))

    # What changes torch, for the life of the process. docs/internals/architecture.md lists every patch.
    _patches.hide_from_fast_paths(Intercepted, PreparedParameter)
    _patches.wrap_custom_functions(PreparedParameter, apply_custom_function)
    _patches.never_compile_by_itself(Attachment.__call__)
    clipping.watch()
    if is_accelerator(engine.context.device):
        _patches.add_notes(torch.OutOfMemoryError, out_of_memory.notes)
    if engine.is_split or has_dtensors:
        _patches.note_clipping()
    return engine


def _new_bucket(config: Config, contexts: Contexts, planned: list[PlannedParam]) -> Bucket:
    first = planned[0]
    context = contexts[first.expert_ranks]
    cls = Bucket
    if first.formats.sent and context.mesh.shard_size > 1:
        cls = InputBucket if first.formats.spares_weights and config.stage == 3 else CompressedBucket
    numels = [each.param.numel() for each in planned]
    return cls(first.name, context, numels, first.dtype, first.compute_dtype, config.stage < 3, first.formats)


def _add_extensions(engine: Engine) -> None:
    """Add what acts in every step. At each moment of engine/extensions.py they are called in this order."""
    config = engine.config
    context = engine.context
    add = engine.extensions.add

    add(engine.timer)
    add(Guards(engine))
    add(WeightViews(engine))
    if engine.autocast_dtype is not None:
        add(MixedPrecision(engine, engine.autocast_dtype))
    if any(isinstance(module, nn.RNNBase) for module in engine.model.modules()):
        add(RecurrentLayers(engine))
    if engine.reducer.listed_experts:
        add(IdleExperts(engine))
    if config.compact_state or config.compress_traffic:
        add(RoundingSeeds(engine))
    if context.on_host:
        add(ForkedWeights(engine))
    # On the CPU gradient shards stay, since new pages cost more than they save. So do offloaded ones.
    if is_accelerator(context.device) and Kind.GRADIENTS not in context.tiers.default:
        add(FreeClearedGradients(engine))
