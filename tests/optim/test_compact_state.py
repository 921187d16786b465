"""`compact_state`: Adam's run in under 7 bytes a parameter."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import refused
from support.models import adamw, prepared, sgd
from support.oracle import Run, ShardedRun
from support.paths import DEVICE, ON_DEVICE
from support.ranks import on_ranks
from support.tracking import assert_tracks, model_and_optimizer, steps, weights_of
from torch import nn

import zeroshard
from zeroshard.checkpoint.reader import verify
from zeroshard.config import Config
from zeroshard.engine.setup.plan import plan_sharding
from zeroshard.layout.estimate import estimate

OFFLOADS = {"offload_optimizer": "cpu", "offload_params": "cpu"}
SETUPS = [
    {"stage": 0},
    {"stage": 2, "packed": True},
    {"stage": 3},
    {"stage": 2, "precision": "bf16"},
    {"stage": 3, "precision": "fp16", "loss_scale": 64.0, "packed": True},
    {"stage": 2, "offload_optimizer": "cpu"},
    {"stage": 3, **OFFLOADS},
    {"stage": 3, "on_disk": True},
    {"stage": 3, "memory_budget": "200MB"},
]
each_setup = pytest.mark.parametrize("options", SETUPS, ids=lambda options: "-".join(map(str, options.values())))


@pytest.mark.ranks(2)
@each_setup
def test_training_tracks_fp32_adamw(options):
    assert_tracks(0.06, compact_state=True, **options)


@pytest.mark.ranks(4)
def test_accumulating_with_replicas_tracks_it_too():
    adam = functools.partial(torch.optim.Adam, lr=0.01, eps=0.03, weight_decay=0.1)
    assert_tracks(0.06, adam, passes=4, stage=3, shard_size=2, compact_state=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [SETUPS[1], SETUPS[2], SETUPS[6], SETUPS[7]], ids=str)
def test_a_sum_over_128_passes_is_within_2_percent(options):
    """The second sum follows an edit, and the third a step: neither may keep anything of the one before."""

    def sums(run):
        torch.manual_seed(0)
        model, optimizer = prepared(run, nn.Linear(64, 9, bias=False), lambda params: torch.optim.AdamW(params, 0.0))
        for size, passes in ((1e4, 128), (1, 7), (1e-4, 7)):
            for _ in range(passes):
                run.backward(size * (model(run.randn(4, 64)) * run.randn(4, 9)).sum())
            yield model.weight.grad.clone()
            if size == 1:
                optimizer.step()
            optimizer.zero_grad(set_to_none=size == 1)

    for seen, expected in zip(list(sums(ShardedRun(compact_state=True, **options))), sums(Run()), strict=True):
        assert (seen - expected).norm() < 0.02 * expected.norm()


def state_of(model, optimizer):
    return dict(model.state_dict()), optimizer.state_dict()["state"]


@pytest.mark.ranks(2)
@each_setup
def test_resuming_is_bit_for_bit_from_a_checkpoint_and_from_state_dicts(tmp_path, options):
    def finished(resume):
        run = ShardedRun(compact_state=True, **options)
        model, optimizer = model_and_optimizer(run)
        resume(run, model, optimizer)
        steps(ShardedRun(), model, optimizer, 2)
        return state_of(model, optimizer)

    def begin(run, model, optimizer):
        steps(run, model, optimizer, 2)
        zeroshard.save(tmp_path, model, optimizer)
        saved.extend(copy.deepcopy([model.state_dict(), optimizer.state_dict()]))

    saved = []
    expected = finished(begin)
    for resume in (
        lambda run, model, optimizer: zeroshard.load(tmp_path, model, optimizer),
        lambda run, model, optimizer: (model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])),
    ):
        torch.testing.assert_close(finished(resume), expected, rtol=0, atol=0)


def wide(run, **options):
    model, optimizer = prepared(run, nn.Sequential(nn.Linear(1100, 1001), nn.Linear(1001, 33)), adamw, **options)
    model(run.randn(2, 1100)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def test_checkpoints_are_small_and_move_between_ranks_and_formats(tmp_path):
    def save(compact):
        model, optimizer = wide(ShardedRun(stage=3, compact_state=compact))
        zeroshard.save(tmp_path / str(compact), model, optimizer)
        torch.save(state_of(model, optimizer), tmp_path / f"{compact}-{dist.get_rank()}.pt")

    def load(saved_compact, compact):
        model, optimizer = wide(ShardedRun(stage=3, compact_state=compact))
        zeroshard.load(tmp_path / str(saved_compact), model, optimizer)
        expected = torch.load(tmp_path / f"{saved_compact}-0.pt", map_location="cpu")
        weights, states = state_of(model, optimizer)
        rounding = 0 if saved_compact else 1  # by at most one level of each format
        torch.testing.assert_close(weights, expected[0], rtol=rounding * 2**-15, atol=0, check_device=False)
        for number, state in expected[1].items():
            for key, values in state.items():
                most = rounding * values.abs().max().item() * (0.025 if key == "exp_avg" else 1e-9)
                share = rounding * (key == "exp_avg_sq") / 8
                torch.testing.assert_close(states[number][key].cpu(), values, rtol=share, atol=most)

    for compact in (True, False):
        on_ranks(2, save, compact)
    small, large = (verify(tmp_path / name) for name in ("True", "False"))
    assert (small.version, large.version) == (4, 1)
    assert small.nbytes < 0.44 * large.nbytes
    for size, saved_compact, compact in [(3, True, True), (1, True, False), (3, False, True)]:
        on_ranks(size, load, saved_compact, compact)


@pytest.mark.ranks(2)
def test_stage_3_holds_what_the_plan_says_and_that_is_under_7_bytes():
    before = torch.accelerator.memory_allocated() if ON_DEVICE else 0
    model, _ = wide(ShardedRun(stage=3, compact_state=True))
    share = sum(param.numel() for param in model.parameters()) / 2
    held = zeroshard.memory_report(model).model_state
    plain = nn.Sequential(nn.Linear(1100, 1001), nn.Linear(1001, 33))
    plan = plan_sharding(plain, Config(compact_state=True, units=[nn.Linear]), torch.device(DEVICE), {})
    assert held == pytest.approx(estimate(plan.shapes(), 3, 2, 2).model_state, rel=0.01)
    assert held < 6.25 * share
    if ON_DEVICE:
        assert torch.accelerator.memory_allocated() - before - zeroshard.memory_report(model).total < 0.1 * share


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compress", [False, True])
def test_an_overflow_skips_the_step_and_leaves_no_trace(compress):
    def trained(overflows):
        run = ShardedRun(stage=3, compact_state=True, compress_traffic=compress, loss_scale=8.0)
        model, optimizer = model_and_optimizer(run)
        steps(run, model, optimizer, 1)
        if overflows:
            optimizer.backward(model(torch.arange(9, device=DEVICE)).sum() * (math.inf if run.rank else 1.0))
            optimizer.step()
            assert optimizer.step_was_skipped
            optimizer.zero_grad()
        steps(run, model, optimizer, 1)
        return weights_of(model)

    assert torch.equal(trained(True), trained(False))


@pytest.mark.ranks(2)
def test_edits_reach_compact_weights_and_frozen_ones_stay_exact():
    model = nn.Sequential(nn.Linear(37, 41), nn.Linear(41, 3).requires_grad_(False)).to(DEVICE)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    zeroshard.prepare(model, stage=3, compact_state=True)
    for weight in (model[0].weight.data, expected["0.weight"]):
        weight[3:30, 5:9] = 0.25
        weight.mul_(3)
    state = model.state_dict()
    torch.testing.assert_close(state.pop("0.weight"), expected.pop("0.weight"), rtol=2e-4, atol=0)
    torch.testing.assert_close(dict(state), expected, rtol=0, atol=0)


SMALL_EDITS = {
    "mul_": lambda weight: weight.mul_(1 - 1e-5),
    "lerp_": lambda weight: weight.lerp_(torch.zeros(weight.shape, device=DEVICE), 1e-5),
    "foreach": lambda weight: torch._foreach_mul_([weight], 1 - 1e-5),
    "a part": lambda weight: weight[1:, 3:].mul_(1 - 1e-5),
    "a copy": lambda weight: weight.copy_(weight * (1 - 1e-5)),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("edit", SMALL_EDITS)
def test_edits_that_are_smaller_than_a_level_add_up(edit):
    model, _ = prepared(ShardedRun(stage=3, compact_state=True), nn.Linear(37, 41), adamw)
    start = model.weight.detach().clone()
    expected = start.clone()
    with torch.no_grad():
        for _ in range(60):
            SMALL_EDITS[edit](model.weight)
            SMALL_EDITS[edit](expected)
        share = (start - model.weight).abs().sum() / (start - expected).abs().sum()
    assert share.item() == pytest.approx(1, abs=0.05)


def wrap_the_step(optimizer):
    step = optimizer.step
    optimizer.step = lambda: step()
    return optimizer


@pytest.mark.ranks(1)
@pytest.mark.parametrize("reason", ["wrapped", "float64"])
def test_the_second_moment_decays_when_adam_runs_its_own_code(reason):
    def second_moment(run):
        model = nn.Linear(32, 64, bias=False)
        if reason == "float64":
            model.gain = nn.Parameter(torch.ones(1, dtype=torch.float64))
        wrap = wrap_the_step if reason == "wrapped" else lambda optimizer: optimizer
        model, optimizer = prepared(run, model, lambda params: wrap(torch.optim.AdamW(params, betas=(0.9, 0.99))))
        for step in range(60):
            loss = model(run.randn(4, 32)).square().sum() * (1e-3 if step else 1)
            (loss + getattr(model, "gain", 0)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer.state[model.weight]["exp_avg_sq"].log().mean().exp().item()

    assert second_moment(ShardedRun(stage=3, compact_state=True)) == pytest.approx(second_moment(Run()), rel=0.08)


@pytest.mark.ranks(1)
def test_adam_steps_compact_weights_alike_beside_a_float64_parameter():
    def trained(dtype):
        run = ShardedRun(stage=3, compact_state=True)
        model = nn.Linear(32, 8)
        model.gain = nn.Parameter(torch.ones(1, dtype=dtype))
        model, optimizer = prepared(run, model, adamw)
        for _ in range(3):
            (model(run.randn(4, 32)).square().sum() + model.gain.square().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    wide, narrow = trained(torch.float64), trained(torch.float32)
    assert torch.equal(wide["weight"], narrow["weight"])
    torch.testing.assert_close(wide["gain"].float(), narrow["gain"])


@pytest.mark.ranks(1)
@pytest.mark.parametrize("clips", [False, True])
def test_hundreds_of_equal_gradients_add_up(clips):
    def total(run):
        model, _ = prepared(run, nn.Linear(64, 64, bias=False), adamw)
        for _ in range(300):
            model(torch.ones(64, device=DEVICE)).sum().backward()
            if clips:  # a factor, which the next pass folds into the records
                model.weight.grad.mul_(0.999)
        return model.weight.grad.mean().item()

    assert total(ShardedRun(stage=3, compact_state=True)) == pytest.approx(total(Run()), rel=0.015)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loop", ["accumulating", "wrapped", "editing", "after a skipped step"])
def test_resuming_is_bit_for_bit_wherever_else_it_rounds(tmp_path, loop):
    def make_optimizer(params):
        return wrap_the_step(adamw(params)) if loop == "wrapped" else adamw(params)

    def train(model, optimizer):
        if loop == "editing":
            model.head.weight.data.mul_(0.999)
        steps(ShardedRun(), model, optimizer, 2, passes=2)

    def finished(resume):
        run = ShardedRun(stage=3, compact_state=True, compress_traffic=True, loss_scale=8.0)
        model, optimizer = model_and_optimizer(run, make_optimizer)
        resume(model, optimizer)
        train(model, optimizer)
        return copy.deepcopy(state_of(model, optimizer))

    def begin(model, optimizer):
        train(model, optimizer)
        if loop == "after a skipped step":
            optimizer.backward(model(torch.arange(9, device=DEVICE)).sum() * math.inf)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        zeroshard.save(tmp_path, model, optimizer)
        saved.extend(copy.deepcopy([model.state_dict(), optimizer.state_dict()]))

    saved = []
    expected = finished(begin)
    torch.testing.assert_close(finished(functools.partial(zeroshard.load, tmp_path)), expected, rtol=0, atol=0)
    if loop != "editing":
        seen = finished(lambda model, optimizer: (optimizer.load_state_dict(saved[1]), model.load_state_dict(saved[0])))
        torch.testing.assert_close(seen, expected, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_replicas_round_alike_after_one_has_edited_alone():
    run = ShardedRun(stage=0, compact_state=True, precision="bf16")
    model, optimizer = prepared(run, nn.Linear(32, 4), adamw)
    if run.rank == 0:
        model.weight.data.mul_(1)
    for _ in range(2):
        model(run.randn(2, 32)).sum().backward()
        model.weight.data.mul_(0.999)
        optimizer.step()
    first = model.weight.detach().clone()
    dist.broadcast(first, 0)
    assert torch.equal(model.weight, first)


@pytest.mark.ranks(2)
def test_another_optimizer_is_refused_by_name():
    run = ShardedRun(compact_state=True)
    with refused("compact_state is for.*this SGD"):
        model_and_optimizer(run, sgd)
    model, _ = model_and_optimizer(run)
    with refused("compact_state is for.*this RMSprop"):
        steps(run, model, torch.optim.RMSprop(model.parameters()), 1)
