"""A checkpoint is keyed by the whole parameter, so it loads on another mesh or on none."""

import itertools
import json
import os

import pytest
import torch
import torch.distributed as dist
from support import meshes
from support.meshes import adamw, assert_weights, mesh_of, network, oracle, prepared, sgd, train, world
from support.paths import TESTS
from torch.distributed.tensor.placement_types import _StridedShard

import zeroshard
from zeroshard.checkpoint import exporting, reader, tensorfile

pytestmark = pytest.mark.ranks(4)


def job(layout, experts, make_optimizer, seed, **options):
    """The model, the optimizer, and the group that divides the batch."""
    model = network(experts, seed)
    if not layout:
        return *prepared(model, make_optimizer, **options), world()
    if "tp" in layout:
        mesh = mesh_of(dp=4 // layout["tp"], tp=layout["tp"])
        meshes.tensor_parallel(model, mesh["tp"], layout.get("sequence", False))
        return *prepared(model, make_optimizer, process_group=mesh["dp"], **options), mesh.get_group("dp")
    options |= meshes.expert_parallel(model, mesh_of(dp=4 // layout["ep"], ep=layout["ep"])["ep"], layout["form"])
    return *prepared(model, make_optimizer, **options), world()


def resume_through(layouts, folder, experts=None, make_optimizer=adamw, tolerance=1e-5, **options):
    """One step in each layout."""
    for step, (layout, stage) in enumerate(zip(layouts, itertools.cycle([3, 2, 0]))):
        model, optimizer, group = job(layout, experts, make_optimizer, seed=step, stage=stage, **options)
        if step:
            assert zeroshard.load(folder, model, optimizer) == step
        train(model, optimizer, group, steps=[step])
        zeroshard.save(folder, model, optimizer, step + 1)
        zeroshard.export(folder / "out", model)
        weights, _ = oracle(network(experts), make_optimizer, steps=range(step + 1))
        assert_weights(model, weights, tolerance)
        weights = {name: value.cpu() for name, value in weights.items()}
        torch.testing.assert_close(meshes.exported(folder / "out"), weights, atol=tolerance, rtol=0)
        assert os.listdir(folder / "out") == ["model.safetensors"]
        assert reader.verify(folder).parameters == sum(value.numel() for value in weights.values())
        dist.barrier()


@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_tensor_parallel_parts(make_optimizer, tmp_path):
    resume_through([{"tp": 2}, {"tp": 4}, {}, {"tp": 2, "sequence": True}], tmp_path, None, make_optimizer)


@pytest.mark.long
def test_compact_parts(tmp_path):
    resume_through([{"tp": 2}, {"tp": 4}, {}], tmp_path, tolerance=0.01, compact_state=True)


def test_stacked_experts(tmp_path):
    layouts = [{"ep": 2, "form": "dtensor"}, {"ep": 4, "form": "stack"}, {}, {"ep": 2, "form": "stack"}, {"tp": 2}]
    resume_through(layouts, tmp_path, meshes.Stack)


def test_listed_experts(tmp_path):
    layouts = [{"ep": 2, "form": "list"}, {"ep": 4, "form": "list"}, {}, {"ep": 2, "form": "list"}]
    resume_through(layouts, tmp_path, meshes.ExpertList)


@pytest.mark.long
def test_rows_that_span_several_blocks(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensorfile, "BLOCK", 20)
        resume_through([{"tp": 2}, {"ep": 2, "form": "dtensor"}, {"tp": 4}], tmp_path, meshes.Stack)


class Factored(torch.optim.Optimizer):
    """It keeps a sum for each row."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            rows = self.state[param].setdefault("rows", param.new_ones(*param.shape[:-1], 1))
            rows.copy_(rows + 100 * param.grad.square().sum(-1, keepdim=True))
            param.sub_(param.grad / rows)


@pytest.mark.long
def test_state_of_another_shape_than_its_parameter(tmp_path):
    resume_through([{"tp": 2}, {}, {"tp": 4}], tmp_path, None, Factored)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"ep": 2, "form": "dtensor"}], ids=str)
def test_on_the_same_mesh_it_resumes_bit_for_bit(layout, tmp_path):
    model, optimizer, group = job(layout, meshes.Stack, adamw, seed=0, compact_state=True)
    train(model, optimizer, group, steps=[0])
    zeroshard.save(tmp_path, model, optimizer, background=True).wait()
    expected = train(model, optimizer, group, steps=[1, 2])
    zeroshard.load(tmp_path, model, optimizer)
    assert train(model, optimizer, group, steps=[1, 2]) == expected
    assert json.loads((tmp_path / "zeroshard.json").read_text())["version"] == 4
    if dist.get_rank() == 0:
        exporting.export_checkpoint(tmp_path, tmp_path / "out")
        assert meshes.exported(tmp_path / "out").keys() == network(meshes.Stack).state_dict().keys()


def test_another_whole_shape_is_refused(tmp_path):
    zeroshard.save(tmp_path, job({"tp": 2}, None, sgd, seed=0)[0])
    mesh = mesh_of(dp=2, tp=2)
    model = network()
    model[4] = torch.nn.Linear(meshes.WIDTH, 7, device=model[4].weight.device)
    zeroshard.prepare(meshes.tensor_parallel(model, mesh["tp"]), process_group=mesh["dp"])
    with pytest.raises(zeroshard.ZeroshardError, match=r"4.weight is \(7, 8\) .* in the model, but \(14, 8\)"):
        zeroshard.load(tmp_path, model)


def test_a_strided_placement_as_transformers_packs_two_matrices(tmp_path):
    def layer(tp, seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(8, 16, device=meshes.DEVICE)
        whole = model.weight.detach().clone()
        mesh = mesh_of(dp=4 // tp, tp=tp)
        packed = _StridedShard(0, split_factor=2) if tp == 2 else meshes.Shard(1)
        model.weight = torch.nn.Parameter(meshes.distribute_tensor(whole, mesh["tp"], [packed], src_data_rank=None))
        return zeroshard.prepare(model, process_group=mesh["dp"], stage=3)[0], whole

    model, whole = layer(2, seed=0)
    for tp in (4, 2):
        zeroshard.save(tmp_path, model)
        model, _ = layer(tp, seed=tp)
        zeroshard.load(tmp_path, model)
        seen = model.state_dict()["weight"]
        expected = meshes.distribute_tensor(whole, seen.device_mesh, seen.placements, src_data_rank=None)
        assert torch.equal(seen.to_local(), expected.to_local())


def test_version_3_opens():
    """It was saved on 2 x 2 ranks after one step. Its `extra` has the unsplit model's weights after two."""
    model, optimizer, group = job({"tp": 4}, None, sgd, seed=1)
    expected = zeroshard.load(TESTS / "checkpoint" / "version-3", model, optimizer, random_state=False)
    train(model, optimizer, group, steps=[1])
    assert_weights(model, expected)


@pytest.mark.long
def test_torchs_distributed_checkpoint_takes_the_state_dict(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save(job({"tp": 2}, None, sgd, seed=0, stage=3)[0].state_dict(), checkpoint_id=tmp_path)
    model = job({"tp": 4}, None, sgd, seed=1, stage=3)[0]
    dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
    model.load_state_dict(state)
    assert_weights(model, network().state_dict(), 0)
