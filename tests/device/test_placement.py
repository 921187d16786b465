"""Which device a model trains on, and how it gets there."""

import functools
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from support.memory import PeakMemory
from support.models import adamw, loss_of, mlp, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from torch import nn

import zeroshard

pytestmark = pytest.mark.ranks(2)
FUSED = functools.partial(torch.optim.Adam, amsgrad=True, fused=True, eps=0.03)


def assorted():
    model = nn.Sequential(nn.BatchNorm1d(5), mlp())
    model.codes = nn.Parameter(torch.arange(3), requires_grad=False)
    return model


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("make_optimizer", [sgd, adamw, torch.optim.Adafactor, FUSED], ids=range(4))
def test_a_model_moves_in_mid_training_with_its_buffers_gradients_and_state(stage, make_optimizer):
    def loop(run):
        model = assorted()
        optimizer = make_optimizer([param for param in model.parameters() if param.requires_grad])
        model(torch.linspace(-1, 1, 20).view(4, 5)).square().mean().backward()
        optimizer.step()
        if run.sharded:
            run.models.append(zeroshard.prepare(model, optimizer, stage=stage, device="sim")[0])
        else:
            run.prepare(model)
            optimizer.load_state_dict(optimizer.state_dict())  # plain PyTorch's way to move the state
        return train(run, model, optimizer)

    matches_oracle(loop, 1e-4)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"offload_params": "cpu"}], ids=str)
def test_a_model_is_never_whole_on_its_way_to_the_device(options):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    expected, peak = model.state_dict()["15.weight"].clone(), PeakMemory()

    zeroshard.prepare(model, stage=3, units=[nn.Linear], device="sim", **options)

    assert peak.growth() < (4 + 2.1) * model[0].weight.nbytes  # a rank's quarter, and two layers in flight
    assert model[0].weight.device == torch.device("sim", dist.get_rank())
    assert torch.equal(model.state_dict()["15.weight"].cpu(), expected)


def test_a_model_left_on_the_cpu_warns_unless_that_was_asked_for():
    with pytest.warns(zeroshard.ZeroshardWarning, match='on the CPU.*device="sim"') as caught:
        model, _ = zeroshard.prepare(mlp())
    assert caught[0].filename == __file__
    assert model[0].weight.is_cpu

    with warnings.catch_warnings(action="error"):
        zeroshard.prepare(mlp().to("sim"))
        model, _ = zeroshard.prepare(mlp().to("sim"), device="cpu")
    assert model(torch.ones(5)).is_cpu


def built_sharded():
    with zeroshard.sharded_init():
        model = mlp()
    return zeroshard.prepare(model)[0]


def built_on_meta():
    with torch.device("meta"):
        model = mlp()
    return zeroshard.prepare(model)[0]


def moved():
    return zeroshard.prepare(mlp(), device="sim")[0]


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("build", [built_sharded, built_on_meta, moved])
@pytest.mark.parametrize("chosen_by", ["set_device", "LOCAL_RANK", "set_device over LOCAL_RANK"])
def test_a_rank_takes_the_device_that_the_user_or_else_the_launcher_chose(build, chosen_by):
    index = 3 - dist.get_rank()
    torch.accelerator.set_device_index(0 if chosen_by == "LOCAL_RANK" else index)
    if chosen_by == "LOCAL_RANK":
        os.environ["LOCAL_RANK"] = str(index)
    elif chosen_by == "set_device":
        del os.environ["LOCAL_RANK"]

    model = build()

    assert model[0].weight.device == torch.device("sim", index)
    assert torch.accelerator.current_device_index() == index
    model(torch.ones(5, device="sim")).sum().backward()


def test_sharded_init_takes_the_device_and_allows_a_move_within_it():
    def loop(run):
        with zeroshard.sharded_init(device=dist.get_rank()) if run.sharded else torch.device("cpu"):
            model = nn.Sequential(nn.Linear(5, 1100), nn.Linear(1100, 1100), mlp(1100))
            model.to("sim")
            nn.init.normal_(model[1].weight, std=0.01)
        run.models.append(zeroshard.prepare(model)[0] if run.sharded else model)
        return loss_of(run, model)

    matches_oracle(loop, 1e-4)


@pytest.mark.parametrize("wrong", ["cuda", "sim:4", 7])
def test_a_device_that_one_rank_does_not_have_is_refused_on_all(wrong):
    model = mlp()
    with pytest.raises(zeroshard.ZeroshardError, match=f"device={wrong!r}, but this machine has 4 of type 'sim'"):
        zeroshard.prepare(model, device=wrong if dist.get_rank() else "sim")
    assert type(model[0].weight) is nn.Parameter and model[0].weight.is_cpu


def test_a_backward_pass_within_a_graph_capture_is_refused():
    run = ShardedRun(stage=2)
    model, _ = prepared(run, mlp())
    loss = loss_of(run, model)
    with torch.sim.graph(), pytest.raises(zeroshard.ZeroshardError, match="cannot capture a backward pass"):
        loss.backward()
