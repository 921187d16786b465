"""Meshes that do not fit are refused by `prepare`, by name, on every rank."""

import pytest
import torch.distributed as dist
from support import meshes
from support.meshes import mesh_of, network, prepared, train
from torch.distributed.fsdp import fully_shard

import zeroshard

pytestmark = pytest.mark.ranks(4)


def refused(match, model, **options):
    with pytest.raises(zeroshard.ZeroshardError, match=match):
        zeroshard.prepare(model, **options)


def test_a_dtensor_over_our_own_ranks_and_nothing_is_lost():
    mesh = mesh_of(dp=2, tp=2)
    model = meshes.tensor_parallel(network(), mesh["tp"])
    refused(r"1.up.weight is a DTensor that is already sharded over .*process_group=mesh", model)
    refused("1.up.weight is a DTensor that is already sharded", model, process_group=mesh["tp"])
    refused("process_group=.* one dimension of a mesh", model, process_group=mesh)
    norms = train(*prepared(model, process_group=mesh["dp"]), mesh.get_group("dp"))
    meshes.assert_norms(norms, meshes.oracle(network())[1])


def test_a_model_under_fsdp():
    refused("already sharded .* Do not combine zeroshard with FSDP", fully_shard(network(), mesh=mesh_of(dp=4)))


@pytest.mark.parametrize("seed_by_rank", [False, True])
def test_replicas_outside_the_process_group_and_the_fix_gives_the_average(seed_by_rank):
    mesh = mesh_of(dp_replicate=2, dp_shard=2)
    model = network(seed=dist.get_rank() * seed_by_rank)
    refused(r"along 'dp_replicate' .* train apart.*_flatten\(\).*shard_size", model, process_group=mesh["dp_shard"])
    group = mesh["dp_replicate", "dp_shard"]._flatten()
    train(*prepared(model, process_group=group, shard_size=mesh["dp_shard"].size()), meshes.world())
    meshes.assert_weights(model, meshes.oracle(network())[0])


def test_replicas_outside_the_process_group_of_a_tensor_parallel_model():
    mesh = mesh_of(dp_replicate=2, dp_shard=1, tp=2)
    refused("along 'dp_replicate'", meshes.tensor_parallel(network(), mesh["tp"]), process_group=mesh["dp_shard"])


def test_a_frozen_model_cannot_train_apart_and_is_taken():
    model = network().requires_grad_(False)
    zeroshard.prepare(model, process_group=mesh_of(dp_replicate=2, dp_shard=2)["dp_shard"], stage=3)
    meshes.assert_weights(model, network().state_dict(), 0)


def test_plain_weights_that_differ_in_one_last_element_are_not_taken_for_copies():
    mesh = mesh_of(dp=2, tp=2)
    model = meshes.nn.Linear(64, 64, bias=False, device=meshes.DEVICE)
    model.weight.detach().zero_()[-1, -1] = mesh.get_local_rank("tp")
    refused("along 'tp' .*model_parallel_group", model, process_group=mesh["dp"])


def test_groups_that_overlap():
    mesh = mesh_of(dp=2, tp=2)
    refused("model_parallel_group has .* overlaps", network(), model_parallel_group=mesh.get_group("tp"))
    model = network(meshes.Stack)
    options = meshes.expert_parallel(model, mesh["tp"], "stack")
    refused("`experts` divides 2.experts.bias .* overlaps", model, process_group=mesh["dp"], **options)
    group = mesh.get_group("dp" if dist.get_rank() == 0 else "tp")
    refused("has another group, which overlaps", model, experts={meshes.Stack: group})


def test_ranks_that_choose_different_dimensions():
    mesh = mesh_of(dp=2, tp=2)
    chosen = mesh["tp" if dist.get_rank() == 3 else "dp"]
    refused(r"(?s)(?=.*over 'tp')(?=.*over 'dp')", network(), process_group=chosen)


def test_ranks_whose_meshes_differ():
    mesh = [mesh_of(dp=2, tp=2), mesh_of(dp=1, tp=4)][dist.get_rank() == 2]
    refused(r"(?s)(?=.*\[\[0, 1\], \[2, 3\]\])(?=.*\[\[0, 1, 2, 3\]\])", network(), process_group=mesh["dp"])


@pytest.mark.parametrize("odd", [{3}, {1, 3}], ids=["within a process group", "between them"])
def test_ranks_whose_placements_differ(odd):
    mesh = mesh_of(dp=2, tp=2)
    model = network()
    placement = meshes.Shard((dist.get_rank() in odd and 1) or 0)
    weight = meshes.distribute_tensor(model[4].weight, mesh["tp"], [placement], src_data_rank=None)
    model[4].weight = meshes.nn.Parameter(weight)
    refused(r"4.weight is .*Shard\(dim=0\).* but .*Shard\(dim=1\)", model, process_group=mesh.get_group("dp"))


def test_a_frozen_dtensor_over_our_own_ranks_is_left_as_it_is():
    model = network()
    model[4].requires_grad_(False)
    weights, _ = meshes.oracle(model)
    fully_shard(model[4], mesh=mesh_of(dp=4))
    train(*prepared(model, stage=3), meshes.world())
    meshes.assert_weights(model, weights)
