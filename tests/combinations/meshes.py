"""Runs a plan that splits the model over a mesh. The oracle is the unsplit model on the whole batch."""

import contextlib
import functools
import warnings

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.paths import DEVICE
from support.ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

import zeroshard
from combinations.comparing import as_weights, require_close, require_equal
from combinations.models import EXPERTS, optimizers_for, with_experts
from combinations.plans import MAX_NORM, completed, rounds
from zeroshard.checkpoint.exporting import export_checkpoint

_BATCH = 24
_SCHEDULES = {"GPipe": ScheduleGPipe, "1F1B": Schedule1F1B}


def check(plan, folder, seconds):
    model = with_experts(plan)
    optimizers, start, is_rounded = optimizers_for(model, plan.optimizer), as_weights(model.state_dict()), False
    for number, phase in enumerate(plan.phases):
        is_rounded |= rounds(phase.options)
        expected = {}
        for step in phase.steps:
            tokens = _batch(plan, step)
            _loss(model(tokens), tokens).backward()
            expected[f"norm {step}"] = _clip_and_step(model, optimizers)
        expected |= as_weights(model.state_dict())
        results = on_ranks(phase.ranks, _run_phase, plan, number, folder, seconds=seconds)
        for rank, (seen, replicated) in enumerate(results):
            where = f"phase {number}, rank {rank}"
            require_close(seen, expected, start, is_rounded, where)
            require_equal(replicated, seen, f"{where}: a replicated weight beside the export", subset=True)


def split(plan, phase):
    """Return this rank's part of the model, its mesh, and the options that describe them."""
    model = with_experts(plan).to(DEVICE)
    mesh = _mesh(pp=phase.pp, dp=phase.dp, tp=phase.tp)
    options = {"process_group": mesh["dp"]}
    if phase.plain_groups:
        options = {"process_group": mesh.get_group("dp"), "model_parallel_group": mesh.get_group("pp")}
    if phase.tp > 1:
        styles = {"4": ColwiseParallel(output_layouts=Replicate())}
        for block in "13":
            styles |= {f"{block}.up": ColwiseParallel(), f"{block}.down": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], styles)
        # Logits that were divided unevenly keep their padding's strides, which torch 2.11's pipeline refuses.
        model[4].register_forward_hook(lambda module, args, logits: logits.contiguous())
    mixture = model[2]
    if phase.pp > 1:
        model = model[phase.cut :] if mesh.get_local_rank("pp") else model[: phase.cut]
    if phase.ep > 1:
        _split_experts(mixture, plan, phase)
        if mixture in model and not any(isinstance(param, DTensor) for param in mixture.parameters()):
            options["experts"] = {mixture.experts: mixture.group}
    return model, mesh, options


def _split_experts(mixture, plan, phase):
    ep = _mesh(pp=phase.pp, copies=phase.dp // phase.ep, ep=phase.ep, tp=phase.tp)["ep"]
    mixture.group, experts, count = ep.get_group(), mixture.experts, EXPERTS // phase.ep
    first = ep.get_local_rank() * count
    if plan.listed:
        del experts[first + count :], experts[:first]
    elif phase.dtensors:
        experts.weight = nn.Parameter(distribute_tensor(experts.weight, ep, [Shard(0)]))
    else:
        experts.weight = nn.Parameter(experts.weight.detach()[first : first + count].clone())


def _run_phase(plan, number, folder):
    """Return the norms with the exported weights, and the weights that this rank has in common with others."""
    warnings.simplefilter("ignore")
    phase = plan.phases[number]
    model, mesh, options = split(plan, phase)
    optimizers, seen = optimizers_for(model, plan.optimizer), {}
    zeroshard.prepare(model, optimizers[0], **completed(phase.options, folder), **options)
    if number:
        zeroshard.load(f"{folder}/checkpoint", model, optimizers)
    if phase.pp > 1:
        backward = _pipelined(model, mesh, phase)
    else:
        backward = functools.partial(_in_two_passes, model, optimizers[0], phase)

    for step in phase.steps:
        tokens = _batch(plan, step).chunk(phase.dp)[mesh.get_local_rank("dp")].to(DEVICE)
        backward(tokens)
        seen[f"norm {step}"] = _clip_and_step(model, optimizers)
        if phase.generates:
            with torch.no_grad():
                for _ in range(3):
                    model(tokens)
            with zeroshard.offloaded(model):
                pass

    zeroshard.save(f"{folder}/checkpoint", model, optimizers, background=phase.background)
    if phase.plain_groups and phase.ep == 1:  # `export` would write each stage by itself
        exported = f"{folder}/export-{dist.get_rank()}"
        zeroshard.save(f"{folder}/last", model)  # which waits for the save before it
        export_checkpoint(f"{folder}/checkpoint", exported)
    else:
        exported = f"{folder}/export"
        zeroshard.export(exported, model)
    seen |= as_weights(load_file(f"{exported}/model.safetensors"))
    state = model.state_dict()
    names = [name for name in state if not isinstance(state[name], DTensor) and ".experts." not in name]
    return seen, as_weights({name: state[name] for name in names})


def _pipelined(model, mesh, phase):
    """Return a function that runs a batch through the pipeline, forward and backward."""
    stage = PipelineStage(model, mesh.get_local_rank("pp"), 2, torch.device(DEVICE), group=mesh.get_group("pp"))
    schedule = _SCHEDULES[phase.schedule](stage, 2, loss_fn=_loss)

    def backward(tokens):
        with model.no_sync() if phase.no_sync else contextlib.nullcontext():
            if stage.is_first:
                schedule.step(tokens)
            else:
                schedule.step(target=tokens)

    return backward


def _in_two_passes(model, optimizer, phase, tokens):
    first, second = tokens.chunk(2)
    with model.no_sync() if phase.no_sync else contextlib.nullcontext():
        optimizer.backward(_loss(model(first), first) / 2)
    optimizer.backward(_loss(model(second), second) / 2)


@functools.cache
def _mesh(**sizes):
    return init_device_mesh(DEVICE, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _batch(plan, step):
    return torch.randint(plan.words, (_BATCH, EXPERTS), generator=torch.Generator().manual_seed(step))


def _loss(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(1, 1).flatten())


def _clip_and_step(model, optimizers):
    norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return norm.detach().cpu()
