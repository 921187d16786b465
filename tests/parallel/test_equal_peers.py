"""Tensor-parallel peers keep bit-equal copies of their plain weights, beside parts whose sizes differ."""

import pytest
import torch
import torch.distributed as dist
from support.meshes import adamw, mesh_of, prepared, sgd
from support.paths import DEVICE
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module


def assert_peers_stay_equal(make_optimizer, **options):
    mesh = mesh_of(dp=dist.get_world_size() // 2, tp=2)
    torch.manual_seed(0)
    widths = [40, 51, 24, 24, 13]
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:])).to(DEVICE)
    parallelize_module(model, mesh["tp"], {name: ColwiseParallel(output_layouts=Replicate()) for name in "03"})
    model, optimizer = prepared(model, make_optimizer, process_group=mesh["dp"], **options)
    data = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
    for _ in range(3):
        for _ in range(2):
            model(torch.randn(2, 40, generator=data).to(DEVICE)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_mul_(list(model.parameters()), 0.999)

    own = torch.cat([value.flatten() for value in model.state_dict().values() if not isinstance(value, DTensor)])
    first = own.clone()
    dist.broadcast(first, group=mesh.get_group("tp"), group_src=0)
    assert torch.equal(own, first)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("make_optimizer", "options"),
    [
        (sgd, {"stage": 2, "compress_traffic": True}),
        (adamw, {"stage": 3, "compress_traffic": True, "compact_state": True}),
        (adamw, {"stage": 2, "compact_state": True, "precision": "bf16"}),
        (sgd, {"stage": 3, "reduce_dtype": torch.bfloat16}),
    ],
)
def test_with_the_options_that_round(make_optimizer, options):
    assert_peers_stay_equal(make_optimizer, **options)


@pytest.mark.long
@pytest.mark.ranks(6, seconds=180)
@pytest.mark.parametrize("options", [{"stage": 0}, {"stage": 3}, {"stage": 2, "reduce_dtype": torch.bfloat16}], ids=str)
def test_where_the_order_of_a_sum_matters(options):
    assert_peers_stay_equal(sgd, **options)
