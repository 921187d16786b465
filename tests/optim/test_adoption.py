"""Every optimizer that steps a prepared parameter clips, skips overflows and shards its state."""

import abc
import functools
import gc
import math

import pytest
import torch
from support.models import adamw, loss_of, mlp, prepared, sgd, train
from support.on_device import tensor
from support.oracle import ShardedRun, matches_oracle
from support.paths import DEVICE
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import zeroshard

pytestmark = pytest.mark.ranks(2)


class Descent(abc.ABC, torch.optim.Optimizer):
    def __init__(self, params, rate=lambda: 0.05):
        super().__init__(params, {})
        self.rate = rate

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad * self.rate())


def test_one_that_is_not_passed_skips_an_overflow_and_the_scale_backs_off_once():
    run = ShardedRun(stage=2, loss_scale=zeroshard.DynamicGradScaler(64, hysteresis=1))
    model = mlp().to(DEVICE)
    passed, other = adamw(model[:2].parameters()), adamw(model[2:].parameters())
    run.prepare(model, passed)
    for factor in (1, math.inf):
        before = {name: value.clone() for name, value in model.state_dict().items()}
        passed.backward(loss_of(run, model) * factor)
        for optimizer in (passed, other):
            optimizer.step()
            assert optimizer.loss_scale == (64 if factor == 1 else 32)
        model.zero_grad()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(other.state[model[2].weight]["exp_avg"]).__name__ == "ShardedTensor"


@pytest.mark.ranks(2, fresh=True)
def test_one_that_cannot_be_found_is_refused():
    run, model = ShardedRun(), mlp().to(DEVICE)
    hidden = sgd(model.parameters())
    gc.freeze()
    run.prepare(model)
    with pytest.raises(zeroshard.ZeroshardError, match="Pass it to prepare"):
        train(run, model, hidden)


def test_one_with_another_base_first():
    matches_oracle(lambda run: train(run, *prepared(run, mlp(), Descent)), stage=3)


def test_a_step_that_was_wrapped_before_prepare_clips_and_runs_its_hooks_once():
    def loop(run):
        model = mlp().to(DEVICE)
        optimizer, calls = adamw(model.parameters()), []
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        optimizer.step = functools.partial(lambda step: [calls.append(2), step()][1], optimizer.step)
        run.prepare(model, optimizer, max_grad_norm=0.01)
        for _ in range(2):
            run.backward(loss_of(run, model))
            if not run.sharded:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
        return calls

    matches_oracle(loop, stage=2)


def test_a_compiled_step():
    def loop(run):
        model, optimizer = prepared(run, mlp(), adamw)
        if run.sharded:
            optimizer.step = torch.compile(optimizer.step, backend="eager")
        return train(run, model, optimizer)

    matches_oracle(loop, stage=3)


def test_a_scalar_parameter_keeps_its_fused_state_on_every_rank():
    def loop(run):
        model = nn.ParameterList([torch.ones(33), torch.tensor(2.0)])
        model, optimizer = prepared(run, model, functools.partial(sgd, fused=True), units=None)
        train(run, model, optimizer, lambda run, model: (model[0] * model[1]).sum())
        return optimizer.state_dict()["state"]

    matches_oracle(loop, stage=2)


def test_an_infinite_weight_stays_infinite_and_a_zero_gradient_is_zeros():
    def loop(run):
        model = mlp()
        model[4].bias.data[0] = -math.inf
        model, optimizer = prepared(run, model, adamw)
        return train(run, model, optimizer, lambda run, model: model(run.randn(4, 5)).exp().sum())

    matches_oracle(loop, stage=2)
    run = ShardedRun(stage=2)
    model, _ = prepared(run, nn.Linear(3, 3, bias=False))
    model.weight.sgn().sum().backward()
    assert not model.weight.grad.any()


@pytest.mark.ranks(2, fresh=True)
def test_values_that_differ_by_rank_within_a_step_are_refused():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp(), functools.partial(Descent, rate=lambda: tensor(0.1 + run.rank)))
    with pytest.raises(zeroshard.ZeroshardError, match="different values"):
        train(run, model, optimizer)


@pytest.mark.ranks(2, fresh=True)
def test_state_that_is_a_tensor_subclass_is_refused():
    class Paired(Descent):
        def step(self):
            for param in self.param_groups[0]["params"]:
                self.state[param]["pair"] = TwoTensor(torch.zeros(param.shape), torch.zeros(param.shape))

    run = ShardedRun(stage=2)
    with pytest.raises(zeroshard.ZeroshardError, match="as a TwoTensor, which cannot be sharded"):
        train(run, *prepared(run, mlp(), Paired))


def test_a_step_before_the_gradients_are_averaged_is_refused():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp())
    model[0].register_forward_hook(lambda _, __, output: output.register_hook(lambda _: optimizer.step()) and None)
    with pytest.raises(zeroshard.ZeroshardError, match="register_post_accumulate_grad_hook"):
        train(run, model, optimizer)
    zeroshard.release(model)


def test_a_run_whose_steps_are_all_skipped_is_reported():
    run = ShardedRun(stage=2, precision="bf16")
    model, optimizer = prepared(run, nn.Linear(5, 2), adamw)
    with pytest.warns(zeroshard.ZeroshardWarning, match="The last 50 steps were all skipped"):
        train(run, model, optimizer, lambda run, model: loss_of(run, model) * math.nan, steps=51)
