"""Optimizers whose kernels need a tensor's address are refused, before one of those kernels meets address 0."""

import pytest
import torch
from support.checkpoints import refused
from support.models import loss_of, mlp, prepared, train
from support.oracle import ShardedRun

pytestmark = pytest.mark.ranks(2)


def from_module(module):
    """A user's subclass of a stand-in for that module's optimizer."""
    return type("Mine", (type("FusedAdam", (torch.optim.Adam,), {"__module__": module}),), {})


@pytest.mark.parametrize(
    "module", ["deepspeed.ops.adam.fused_adam", "apex.optimizers.fused_adam", "transformer_engine.pytorch.optimizers"]
)
def test_a_known_one_is_refused_by_name_and_the_model_still_trains(module):
    run, cls, message = ShardedRun(stage=2), from_module(module), r"Mine, .* C\+\+ .* Use torch.optim.AdamW"
    model = mlp().to(run.device)
    with refused(message):
        run.prepare(model, cls(model.parameters()))

    not_passed = cls(model.parameters())
    model, optimizer = prepared(run, model)
    with refused(message):
        not_passed.step()
    with refused(message):
        cls(model.parameters())
    assert all(loss.isfinite() for loss in train(run, model, optimizer))


class ByAddress(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            torch._C.TensorBase.data_ptr(param.grad)  # the call that an extension makes in C++


@pytest.mark.ranks(2, fresh=True)
def test_any_other_is_named_when_it_asks_for_an_address():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp(), lambda params: ByAddress(params, 0.1))
    run.backward(loss_of(run, model))
    with refused(r"ByAddress, .* C\+\+ .* Use torch.optim.AdamW"):
        optimizer.step()
