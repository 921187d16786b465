"""A slow rank of a mesh is waited for. One that dies is named on all the others."""

import os
import time

import pytest
import torch.distributed as dist
from support import meshes
from support.meshes import mesh_of, network, prepared, train
from support.paths import cpu_only
from support.ranks import Job

import zeroshard

pytestmark = pytest.mark.long


def job(kind):
    if kind == "experts":
        model = network(meshes.Stack)
        meshes.expert_parallel(model, mesh_of(dp=2, ep=2)["ep"], "dtensor")
        return *prepared(model, stage=3), meshes.world()
    mesh = mesh_of(dp=2, tp=2)
    model = meshes.tensor_parallel(network(), mesh["tp"], sequence=True)
    return *prepared(model, process_group=mesh["dp"], stage=3), mesh.get_group("dp")


def in_second_step(kind, action):
    model, optimizer, group = job(kind)
    norms = train(model, optimizer, group, steps=[0])
    if dist.get_rank() == 3:
        model[2].register_full_backward_pre_hook(lambda *_: action())
    return norms + train(model, optimizer, group, steps=[1])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["tensor", "experts"])
def test_a_slow_rank_is_waited_for_even_after_a_failure_on_another_mesh(kind):
    other = mesh_of(tp=2, dp=2)
    prepared(network(), process_group=other["dp"])
    with pytest.raises(zeroshard.ZeroshardError):
        prepared(network(), process_group=other["dp" if dist.get_rank() else "tp"])
    _, norms = meshes.oracle(network(meshes.Stack if kind == "experts" else None), steps=[0, 1])
    meshes.assert_norms(in_second_step(kind, lambda: time.sleep(4.5)), norms)


@cpu_only("the simulated device raises its own error for a collective with a dead rank")
@pytest.mark.parametrize("kind", ["tensor", "experts"])
def test_a_death_is_named_on_every_rank(kind):
    with Job(4) as ranks:
        outcomes = ranks.outcomes(in_second_step, kind, lambda: os._exit(1))
    for rank in range(3):
        assert "rank 3 has died" in outcomes[rank][1], outcomes[rank][1]
