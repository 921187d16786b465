"""torchao's `Float8Linear`, under its emulation of fp8."""

import contextlib
import dataclasses

import pytest
import torch
from support.models import adamw, prepared, sgd, train
from support.oracle import matches_oracle
from support.paths import DEVICE, not_simulated
from torch import nn
from torch.nn import functional as F

import zeroshard

pytestmark = [pytest.mark.ranks(2, seconds=120), not_simulated("it has no 8-bit floats")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16, bias=False)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def converted(recipe="tensorwise", **changes):
    from torchao import float8

    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True, **changes)
    return float8.convert_to_float8_training(nn.Sequential(Block(), Block(), Block()), config=config)


def loss_of(run, model):
    return F.mse_loss(model(run.randn(16, 16)).float(), run.randn(16, 16))


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("recipe", "make_optimizer"), [("tensorwise", sgd), ("rowwise", adamw)])
def test_it_trains_as_unsharded(stage, recipe, make_optimizer):
    matches_oracle(lambda run: train(run, *prepared(run, converted(recipe), make_optimizer), loss_of), stage=stage)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_mixed_precision_the_gradients_are_those_of_autocast_on_the_same_16_bit_weights(stage, precision):
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16

    def loop(run):
        model = converted()
        model.load_state_dict({name: value.to(dtype) for name, value in model.state_dict().items()})
        model, _ = prepared(run, model)
        with contextlib.nullcontext() if run.sharded else torch.autocast(DEVICE, dtype):
            loss = loss_of(run, model)
        run.backward(loss)
        return loss, [param.grad / param.grad.norm() for param in model.parameters()]

    matches_oracle(loop, 3e-3, stage=stage, precision=precision, loss_scale=1.0)


@pytest.mark.parametrize("built_sharded", [False, True])
def test_weights_that_are_wrapped_for_fsdp2s_all_gather_train_as_plain_ones(built_sharded):
    def loop(run):
        with zeroshard.sharded_init() if run.sharded and built_sharded else contextlib.nullcontext():
            model = converted(enable_fsdp_float8_all_gather=run.sharded)
        return train(run, *prepared(run, model), loss_of)

    matches_oracle(loop, stage=3)


@pytest.mark.parametrize(
    "options", [{"recompute": True}, {"offload_optimizer": "cpu", "offload_params": "cpu"}], ids=str
)
def test_with_other_options(options):
    matches_oracle(lambda run: train(run, *prepared(run, converted()), loss_of), stage=3, units=[Block], **options)
