"""torch's pipeline schedules over two stages of two ranks each, against the unsplit model."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from support import meshes, paths
from support.meshes import MAX_NORM, adamw, assert_norms, assert_weights, mesh_of, network, oracle, prepared, sgd
from torch import nn
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleInterleavedZeroBubble,
    SplitPoint,
    pipeline,
)
from torch.nn.parallel import DistributedDataParallel

import zeroshard

pytestmark = pytest.mark.ranks(4)
MICRO_BATCHES = 2


def stage_of(mesh, cut=2):
    """A slice of a Sequential keeps its layers' names."""
    return network()[:cut] if mesh.get_local_rank("pp") == 0 else network()[cut:]


def train(model, optimizer, mesh, schedule=ScheduleGPipe, steps=range(3), around=contextlib.nullcontext, clip=None):
    index = mesh.get_local_rank("pp")
    stage = PipelineStage(model, index, 2, torch.device(paths.DEVICE), group=mesh.get_group("pp"))
    schedule = schedule(stage, MICRO_BATCHES, loss_fn=meshes.cross_entropy)
    norms = []
    for step in steps:
        tokens = meshes.batch(step, mesh.get_group("dp"))
        with around():
            schedule.step(target=tokens) if index else schedule.step(tokens)
        norms.append((clip(MAX_NORM) if clip else nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
def test_weights_and_norms_are_the_unsplit_models(schedule, stage):
    mesh = mesh_of(pp=2, dp=2)
    for make_optimizer in (sgd, adamw):
        weights, norms = oracle(network(), make_optimizer)
        model, optimizer = prepared(stage_of(mesh), make_optimizer, process_group=mesh["dp"], stage=stage)
        assert_norms(train(model, optimizer, mesh, schedule), norms)
        assert_weights(model, weights)


def test_options_may_name_a_class_that_only_another_stage_has():
    mesh = mesh_of(pp=2, dp=2)
    classes = {"keep_fp32": [nn.Embedding], "units": [nn.LayerNorm]}
    model, optimizer = prepared(stage_of(mesh), process_group=mesh["dp"], stage=3, **classes)
    train(model, optimizer, mesh)
    assert_weights(model, oracle(network(), sgd)[0])


@pytest.mark.parametrize("how", ["no_sync", "no_sync and our clip", "ddp before", "ddp after"])
def test_it_reduces_once_a_step_when_asked(how):
    mesh = mesh_of(pp=2, dp=2)
    weights, norms = oracle(network())
    bare = model = stage_of(mesh)
    if how == "ddp before":
        model = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    _, optimizer = prepared(model, process_group=mesh.get_group("dp"), model_parallel_group=mesh.get_group("pp"))
    if how == "ddp after":
        model = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    around = contextlib.nullcontext if "ddp" in how else model.no_sync
    backward = optimizer._engines[0].group.backward.running
    before = backward.count
    clip = optimizer.clip_grad_norm if "our" in how else None
    assert_norms(train(model, optimizer, mesh, Schedule1F1B, around=around, clip=clip), norms)
    assert backward.count - before == 3
    assert_weights(bare, weights)


@pytest.mark.parametrize("told_by", ["their names", "the option"])
def test_stages_are_told_from_copies_whatever_the_dimension_is_called(told_by):
    mesh = mesh_of(outer=2, dp=2)
    torch.manual_seed(0)
    name = f"layer{mesh.get_local_rank('outer') if told_by == 'their names' else ''}"
    options = {"model_parallel_group": mesh["outer"]} if told_by == "the option" else {}
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False)}).to(paths.DEVICE)
    model, optimizer = prepared(model, process_group=mesh["dp"], **options)
    model[name].weight.sum().backward()
    assert optimizer.clip_grad_norm(1).item() == pytest.approx(8**0.5)


def test_an_overflow_in_one_stage_skips_the_step_on_all():
    mesh = mesh_of(pp=2, dp=2)
    model, optimizer = prepared(stage_of(mesh), adamw, process_group=mesh["dp"], precision="bf16")
    factor = math.inf if dist.get_rank() == 1 else 1.0
    next(model.parameters()).register_hook(lambda grad: grad * factor)
    train(model, optimizer, mesh, steps=range(1), clip=torch.tensor)
    assert optimizer.step_was_skipped
    assert_weights(model, network().state_dict(), 0)


def test_stages_that_are_tensor_parallel_too():
    mesh = mesh_of(pp=2, dp=1, tp=2)
    weights, norms = oracle(network())
    model, optimizer = prepared(meshes.tensor_parallel(stage_of(mesh), mesh["tp"]), process_group=mesh["dp"])
    assert_norms(train(model, optimizer, mesh), norms)
    assert_weights(model, weights)


def test_it_resumes_with_another_cut_and_unsplit(tmp_path):
    mesh = mesh_of(pp=2, dp=2)
    weights, _ = oracle(network(), adamw)
    model, optimizer = prepared(stage_of(mesh), adamw, process_group=mesh["dp"], stage=3)
    train(model, optimizer, mesh, steps=range(1))
    zeroshard.save(tmp_path, model, optimizer)

    model, optimizer = prepared(stage_of(mesh, cut=3), adamw, process_group=mesh["dp"])
    zeroshard.load(tmp_path, model, optimizer)
    train(model, optimizer, mesh, steps=range(1, 2))
    zeroshard.save(tmp_path, model, optimizer)
    zeroshard.export(tmp_path / "out", model)

    model, optimizer = prepared(network(seed=1), adamw)
    zeroshard.load(tmp_path, model, optimizer)
    assert_weights(model, meshes.exported(tmp_path / "out"), 0)
    meshes.train(model, optimizer, meshes.world(), steps=range(2, 3))
    assert_weights(model, weights)

    zeroshard.save(tmp_path, model, optimizer)
    model, optimizer = prepared(stage_of(mesh), adamw, process_group=mesh["dp"])
    zeroshard.load(tmp_path, model, optimizer)
    assert_weights(model, weights)


def test_a_layer_that_no_stage_has_is_refused(tmp_path):
    mesh = mesh_of(pp=2, dp=2)
    zeroshard.save(tmp_path, prepared(network())[0])
    model, _ = prepared(stage_of(mesh)[:2], process_group=mesh["dp"])
    with pytest.raises(zeroshard.ZeroshardError, match=r"4\.weight \(and 1 more\) is in .* but not in the model"):
        zeroshard.load(tmp_path, model)


@pytest.mark.parametrize("schedule", [ScheduleInterleaved1F1B, ScheduleInterleavedZeroBubble])
@pytest.mark.long
def test_two_stages_on_each_rank(schedule, tmp_path):
    mesh = mesh_of(pp=2, dp=2)
    weights, norms = oracle(network())
    own = range(mesh.get_local_rank("pp"), 4, 2)
    cuts = [0, 2, 3, 4, 5]
    models = [network()[cuts[index] : cuts[index + 1]] for index in own]
    for model in models:
        zeroshard.prepare(model, process_group=mesh["dp"], stage=3)
    both = nn.ModuleDict({name: layer for model in models for name, layer in model.named_children()})
    optimizer = sgd(both.parameters())
    device, group = torch.device(paths.DEVICE), mesh.get_group("pp")
    stages = [PipelineStage(model, index, 4, device, group=group) for model, index in zip(models, own, strict=True)]
    schedule = schedule(stages, MICRO_BATCHES, loss_fn=meshes.cross_entropy)
    for step, norm in enumerate(norms):
        tokens = meshes.batch(step, mesh.get_group("dp"))
        schedule.step(target=tokens) if own[0] else schedule.step(tokens)
        assert_norms([nn.utils.clip_grad_norm_(both.parameters(), MAX_NORM).item()], [norm])
        optimizer.step()
        optimizer.zero_grad()
    assert_weights(both, weights)
    zeroshard.export(tmp_path, both)
    torch.testing.assert_close(meshes.exported(tmp_path), dict(weights), check_device=False)


@pytest.mark.long
def test_stages_that_torchs_tracer_has_cut(tmp_path):
    mesh = mesh_of(pp=2, dp=2)
    weights, norms = oracle(network())
    micro_batch = meshes.batch(0, mesh.get_group("dp")).chunk(MICRO_BATCHES)[0]
    model = pipeline(network(), (micro_batch,), split_spec={"2": SplitPoint.BEGINNING})
    model, optimizer = prepared(model.get_stage_module(mesh.get_local_rank("pp")), process_group=mesh["dp"], stage=3)
    assert_norms(train(model, optimizer, mesh), norms)
    zeroshard.export(tmp_path, model)
    torch.testing.assert_close(meshes.exported(tmp_path), dict(weights), check_device=False)
