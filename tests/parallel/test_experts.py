"""Experts that are divided between ranks which each have a batch of their own, against the unsplit model."""

import math

import pytest
import torch
import torch.distributed as dist
from support import meshes
from support.meshes import adamw, assert_norms, assert_weights, mesh_of, network, oracle, prepared, sgd, train, world

import zeroshard

pytestmark = pytest.mark.ranks(4)


def assert_equals_oracle(form, make_optimizer=sgd, tolerance=1e-5, sizes=(("dp", 2), ("ep", 2)), **options):
    model = network(meshes.ExpertList if form == "list" else meshes.Stack)
    weights, norms = oracle(model, make_optimizer)
    options |= meshes.expert_parallel(model, mesh_of(**dict(sizes))["ep"], form)
    model, optimizer = prepared(model, make_optimizer, **options)
    assert_norms(train(model, optimizer, world()), norms, tolerance)
    assert_weights(model, weights, tolerance)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("form", ["dtensor", "stack", "list"])
def test_weights_and_norms_are_the_unsplit_models(form, stage):
    assert_equals_oracle(form, stage=stage)
    assert_equals_oracle(form, adamw, stage=stage, units=[meshes.Block, meshes.Mixture])


@pytest.mark.parametrize("sizes", [{"ep": 2, "dp": 2}, {"dp": 1, "ep": 4}], ids=str)
def test_other_meshes(sizes):
    assert_equals_oracle("dtensor", sizes=sizes, stage=3)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"stage": 3, "precision": "bf16"}, 0.03),
        ({"stage": 3, "shard_size": 2}, 1e-5),
        ({"stage": 2, "offload_optimizer": "cpu"}, 1e-5),
        ({"stage": 3, "compact_state": True, "compress_traffic": True}, 0.03),
    ],
    ids=str,
)
@pytest.mark.long
def test_with_other_options(options, tolerance):
    assert_equals_oracle("dtensor", adamw, tolerance, **options)


@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_an_overflow_in_one_expert_skips_the_step_on_all(make_optimizer):
    model = network(meshes.Stack)
    options = meshes.expert_parallel(model, mesh_of(dp=2, ep=2)["ep"], "stack")
    model, optimizer = prepared(model, make_optimizer, precision="bf16", **options)
    factor = math.inf if dist.get_rank() == 3 else 1.0
    model[2].experts.weight.register_hook(lambda grad: grad * factor)
    tokens = meshes.batch(0, world())
    meshes.cross_entropy(model(tokens), tokens).backward()
    optimizer.step()
    assert optimizer.step_was_skipped
    assert_weights(model, network(meshes.Stack).state_dict(), 0)


def test_each_expert_may_be_edited_with_values_of_its_own_and_is_read_alone():
    mesh = mesh_of(dp=2, ep=2)
    model = network(meshes.Stack)
    zeroshard.prepare(model, stage=3, **meshes.expert_parallel(model, mesh["ep"], "stack"))
    with torch.no_grad():
        model[2].experts.bias.fill_(mesh.get_local_rank("ep"))
    if dist.get_rank() == 3:
        assert model[2].experts.bias.eq(1).all() and model[2].experts.bias.norm() == 4
    dist.barrier()


@pytest.mark.parametrize("form", ["dtensor", "stack", "list"])
def test_streamed_experts_come_out_whole_while_they_are_offloaded(form):
    model = network(meshes.ExpertList if form == "list" else meshes.Stack)
    weights, _ = oracle(model)
    model, optimizer = prepared(model, stage=3, **meshes.expert_parallel(model, mesh_of(dp=2, ep=2)["ep"], form))
    train(model, optimizer, world())
    with zeroshard.offloaded(model):
        if form == "list":
            with pytest.raises(zeroshard.ZeroshardError, match="expert in a list"):
                zeroshard.stream_weights(model)
        else:
            torch.testing.assert_close(dict(zeroshard.stream_weights(model)), dict(weights), check_device=False)
