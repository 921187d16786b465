"""With only a budget, zeroshard chooses the placement and stays inside it."""

import re

import pytest
import torch
from support.memory import PeakMemory
from support.models import adamw, mlp, prepared, train
from support.oracle import ShardedRun
from support.paths import DEVICE, ON_DEVICE, PATH
from torch import nn

import zeroshard


def stack(depth, width):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(depth)))


@pytest.mark.ranks(2, fresh=True, seconds=150)
@pytest.mark.long
def test_a_model_larger_than_the_budget_trains_within_it_as_batches_grow(tmp_path):
    def losses(model):
        run, optimizer, tiers = ShardedRun(), adamw(model.parameters(), lr=1e-3), []
        zeroshard.prepare(model, optimizer, device=DEVICE)

        def loss(rows):
            return lambda run, model: (model(run.randn(rows, 768)) - run.randn(rows, 768)).square().mean()

        values = []
        for rows in (2, 160):
            values += train(run, model, optimizer, loss(rows), steps=2)
            # Not the gradients: an accelerator frees those whenever it hears that the last rank has cleared its own.
            held = zeroshard.memory_report(model).bytes
            tiers.append(sum(held[kind]["device"] for kind in ("parameters", "masters", "optimizer")))
        return values, tiers

    budget, memory = 160e6, PeakMemory()
    # The larger buckets that suit an accelerator or a network would fill so small a budget.
    units = [nn.Linear] if ON_DEVICE or PATH.across_hosts else None
    with zeroshard.sharded_init(memory_budget="160MB", offload_dir=tmp_path, units=units):
        model = stack(40, 768)  # 190 MB of state on each rank
    seen, in_memory = losses(model)
    assert memory.growth() < 1.1 * budget, memory.growth()
    assert in_memory[0] > in_memory[1] > 0, in_memory
    assert "Stage 3, in a budget of 160.0 MB" in str(zeroshard.memory_report(model))
    torch.manual_seed(0)
    torch.testing.assert_close(seen, losses(stack(40, 768))[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("budget", ["auto", "8GB"])
def test_with_room_to_spare_nothing_moves(budget, tmp_path):
    run = ShardedRun(memory_budget=budget, offload_dir=tmp_path)
    model, optimizer = prepared(run, mlp(), adamw)
    train(run, model, optimizer)
    report = zeroshard.memory_report(model)
    assert report.stage == 2
    assert report.total == sum(row["device"] for row in report.bytes.values())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("with_disk", [False, True])
def test_a_budget_too_small_is_refused_with_the_smallest_that_would_do(with_disk, tmp_path):
    model, folder = stack(8, 512).to(DEVICE), tmp_path if with_disk else None
    optimizer = adamw(model.parameters())
    with pytest.raises(zeroshard.ZeroshardError, match="too small") as refusal:
        zeroshard.prepare(model, optimizer, memory_budget="1MB", offload_dir=folder)
    smallest = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    with pytest.raises(zeroshard.ZeroshardError, match="too small"):
        zeroshard.prepare(model, optimizer, memory_budget=int(smallest * 0.98), offload_dir=folder)
    zeroshard.prepare(model, optimizer, memory_budget=smallest, offload_dir=folder)
