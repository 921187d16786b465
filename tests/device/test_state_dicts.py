"""State dicts: on a card that has no room for the whole of one, and on all ranks at once."""

import contextlib
import gc
import io
from unittest import mock

import pytest
import simdevice
import torch
import torch.distributed as dist
from support.memory import PeakMemory
from support.models import LanguageModel, adamw, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from torch import nn
from torch.utils._pytree import tree_leaves

import zeroshard
from zeroshard.tensor import joint

pytestmark = pytest.mark.ranks(2)
WIDTH, DEPTH = 128, 16
LAYER_BYTES = 4 * WIDTH * WIDTH


def stack():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))
    model[1].weight = model[0].weight
    return model


def loss(run, model):
    return (model(run.randn(2, WIDTH)) - 1).square().mean()


@contextlib.contextmanager
def room_for(layers):
    gc.collect()
    zeroshard.prepare(nn.Linear(1, 1), device="sim")  # an agreement, which frees the models of earlier tests
    gc.collect()  # for shards that only that agreement has let go
    _, capacity = torch.accelerator.get_memory_info()
    simdevice.set_capacity(torch.accelerator.memory_allocated() + layers * LAYER_BYTES)
    try:
        yield
    finally:
        simdevice.set_capacity(capacity)


def devices_in(state):
    return {leaf.device.type for leaf in tree_leaves(state) if torch.is_tensor(leaf) and leaf.ndim}


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
@pytest.mark.parametrize(
    "options", [{"stage": 0}, {"stage": 2}, {"stage": 3}, {"stage": 3, "offload_optimizer": "cpu"}], ids=str
)
def test_training_resumes_from_state_dicts_with_room_for_two_layers(make_optimizer, options):
    def loop(run):
        model, optimizer = prepared(run, stack(), make_optimizer)
        train(run, model, optimizer, loss, steps=1)
        with room_for(2) if run.sharded else contextlib.nullcontext():
            states = model.state_dict(), optimizer.state_dict()
        if run.sharded:
            assert devices_in(states) == {"cpu"}
            assert states[0]["0.weight"].data_ptr() == states[0]["1.weight"].data_ptr()
        states = through_a_file(states)
        train(run, model, optimizer, loss, steps=1)
        with room_for(2) if run.sharded else contextlib.nullcontext():
            model.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])
        return train(run, model, optimizer, loss, steps=2)

    matches_oracle(loop, **options)


def test_a_new_optimizer_takes_only_its_shards_to_the_device():
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, stack(), adamw)
    train(run, model, optimizer, loss, steps=1)
    state, fresh = through_a_file(optimizer.state_dict()), adamw(model.parameters())
    peak = PeakMemory()

    fresh.load_state_dict(state)

    assert peak.growth() < DEPTH * LAYER_BYTES  # half of each of the two moments
    assert devices_in(state) == {"cpu"}
    torch.testing.assert_close(fresh.state_dict(), optimizer.state_dict(), rtol=0, atol=0)


def test_ranks_with_different_room_load_together():
    def loop(run):
        model, optimizer = prepared(run, stack(), adamw)
        train(run, model, optimizer, loss, steps=1)
        with room_for(2 if run.rank else 1000) if run.sharded else contextlib.nullcontext():
            states = model.state_dict(), optimizer.state_dict()
        assert devices_in(states) == {"cpu" if run.sharded and run.rank else "sim"}
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
        return train(run, model, optimizer, loss, steps=1)

    matches_oracle(loop, stage=3)


def test_a_state_dict_is_on_one_device_though_it_uses_up_the_room_as_it_grows():
    model, _ = prepared(ShardedRun(stage=3), stack())
    with room_for(2 * DEPTH + 2):
        torch.accelerator.reset_peak_memory_stats()
        first = model.state_dict()
        second = model.state_dict()

    assert (devices_in(first), devices_in(second)) == ({"sim"}, {"cpu"})


@pytest.mark.ranks(2, fresh=True)  # what earlier tests leave on a device differs by rank, and may be freed meanwhile
def test_a_state_dict_stays_out_of_a_budget_that_has_no_room_for_it():
    model, _ = prepared(ShardedRun(memory_budget=DEPTH * LAYER_BYTES), stack())

    assert devices_in(model.state_dict()) == {"cpu"}


@pytest.mark.parametrize("options", [{"stage": 2, "precision": "bf16"}, {"stage": 3, "compact_state": True}], ids=str)
def test_state_dicts_that_all_ranks_take_are_all_gathered_and_equal_those_of_a_lone_rank(options):
    run = ShardedRun(**options)
    model, optimizer = prepared(run, LanguageModel(width=33), adamw)
    train(run, model, optimizer)
    alone = (model.state_dict(), optimizer.state_dict()) if run.rank == 0 else None
    dist.barrier()
    with mock.patch.object(joint, "_PIECE", 1000), simdevice.counting() as counts:
        together = model.state_dict(), optimizer.state_dict()
    assert counts.total("bytes_to_host") < 100
    torch.testing.assert_close(together, alone or together, rtol=0, atol=0)


def test_ranks_may_take_the_state_dicts_of_different_modules():
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(), adamw)
        train(run, model, optimizer)
        return [dict(part.state_dict()) for part in (model.blocks[run.rank], model.blocks[: 1 + run.rank], model)]

    matches_oracle(loop, stage=3)
