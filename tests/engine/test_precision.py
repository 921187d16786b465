"""16 bits over fp32 masters, and loss scales."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from support.models import adamw, loss_of, mlp, prepared, sgd, train
from support.on_device import ones, tensor, zeros
from support.oracle import ShardedRun, matches_oracle
from support.paths import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import zeroshard
from zeroshard.api import cautions
from zeroshard.process import hardware


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_fp32_images_into_a_16_bit_convnet(stage, precision):
    def loop(run):
        model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(27, 2))
        inside = []
        model[3].register_forward_pre_hook(lambda layer, args: inside.append((layer.weight.dtype, args[0].dtype)))
        losses = train(
            run, *prepared(run, model), lambda run, model: (model(run.randn(4, 1, 5, 5)) - 1).square().mean() / 4
        )
        half = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision] if run.sharded else torch.float32
        assert set(inside) == {(half, half)}
        return losses

    matches_oracle(loop, 0.01, stage=stage, precision=precision, loss_scale=256.0 if precision == "fp16" else None)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("quiet", [False, True])
def test_sums_over_passes_and_ranks_are_kept_in_fp32(quiet):
    run = ShardedRun(precision="bf16")
    model, _ = prepared(run, nn.Linear(1, 1, bias=False))
    for x in [256.0 if run.rank == 0 else 1.0] + [1 / 64] * 8:
        with model.no_sync() if quiet else torch.enable_grad():
            model(tensor([[x]])).sum().backward()
    model(zeros(1, 1)).sum().backward()
    assert model.weight.grad.item() == pytest.approx(258 / 3 + 1 / 8, rel=1e-6)


@pytest.mark.ranks(2)
def test_the_scale_saves_gradients_that_fp16_would_lose():
    run = ShardedRun(precision="fp16")
    model, optimizer = prepared(run, nn.Linear(1, 1, bias=False))
    optimizer.backward(model(ones(1, 1)).sum() * 2**-30)
    assert (optimizer.loss_scale, model.weight.grad.item()) == (2**16, 2**-30)


@pytest.mark.ranks(2)
def test_pipeline_stages_hand_on_true_gradients():
    def loop(run):
        (first, first_optimizer), (second, second_optimizer) = prepared(run, mlp(5, 5)), prepared(run, mlp())
        hidden = first(run.randn(4, 5))
        received = hidden.detach().requires_grad_()
        run.backward(second(received).square().mean(), second_optimizer if run.sharded else None)
        if run.sharded:
            first_optimizer.backward_by_grad(hidden, received.grad)
        else:
            run.backward(hidden, gradient=received.grad)
        first_optimizer.step()
        second_optimizer.step()
        return received.grad

    matches_oracle(loop, stage=3, loss_scale=64.0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("also_given_to_prepare", [False, True])
def test_the_dynamic_scaler_driven_by_hand_acts_as_torchs(also_given_to_prepare):
    def loop(run):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=32.0, growth_interval=2)
        if run.sharded:
            scaler = zeroshard.DynamicGradScaler(32, growth_interval=2, hysteresis=1)
        model, optimizer = prepared(run, mlp(), adamw, loss_scale=scaler if also_given_to_prepare else None)
        scales = []
        for step in range(6):
            run.backward(scaler.scale(loss_of(run, model) * (math.inf if (step, run.rank) == (3, 1) else 1)))
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        return scales

    matches_oracle(loop, stage=2)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 3])
def test_model_parallel_ranks_share_norms_and_overflows(stage):
    rank = dist.get_rank()
    data = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    partners = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    model = nn.Linear(1 + rank // 2 * 2, 1, bias=False)  # one weight in the first half, three in the second
    options = {
        "stage": stage,
        "precision": "bf16",
        "device": DEVICE,
        "process_group": data,
        "model_parallel_group": partners,
    }
    model, optimizer = zeroshard.prepare(model, sgd(model.parameters()), **options)
    for poisoned in (False, True):
        before = model.weight.clone()
        optimizer.zero_grad()
        model(ones(model.in_features)).sum().mul(math.inf if poisoned and rank == 3 else 1).backward()
        if not poisoned:
            assert optimizer.clip_grad_norm(1.0).item() == pytest.approx(2.0)
            assert nn.utils.clip_grad_norm_(model.parameters(), 9.0, 1).item() == pytest.approx(2.0)
        optimizer.step()
        assert optimizer.step_was_skipped == poisoned == torch.equal(before, model.state_dict()["weight"])


@pytest.mark.ranks(1)
def test_slow_16_bits_and_an_unscaled_fp16_loop_each_warn_once():
    cautions._warned_slow.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        prepared(ShardedRun(precision="fp16"), mlp())
        run = ShardedRun(precision="fp16")
        model, optimizer = prepared(run, mlp())
        for _ in range(2):
            loss_of(run, model).backward()
            optimizer.step()
    messages = [str(warning.message) for warning in caught]
    assert sum("no fast fp16" in text for text in messages) == (not hardware.computes_natively(DEVICE, torch.float16))
    assert sum("optimizer.backward(loss)" in text for text in messages) == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_reduce_dtype_is_the_precision_of_the_sum(stage, precision):
    terms = {torch.float32: (1.0, 256.0), torch.bfloat16: (1.0, 256.0), torch.float16: (49152.0, 32768.0)}
    averages = {}
    for dtype, values in terms.items():
        run = ShardedRun(stage=stage, precision=precision, reduce_dtype=dtype)
        model, _ = prepared(run, nn.Linear(1, 1, bias=False))
        model(tensor([[values[run.rank]]])).sum().backward()
        averages[dtype] = model.weight.grad.item()
    assert averages == {torch.float32: 128.5, torch.bfloat16: 128.0, torch.float16: 40960.0}


class ReturnsTheGradOfAWeight(torch.autograd.Function):
    """As reversible layers do, it calls backward and hands on what that leaves in `grad`."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x.detach().requires_grad_(), weight
        return (x * weight).tanh()

    @staticmethod
    def backward(ctx, grad):
        earlier, ctx.weight.grad = ctx.weight.grad, None
        with torch.enable_grad():
            (ctx.x * ctx.weight).tanh().backward(grad)
        own, ctx.weight.grad = ctx.weight.grad, earlier
        return ctx.x.grad, own


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("stage", [2, 3])
def test_plain_leaves_and_their_hooks_get_true_gradients_within_nested_passes(stage):
    def loop(run):
        model, optimizer = prepared(run, mlp(5, 5))
        plain = nn.Linear(5, 5).to(run.device)
        gate, factor = nn.Parameter(run.randn(5)), run.randn(5).requires_grad_()
        x = run.randn(4, 5).requires_grad_()
        seen = []
        for leaf in (plain.weight, factor, x):
            leaf.register_hook(lambda grad: seen.append(grad.clone()) or grad.clamp(-0.02, 0.02))
            leaf.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()))

        def outer(hidden):
            return checkpoint(lambda hidden: plain(hidden) * factor, model(hidden), use_reentrant=True).tanh()

        for _ in range(2):
            hidden = checkpoint(outer, plain(x), use_reentrant=True)
            run.backward(plain(ReturnsTheGradOfAWeight.apply(hidden, gate)).square().mean(), optimizer)
        optimizer.step()
        return seen, [leaf.grad for leaf in (plain.weight, plain.bias, gate, factor, x)]

    matches_oracle(loop, stage=stage, loss_scale=1024)


@pytest.mark.ranks(2)
def test_a_16_bit_weight_that_is_unfrozen_without_a_master_is_refused_before_its_step():
    run = ShardedRun(stage=3, precision="bf16")
    model = mlp().bfloat16()
    model[0].requires_grad_(False)
    model, optimizer = prepared(run, model, lambda params: adamw(params, lr=2e-5, eps=1e-8))
    train(run, model, optimizer, steps=1)
    model[0].requires_grad_(True)
    before = model[0].weight.detach().clone()
    with pytest.raises(zeroshard.ZeroshardError, match=r"0\.weight was frozen .* no fp32 master"):
        train(run, model, optimizer, steps=1)

    zeroshard.release(model)
    run.prepare(model, optimizer)
    train(run, model, optimizer, steps=1)
    assert (model[0].weight != before).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("option", ["compact_state", "compress_traffic"])
def test_a_weight_that_is_unfrozen_later_trains_exactly_under_the_options_that_round(option):
    def loop(run):
        model, optimizer = prepared(run, mlp().requires_grad_(False), adamw)
        return train(run, model.requires_grad_(True), optimizer)

    matches_oracle(loop, stage=3, **{option: True})
