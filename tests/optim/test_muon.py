"""Stock Muon: one rank orthogonalises each matrix."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import prepared, train
from support.oracle import ShardedRun, matches_oracle
from torch import nn

from zeroshard import _compat


def matrices():
    widths = [5, 9, 9, 7, 9, 9, 8, 9, 9, 9, 2]
    model = nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in itertools.pairwise(widths)))
    model[2].weight.data = model[2].weight.data.T.contiguous().T
    return model


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {"stage": 3}),
        ({"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}, {"stage": 2, "packed": True}),
        ({}, {"stage": 3, "offload_optimizer": "cpu"}),
        ({}, {"stage": 0}),
    ],
)
def test_the_results_are_those_of_its_own_code(settings, options):
    assert_divided(settings, options)


@pytest.mark.ranks(4)
def test_replicas_divide_the_matrices_too():
    assert_divided({}, {"stage": 3, "shard_size": 2})


def assert_divided(settings, options):
    def trained():
        run = ShardedRun(**options)
        model, optimizer = prepared(run, matrices(), lambda params: torch.optim.Muon(params, lr=0.02, **settings))
        train(run, model, optimizer)
        return dict(model.state_dict()), optimizer.state_dict()["state"]

    with mock.patch.object(_compat, "orthogonalise", wraps=_compat.orthogonalise) as orthogonalise:
        divided = trained()
    with mock.patch("zeroshard.optim.muon.applies", return_value=False):
        torch.testing.assert_close(divided, trained(), rtol=0, atol=1e-7)

    shapes = [sorted(call.args[0].shape) for call in orthogonalise.call_args_list]
    own = torch.tensor([sum(short * short * (2 * long + short) for short, long in shapes), len(shapes)])
    total = own.to(ShardedRun().device, copy=True)
    dist.all_reduce(total)
    assert total[1].item() == 3 * 10
    assert own[0] <= 1.2 * total[0].item() / dist.get_world_size()


@pytest.mark.ranks(2)
def test_the_results_are_plain_pytorchs():
    matches_oracle(lambda run: train(run, *prepared(run, matrices(), torch.optim.Muon)), 1e-4, stage=3)
