"""An expert in a list that got no token is not stepped, as in the unsplit model, where its gradient is None."""

import pytest
import torch
import torch.distributed as dist
from support.meshes import adamw, mesh_of, sgd
from support.paths import DEVICE
from torch import nn

import zeroshard

pytestmark = pytest.mark.ranks(4)
# For each step and each of its passes, the experts that get tokens.
ROUTES = [[[0, 3]], [[0, 1], [3]], [[1]], [[0, 1, 2, 3]], [[2]], [[0], [2]]]


class Mixture(nn.Module):
    def __init__(self, numbers):
        super().__init__()
        torch.manual_seed(0)
        self.gate = nn.Linear(6, 6)
        experts = [nn.Linear(6, 6) for _ in range(4)]
        self.experts = nn.ModuleList(experts[number] for number in numbers)
        self.numbers = numbers

    def forward(self, x, route):
        x = self.gate(x)
        outputs = [expert(x) for number, expert in zip(self.numbers, self.experts, strict=True) if number in route]
        return x.square().mean() + sum(each.square().mean() for each in outputs)


def inputs(step, rank):
    return torch.randn(3, 6, generator=torch.Generator().manual_seed(10 * step + rank), device="cpu").to(DEVICE)


def train(model, optimizer, compute_loss, set_to_none):
    for step, routes in enumerate(ROUTES):
        for route in routes:
            compute_loss(step, route).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(set_to_none)


def foreach_sgd(params):
    return sgd(params, foreach=True)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("make_optimizer", [sgd, foreach_sgd, adamw])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_its_weights_and_state_are_the_unsplit_models(stage, make_optimizer, set_to_none, tmp_path):
    halves = [0, 1], [2, 3]
    plain = Mixture([0, 1, 2, 3]).to(DEVICE)
    expected = make_optimizer(plain.parameters())

    def average(step, route):
        return sum(plain(inputs(step, rank), set(route) & set(halves[rank % 2])) for rank in range(4)) / 4

    train(plain, expected, average, set_to_none)

    model = Mixture(halves[dist.get_rank() % 2]).to(DEVICE)
    experts = {model.experts: mesh_of(dp=2, ep=2)["ep"]}
    model, optimizer = zeroshard.prepare(model, make_optimizer(model.parameters()), stage=stage, experts=experts)
    train(model, optimizer, lambda step, route: model(inputs(step, dist.get_rank()), route), set_to_none)
    for number, expert in zip(model.numbers, model.experts, strict=True):
        torch.testing.assert_close(expert.state_dict(), plain.experts[number].state_dict(), atol=1e-5, rtol=0)

    zeroshard.save(tmp_path, model, optimizer)
    unsplit = Mixture([0, 1, 2, 3]).to(DEVICE)
    unsplit, its_optimizer = zeroshard.prepare(unsplit, make_optimizer(unsplit.parameters()))
    zeroshard.load(tmp_path, unsplit, its_optimizer)
    torch.testing.assert_close(its_optimizer.state_dict()["state"], expected.state_dict()["state"], atol=1e-5, rtol=0)
