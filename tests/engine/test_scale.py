"""Simulated: one rank of the real engine, on torch's fake process group and on meta tensors, against the plan."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.paths import cpu_only
from support.ranks import Job
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import zeroshard
from zeroshard.api import building
from zeroshard.cli import planning
from zeroshard.engine.engine import engine_of
from zeroshard.optim import overflow
from zeroshard.process import hardware

pytestmark = cpu_only("the meta device plays the accelerator here")

META, WIDTH, DEPTH = torch.device("meta"), 4096, 37


def simulate(ranks, stage, shard_size):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=ranks // 2 + 1, world_size=ranks)
    with META:
        layers = [[nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 6 * WIDTH), nn.Linear(6 * WIDTH, WIDTH)] for _ in range(DEPTH)]
        model = nn.Sequential(*(nn.Sequential(*block) for block in layers))
    buckets = planning.buckets_of(model, zeroshard.Config(precision="bf16"), META)
    planned = planning.rows(buckets, ranks, shard_size)[stage].needs
    with (  # the meta device plays the accelerator; it has no autocast, and no values to check
        mock.patch.object(hardware, "local_device", lambda: META),
        mock.patch.object(building, "on_meta", lambda _: False),
        mock.patch.object(overflow, "overflowed", lambda _: False),
        mock.patch("zeroshard.engine.options.precision.autocast_is_on", lambda *_: True),
        mock.patch.object(torch, "is_autocast_enabled", lambda *_: True),
    ):
        optimizer = torch.optim.AdamW(model.parameters())
        zeroshard.prepare(model, optimizer, stage=stage, precision="bf16", shard_size=shard_size)
        connection, counts = engine_of(model, "").context.transport.connection, []
        for _ in range(2):
            model(torch.empty(1, WIDTH, dtype=torch.bfloat16, device=META)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            with connection.session.mutation("a count"):
                counts.append((connection.p2p.bytes_sent, connection.p2p.messages))
    assert sum(param.numel() for param in model.parameters()) == pytest.approx(7.5e9, rel=0.01)
    measured = zeroshard.memory_report(model).model_state, *(b - a for a, b in zip(*counts, strict=True))
    return measured, (planned.model_state, planned.traffic, planned.collectives)


@pytest.fixture(scope="module")
def job():
    with Job(1) as job:
        yield job


@pytest.mark.parametrize(
    ("ranks", "stage", "shard_size"), [(64, 2, None), (64, 3, None), (1024, 3, None), (1024, 3, 8)]
)
def test_a_7_5b_model_holds_and_sends_what_the_plan_says(job, ranks, stage, shard_size):
    ((measured, planned),) = job.run(simulate, ranks, stage, shard_size)
    assert measured == pytest.approx(planned, rel=0.02)
