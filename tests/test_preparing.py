"""Bad input to prepare() raises on every rank, names the cause, and changes nothing."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support.models import mlp, sgd
from torch import nn

import zeroshard


def shared_memory():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = nn.Parameter(model[0].weight.data)
    return model


REFUSED = {
    "Did you mean `stage`": lambda rank: (mlp(), None, {"stgae": 3} if rank else {}),
    "not in this model": lambda rank: (mlp(), sgd(mlp().parameters()), {}),
    "Optimizer second, not a Config": lambda rank: (mlp(), zeroshard.Config(), {}),
    "SparseAdam cannot": lambda rank: (model := mlp(), torch.optim.SparseAdam(model.parameters()), {}),
    "finds no accelerator|has . of type": lambda rank: (mlp(), None, {"device": "xla" if rank == 1 else "cpu"}),
    "does not divide": lambda rank: (mlp(), None, {"shard_size": 2}),
    "matches no module": lambda rank: (mlp(), None, {"units": [nn.Conv2d]}),
    "lazy module": lambda rank: (nn.LazyLinear(3), None, {}),
    "over the same memory": lambda rank: (shared_memory(), None, {}),
    r"`stage` is 2 on rank 0 but 3 on rank 2": lambda rank: (mlp(), None, {"stage": 2 + rank // 2}),
    r"0.weight is \(17, 5\).* on rank 0 but \(18, 5\).* on rank 2": lambda rank: (mlp(width=17 + rank // 2), None, {}),
    r"bias is .* on rank 0 but absent on rank 1": lambda rank: (nn.Linear(2, 2, bias=rank != 1), None, {}),
    r"weight is .* but .*frozen on rank 1": lambda rank: (nn.Linear(2, 2).requires_grad_(rank != 1), None, {}),
    r"`lr` in group 0 is 1 on rank 0 but 2": lambda rank: (
        model := mlp(),
        sgd(model.parameters(), lr=1.0 + rank // 2),
        {},
    ),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    model, optimizer, options = REFUSED[message](dist.get_rank())
    classes = [type(param) for param in model.parameters()], type(optimizer)
    with pytest.raises(zeroshard.ZeroshardError, match=message):
        zeroshard.prepare(model, optimizer, **options)
    assert ([type(param) for param in model.parameters()], type(optimizer)) == classes


@pytest.mark.ranks(2)
def test_a_second_prepare_is_refused_and_the_model_still_works():
    model, _ = zeroshard.prepare(mlp(), stage=3)
    expected = model(torch.ones(5))
    for again in (model, model[0], nn.Sequential(model)):
        with pytest.raises(zeroshard.ZeroshardError, match="already prepared"):
            zeroshard.prepare(again)
    torch.testing.assert_close(model(torch.ones(5)), expected)


def test_with_no_launcher_it_runs_as_one_rank_and_imports_no_framework():
    script = (
        "import sys, torch, zeroshard\n"
        "model, _ = zeroshard.prepare(torch.nn.Linear(1, 1), stage=3)\n"
        "model(torch.ones(1)).backward()\n"
        "print(model.weight.grad.item(), {'transformers', 'accelerate', 'lightning', 'numba'} & set(sys.modules))"
    )
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stdout) == (0, "1.0 set()\n"), done.stderr
