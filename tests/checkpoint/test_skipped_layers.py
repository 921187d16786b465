"""A resumed run is bit for bit the run that never stopped, whichever layers each rank uses, and in whatever order."""

import random

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import assert_same
from support.models import adamw, sgd
from support.paths import DEVICE
from torch import nn

import zeroshard

LAYERS, WIDTH = 6, 32


class Wandering(nn.ModuleList):
    def forward(self, x, route):
        for index in route:
            x = x + self[index](x).tanh()
        return x


def start(make_optimizer, options):
    torch.manual_seed(0)
    model = Wandering(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)).to(DEVICE)
    return zeroshard.prepare(model, make_optimizer(model.parameters()), units=[nn.Linear], **options)


def train(model, optimizer, steps):
    for step in steps:
        draw = random.Random(10 * step + dist.get_rank())
        inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(draw.randrange(1000)), device="cpu")
        model(inputs.to(DEVICE), draw.choices(range(LAYERS), k=draw.randint(1, 12))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: value.clone() for name, value in model.state_dict().items()}


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("make_optimizer", "options"),
    [(sgd, {"stage": 2}), (sgd, {"stage": 3}), (adamw, {"stage": 3, "compact_state": True})],
)
def test_it_resumes_bit_for_bit_in_a_new_model_and_in_the_one_that_went_on(tmp_path, make_optimizer, options):
    never_saved = train(*start(make_optimizer, options), range(9))
    first = start(make_optimizer, options)
    train(*first, range(4))
    zeroshard.save(tmp_path, *first)
    assert_same(train(*first, range(4, 9)), never_saved)
    for resumed in (start(make_optimizer, options), first):
        zeroshard.load(tmp_path, *resumed)
        assert_same(train(*resumed, range(4, 9)), never_saved)
