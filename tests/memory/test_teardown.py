"""A model that is dropped gives back all that it held."""

import gc
import os
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.memory import PeakMemory
from support.oracle import STAGES
from support.paths import DEVICE
from torch import nn

import zeroshard
from zeroshard.comm import connect, server

WIDTH = 512
WEIGHTS = 4 * 4 * WIDTH * WIDTH  # bytes


def trial(stage):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    zeroshard.prepare(model, optimizer, stage=stage, units=[nn.Linear])
    for _ in range(2):
        model(torch.ones(1, WIDTH, device=DEVICE)).sum().backward()
        optimizer.step()
    return weakref.ref(model)


def held():
    session = connect._connections[dist.group.WORLD].session
    return threading.active_count(), len(os.listdir("/dev/fd")), len(session.backends), len(session._published)


def settled():
    gc.collect()
    dist.barrier()
    deadline = time.monotonic() + 5
    while held()[-1] and time.monotonic() < deadline:
        time.sleep(0.01)
    return held()


@pytest.mark.ranks(2, fresh=True)
def test_a_sweep_does_not_grow():
    for stage in STAGES:
        trial(stage)
    first = settled()
    gc.disable()  # Python seldom collects old objects by itself
    memory = PeakMemory()
    for stage in STAGES:
        trial(stage)
    one_round = memory.growth()
    models = [trial(stage) for stage in STAGES * 2]

    assert memory.growth() < one_round + 2 * WEIGHTS
    assert (last := settled()) == first, (first, last)
    assert first[-1] == 0
    assert not any(model() for model in models)


@pytest.mark.ranks(2, fresh=True)
def test_a_collection_on_a_background_thread_waits_for_nobody():
    """Any thread may start one. Until it is over, that thread does not work, and `gc.collect()` does nothing."""
    gc.disable()
    model = trial(3)
    serving = connect._connections[dist.group.WORLD].server._serving
    with mock.patch.object(server, "_SECONDS_TO_FREE", 600):
        serving.submit(gc.collect).result(timeout=20)
    assert model() is None
    assert settled()[-1] == 0


@pytest.mark.ranks(2)
def test_a_model_that_one_rank_has_dropped_can_still_be_read_by_another():
    model, _ = zeroshard.prepare(nn.Linear(30, 30).to(DEVICE), stage=3)
    expected = model.weight.detach().clone()
    if dist.get_rank() == 1:
        del model
        gc.collect()
    dist.barrier()
    zeroshard.prepare(nn.Linear(3, 3).to(DEVICE), stage=3)
    if dist.get_rank() == 0:
        torch.testing.assert_close(model.weight.detach().clone(), expected)
