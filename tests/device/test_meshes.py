"""The user's collectives within forward and backward keep one launch order with ours, and nothing synchronises."""

import graphlib
import itertools

import pytest
import simdevice
import torch.distributed as dist
from support import meshes
from support.meshes import adamw, mesh_of, network, prepared
from torch import nn

pytestmark = pytest.mark.ranks(4)


def tensor_parallel(**options):
    mesh = mesh_of(dp=2, tp=2)
    model = meshes.tensor_parallel(network(), mesh["tp"], sequence=True)
    return *prepared(model, adamw, process_group=mesh["dp"], **options), mesh.get_group("dp")


def expert_parallel(**options):
    model = network(meshes.Stack)
    meshes.expert_parallel(model, mesh_of(dp=2, ep=2)["ep"], "dtensor")
    return *prepared(model, adamw, **options), meshes.world()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("job", [tensor_parallel, expert_parallel])
def test_one_order_covers_every_ranks_launches(job, stage):
    model, optimizer, group = job(stage=stage, precision="bf16", units=[meshes.Block, meshes.Mixture])
    tokens = meshes.batch(0, group)

    def step():
        meshes.cross_entropy(model(tokens), tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    simdevice.launch_order()
    for _ in range(3):
        step()
    with simdevice.counting() as counts:
        step()
    assert [line for line in counts.lines["syncs"] if "placement_types" not in line] == []  # DTensor's own embedding

    orders = [simdevice.launch_order()] * 4
    dist.all_gather_object(orders, orders[0])
    assert len({communicator for communicator, _ in orders[0]}) >= 2
    graph = graphlib.TopologicalSorter()
    for order in orders:
        for earlier, later in itertools.pairwise(order):
            graph.add(later, earlier)
    graph.prepare()  # raises if there is a cycle
