"""`compress_traffic`: weights and gradients in about 8 bits, with the same weights on every rank."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import refused
from support.models import adamw, prepared, sgd
from support.oracle import Run, ShardedRun
from support.paths import DEVICE
from support.tracking import assert_tracks, model_and_optimizer, steps
from torch import nn

import zeroshard


def output_of(model):
    with torch.no_grad():
        return model(torch.arange(9, device=DEVICE))


def assert_the_same_on_all_ranks(tensor):
    first = tensor.clone()
    dist.broadcast(first, 0)
    assert torch.equal(first, tensor)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("make_optimizer", "options"),
    [
        (sgd, {"stage": 2}),
        (sgd, {"stage": 3, "packed": True}),
        (adamw, {"stage": 2, "precision": "bf16", "compact_state": True}),
        (adamw, {"stage": 2, "offload_optimizer": "cpu"}),
        (adamw, {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu", "compact_state": True}),
    ],
)
def test_training_tracks_plain_pytorch_and_ranks_compute_alike(make_optimizer, options):
    model, _ = assert_tracks(0.08, make_optimizer, passes=2, compress_traffic=True, **options)
    together = output_of(model)
    assert_the_same_on_all_ranks(together)
    if dist.get_rank() == 1:
        assert torch.equal(output_of(model), together)
    dist.barrier()


@pytest.mark.ranks(4)
def test_with_replicas():
    model, _ = assert_tracks(0.08, sgd, stage=2, shard_size=2, compress_traffic=True)
    assert_the_same_on_all_ranks(output_of(model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "most"), [(2, 2.3), (3, 3.45)])
def test_bytes_sent_a_parameter(stage, most):
    run = ShardedRun(stage=stage, compress_traffic=True)
    model, optimizer = prepared(run, nn.Sequential(*(nn.Linear(300, 300) for _ in range(3))), adamw)
    for _ in range(4):
        dist.barrier()  # or what a faster rank reads for this step counts in the step before
        model(run.randn(2, 300)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    others_share = sum(param.numel() for param in model.parameters()) / 2
    assert 2 < zeroshard.step_report(model).steps[-1].bytes_sent / others_share < most


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_edits_and_loads_reach_forward_and_reads_give_the_masters(tmp_path, stage):
    run = ShardedRun(stage=stage, compress_traffic=True)
    model, optimizer = model_and_optimizer(run)
    before, weight = output_of(model), model.head.weight.detach().clone()
    zeroshard.save(tmp_path, model)
    steps(run, model, optimizer, 2)
    model.head.weight.data.zero_()
    assert not output_of(model).any()
    zeroshard.load(tmp_path, model)
    assert torch.equal(output_of(model), before)
    assert torch.equal(model.head.weight, weight)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_a_constant_gradient_is_right_on_average(make_optimizer):
    model, optimizer = prepared(ShardedRun(compress_traffic=True), nn.Linear(64, 8, bias=False), make_optimizer)
    x = torch.linspace(0.1, 1, 64, device=DEVICE)
    errors = []
    for _ in range(64):
        model(x).sum().backward()
        errors.append(model.weight.grad - x)
        optimizer.step()
        optimizer.zero_grad()
    assert 0 < torch.stack(errors).mean(0).norm() < errors[0].norm() / 5


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("scale", [100, 10_000])
def test_an_input_that_is_far_larger_than_the_others_does_not_multiply_the_loss(stage, scale):
    """The model starts at its solution, where that input's weights are as much smaller than their neighbours."""

    def final_loss(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(40, 64), nn.Linear(64, 64), nn.Linear(64, 1))
        teacher = copy.deepcopy(model).to(DEVICE)
        model[0].weight.data[:, 3] /= scale
        model, optimizer = prepared(run, model, lambda params: torch.optim.AdamW(params, 1e-4 / scale))
        losses = []
        for _ in range(20):
            x = run.randn(32, 40)
            target = teacher(x).detach() + run.randn(32, 1) / 200
            x[:, 3] *= scale
            run.backward(loss := (model(x) - target).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return sum(losses[-10:])

    assert final_loss(ShardedRun(stage=stage, compress_traffic=True)) < 1.5 * final_loss(Run())


@pytest.mark.ranks(2)
def test_what_cannot_be_compressed_is_refused():
    with refused("nothing is sharded"):
        zeroshard.Config(stage=0, compress_traffic=True)
    model, _ = prepared(ShardedRun(stage=3, compress_traffic=True), nn.Linear(4, 4))
    model.register_forward_pre_hook(lambda module, _: module.weight.detach().clamp_(-0.1, 0.1) is None or None)
    with refused("Forward edited weight.*keep_fp32"):
        model(torch.ones(4, device=DEVICE))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "options", [["compress_traffic"], ["compact_state"], ["compress_traffic", "compact_state"]], ids=str
)
def test_a_batch_with_a_nan_leaves_nothing_behind_once_gradients_are_zeroed(stage, options):
    run = ShardedRun(stage=stage, **dict.fromkeys(options, True))
    model = nn.Sequential(nn.Linear(7, 7, bias=False), nn.Linear(7, 5, bias=False))  # each ends within a block
    plain = copy.deepcopy(model).to(DEVICE)
    model, optimizer = prepared(run, model, adamw, units=None)
    x = torch.ones(7, device=DEVICE)

    model(x * torch.nan).sum().backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0).isnan()
    optimizer.zero_grad(set_to_none=False)
    norms = []
    for each in (model, plain):
        each(x).sum().backward()
        norms.append(nn.utils.clip_grad_norm_(each.parameters(), 1.0))
    optimizer.step()

    torch.testing.assert_close(*norms, rtol=0.03, atol=0)
    assert all(weight.isfinite().all() for weight in model.state_dict().values())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [{"stage": 2}, {"stage": 2, "precision": "bf16"}, {"stage": 3}, {"stage": 2, "compact_state": True}],
    ids=str,
)
def test_training_goes_on_from_a_state_dict_after_the_weights_have_become_nan(options):
    run = ShardedRun(compress_traffic=True, **options)
    model, optimizer = prepared(
        run, nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 5), nn.Linear(5, 3)), adamw, units=None
    )
    good = copy.deepcopy(model[0].state_dict())
    x = torch.ones(7, device=DEVICE)
    model(x).sum().backward()
    model[0].weight.data.fill_(torch.nan)
    optimizer.step()
    assert model(x).isnan().all()

    model[0].load_state_dict(good)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
    assert model(x).isfinite().all()
