"""What belongs to a part of the model is saved under that part, and comes back to it on any mesh."""

import json

import pytest
import torch
import torch.distributed as dist
from support import meshes
from support.checkpoints import assert_same, on_first_rank, refused
from support.meshes import EXPERTS, adamw, mesh_of, network, prepared, sgd, train
from support.paths import DEVICE
from torch import nn

import zeroshard
from zeroshard.checkpoint import manifest

pytestmark = [pytest.mark.ranks(4), pytest.mark.filterwarnings("ignore:The export leaves out")]


class Experts(nn.Module):
    """Some experts, with a buffer and extra state that say which."""

    def __init__(self, numbers):
        super().__init__()
        self.numbers = list(numbers)
        self.weight = nn.Parameter(torch.ones(len(numbers), 3, 3))
        self.register_buffer("tokens", torch.tensor(self.numbers))
        self.register_buffer("scale", torch.ones(3))

    def get_extra_state(self):
        return {"numbers": self.numbers, "version": "1"}

    def set_extra_state(self, state):
        self.numbers = state["numbers"]


def mixture(form, ways, first=10, order=("dp", "ep")):
    """Its experts are numbered from `first` on. Without `ways` it is not split."""
    mesh = ways and mesh_of(**{name: ways if name == "ep" else 4 // ways for name in order})["ep"]
    numbers = torch.arange(first, first + EXPERTS).chunk(ways or 1)[mesh.get_local_rank() if ways else 0].tolist()
    experts = nn.ModuleList(Experts([number]) for number in numbers) if form == "list" else Experts(numbers)
    model = nn.ModuleDict({"norm": nn.BatchNorm1d(2), "experts": experts}).to(DEVICE)
    if ways and form == "dtensor":
        experts.weight = nn.Parameter(meshes.DTensor.from_local(experts.weight.detach(), mesh, [meshes.Shard(0)]))
    zeroshard.prepare(model, **({"experts": {experts: mesh}} if ways and form != "dtensor" else {}))
    return model


def rest_of(model):
    state = model.state_dict()
    return {name: value for name, value in state.items() if not name.endswith("weight")}


@pytest.mark.parametrize("form", ["list", "stack", "dtensor"])
def test_experts_buffers_and_extra_state_follow_them_to_any_mesh_and_into_an_export(form, tmp_path):
    unsplit = mixture(form, None).state_dict()
    whole = {name: value.clone().cpu() for name, value in unsplit.items() if torch.is_tensor(value)}
    model = mixture(form, 2)
    for ways, order in [(2, ("ep", "dp")), (4, ("dp", "ep")), (None, ()), (2, ("dp", "ep"))]:
        zeroshard.save(tmp_path, model)
        zeroshard.export(tmp_path / "out", model)
        assert_same(meshes.exported(tmp_path / "out"), whole)
        model = mixture(form, ways, first=0, order=order)
        zeroshard.load(tmp_path, model)
        assert_same(rest_of(model), rest_of(mixture(form, ways, order=order)))


@pytest.mark.parametrize("form", ["list", "stack"])
def test_each_replica_of_an_expert_resumes_with_its_own_buffers(form, tmp_path):
    model = mixture(form, 2)
    for buffer in model.buffers():
        buffer += dist.get_rank()
    zeroshard.save(tmp_path, model)
    resumed = mixture(form, 2, first=0)
    zeroshard.load(tmp_path, resumed)
    assert_same(rest_of(resumed), rest_of(model))


def test_extra_state_that_cannot_be_divided_anew_is_refused(tmp_path):
    model = mixture("stack", 2)
    model.experts.numbers = str(model.experts.numbers)
    zeroshard.save(tmp_path, model)
    with refused("experts._extra_state differs between the 2 ranks that divided its experts"):
        zeroshard.load(tmp_path, mixture("stack", 4))


def forget_whose(folder):
    """As a release that saved buffers by rank alone wrote it."""
    content = manifest.read(folder)
    del content["parts"][0]["expert ranks"]
    (folder / manifest.NAME).write_text(json.dumps(content | {"checksum": manifest.checksum_of(content)}))


@pytest.mark.parametrize("form", ["list", "stack"])
def test_an_older_checkpoint_gives_each_expert_its_buffers(form, tmp_path):
    zeroshard.save(tmp_path, mixture(form, 2))
    on_first_rank(lambda: forget_whose(tmp_path))
    for order in [("dp", "ep"), ("ep", "dp")]:
        model = mixture(form, 2, first=0, order=order)
        zeroshard.load(tmp_path, model)
        assert_same(rest_of(model), rest_of(mixture(form, 2, order=order)))


def test_compiled_experts_in_a_list_have_their_whole_names(tmp_path):
    experts = nn.ModuleList([torch.compile(nn.Linear(2, 2, bias=False, device=DEVICE))])
    model, _ = zeroshard.prepare(nn.Sequential(experts), experts={experts: meshes.world()})
    zeroshard.export(tmp_path, model)
    assert sorted(meshes.exported(tmp_path)) == [f"0.{index}.weight" for index in range(4)]


def test_replicas_of_an_expert_that_differ_are_refused(tmp_path):
    model = network(meshes.ExpertList)
    zeroshard.prepare(model, stage=0, **meshes.expert_parallel(model, mesh_of(dp=2, ep=2)["ep"], "list"))
    if dist.get_rank() == 3:
        model[2].experts[1].bias.detach().add_(1)
    with refused("The weight 2.experts.3.bias differs between rank 1 and rank 3"):
        zeroshard.save(tmp_path, model)


def tensor_parallel(seed=0):
    """An odd number of words leaves the two parts with buckets of different sizes."""
    mesh = mesh_of(dp=2, tp=2)
    model = network(seed=seed)
    model[4] = nn.Linear(meshes.WIDTH, 15, device=DEVICE)
    return *prepared(meshes.tensor_parallel(model, mesh["tp"]), process_group=mesh["dp"], stage=3), mesh


def test_tensor_parallel_copies_that_differ_are_refused_until_they_are_made_alike(tmp_path):
    model, optimizer, mesh = tensor_parallel()
    train(model, optimizer, mesh.get_group("dp"), steps=[0])
    zeroshard.save(tmp_path, model, optimizer)
    model[3].bias.detach().add_(1e-6 * mesh.get_local_rank("tp"))
    if DEVICE != "cpu":  # where kernels that are not deterministic do as much
        zeroshard.save(tmp_path, model, optimizer)
        model[3].bias.detach().add_(0.02 * mesh.get_local_rank("tp"))
    for write in (zeroshard.save, zeroshard.export):
        with refused(r"The weight 3.bias differs between rank \d and rank \d.*dist.broadcast"):
            write(tmp_path, model)
    dist.broadcast(model[3].bias.detach(), group=mesh.get_group("tp"), group_src=0)
    zeroshard.save(tmp_path, model, optimizer)


def random_states():
    dist.all_gather_object(states := [None] * 4, torch.get_rng_state().tolist())
    return states


@pytest.mark.parametrize("sizes", [{"pp": 2, "dp": 2}, {"pp": 4, "dp": 1}], ids=str)
def test_tensor_parallel_ranks_draw_alike_after_a_pipelines_checkpoint(sizes, tmp_path):
    mesh = mesh_of(**sizes)
    cuts = [0, 2, 5] if sizes["pp"] == 2 else [0, 1, 2, 3, 5]
    start, stop = cuts[mesh.get_local_rank("pp") :][:2]
    stage, optimizer = prepared(network()[start:stop], process_group=mesh["dp"])
    torch.manual_seed(dist.get_rank())
    zeroshard.save(tmp_path, stage, optimizer)

    mesh = mesh_of(dp=2, tp=2)
    model, optimizer = prepared(meshes.tensor_parallel(network(), mesh["tp"]), process_group=mesh["dp"])
    torch.manual_seed(10 + dist.get_rank())
    zeroshard.load(tmp_path, model, optimizer)
    states = random_states()
    assert states[0] == states[1] != states[2] == states[3]


def test_stages_with_different_settings_resume_but_are_not_joined(tmp_path):
    mesh = mesh_of(pp=2, dp=2)
    index = mesh.get_local_rank("pp")
    stage, optimizer = prepared(network()[2:] if index else network()[:2], process_group=mesh["dp"])
    optimizer.param_groups[0]["lr"] = 1 + index
    zeroshard.save(tmp_path, stage, optimizer)
    zeroshard.load(tmp_path, stage, optimizer)
    assert optimizer.param_groups[0]["lr"] == 1 + index
    with refused("optimizers with a different `lr`"):
        zeroshard.load(tmp_path, *prepared(network()))


def without_state_for_the_last_expert(make_optimizer, **options):
    """The unsplit model after a step in which that expert had no token."""
    model = network(meshes.ExpertList)
    optimizer = make_optimizer(model.parameters())
    if options:
        zeroshard.prepare(model, optimizer, **options)
    meshes.cross_entropy(model(meshes.batch(0)), meshes.batch(0)).backward()
    model[2].experts[-1].zero_grad()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def foreach_sgd(params):
    return sgd(params, foreach=True)


@pytest.mark.parametrize("make_optimizer", [sgd, foreach_sgd, adamw])
@pytest.mark.parametrize("stage", [0, 3])
def test_an_expert_without_optimizer_state_loads_saves_and_trains_on(stage, make_optimizer, tmp_path):
    zeroshard.save(tmp_path, *without_state_for_the_last_expert(make_optimizer, stage=3))
    model = network(meshes.ExpertList, seed=1)
    options = meshes.expert_parallel(model, mesh_of(dp=2, ep=2)["ep"], "list")
    model, optimizer = prepared(model, make_optimizer, stage=stage, **options)
    for _ in range(2):
        zeroshard.load(tmp_path, model, optimizer)
        zeroshard.save(tmp_path, model, optimizer)
    train(model, optimizer, meshes.world(), steps=[1, 2])
    zeroshard.save(tmp_path, model, optimizer)

    plain, expected = without_state_for_the_last_expert(make_optimizer)
    train(plain, expected, steps=[1, 2])
    meshes.assert_weights(model, plain.state_dict())
    own = plain[2].experts[2 * (dist.get_rank() % 2) + 1].weight
    for ours, theirs in [(model[2].experts[1].weight, own), (model[4].weight, plain[4].weight)]:
        for key, value in expected.state[theirs].items():
            torch.testing.assert_close(optimizer.state[ours][key].cpu(), value.cpu(), atol=1e-5, rtol=0)
    unsplit, its_optimizer = prepared(network(meshes.ExpertList), make_optimizer)
    zeroshard.load(tmp_path, unsplit, its_optimizer)
    torch.testing.assert_close(its_optimizer.state_dict()["state"], expected.state_dict()["state"], atol=1e-5, rtol=0)
