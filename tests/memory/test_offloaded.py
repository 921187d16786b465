"""`offloaded`: the run afterwards is the one that never paused. tests/device has the memory."""

import contextlib
import gc

import pytest
import torch
from support.models import LanguageModel, adamw, loss_of, prepared, sgd, train
from support.oracle import STAGES, ShardedRun, matches_oracle
from torch import nn

import zeroshard

pytestmark = pytest.mark.ranks(2)
OPTIONS = [
    *({"stage": stage} for stage in STAGES),
    {"stage": 2, "precision": "bf16"},
    {"stage": 3, "precision": "bf16", "offload_optimizer": "cpu"},
    {"stage": 2, "offload_optimizer": "cpu"},
    {"stage": 2, "compress_traffic": True},
    {"stage": 3, "compress_traffic": True, "compact_state": True},
    {"stage": 2, "compact_state": True, "precision": "bf16"},
    {"stage": 3, "recompute": "auto"},
    {"stage": 3, "pin_memory": False},
]


def refused(words):
    return pytest.raises(zeroshard.ZeroshardError, match=words)


def interrupted(run, make_optimizer, pause):
    """It pauses between steps, between passes, after one under no_sync(), before a backward pass and after clipping."""
    torch.manual_seed(0)
    model, optimizer = prepared(run, LanguageModel(width=33, tied=True), make_optimizer)
    losses = []
    for _ in range(4):
        run.backward(loss_of(run, model) / 8)
        pause(model)
        with model.no_sync() if run.sharded else contextlib.nullcontext():
            loss_of(run, model).div(8).backward()
        pause(model)
        losses.append(loss_of(run, model) / 8)
        pause(model)
        run.backward(losses[-1])
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        pause(model)
        optimizer.step()
        optimizer.zero_grad()
        pause(model)
    return [loss.detach() for loss in losses], dict(model.state_dict()), optimizer.state_dict()["state"]


def pause_and_raise(model):
    with contextlib.suppress(KeyError), zeroshard.offloaded(model):
        raise KeyError


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_run_is_bit_for_bit_the_one_that_never_paused(options):
    runs = [interrupted(ShardedRun(**options), adamw, pause) for pause in (pause_and_raise, lambda model: None)]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_it_matches_plain_pytorch(stage):
    matches_oracle(lambda run: interrupted(run, sgd, pause_and_raise if run.sharded else id), stage=stage)


@pytest.mark.parametrize("options", [{"stage": 2}, {"stage": 3}, {"stage": 2, "precision": "bf16"}], ids=str)
def test_reads_and_saves_go_on_within_it(options, tmp_path):
    run = ShardedRun(**options)
    model, optimizer = prepared(run, LanguageModel(), adamw)
    train(run, model, optimizer)
    run.backward(loss_of(run, model))

    def read():
        weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        moment = optimizer.state_dict()["state"][0]["exp_avg"].clone()
        return weights, dict(zeroshard.stream_weights(model)), moment, model.head.weight.grad * 1

    expected = read()
    with zeroshard.offloaded(model), zeroshard.offloaded(model):
        torch.testing.assert_close(read(), expected, rtol=0, atol=0)
        if run.rank == 0:
            assert torch.equal(model.head.weight + 0, expected[0]["head.weight"])
        zeroshard.save(tmp_path, model, optimizer)
    train(run, model, optimizer)
    zeroshard.load(tmp_path, model, optimizer)
    torch.testing.assert_close(dict(model.state_dict()), expected[0], rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_training_within_it_raises_and_nothing_is_lost(stage, tmp_path):
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(), adamw)
        train(run, model, optimizer, steps=1)
        if not run.sharded:
            return train(run, model, optimizer)
        zeroshard.save(tmp_path, model, optimizer)
        tokens = torch.arange(3, device=run.device)
        earlier = model(tokens).sum()
        lines = [
            lambda: model(tokens),
            earlier.backward,
            optimizer.step,
            lambda: model.head.weight.data.mul_(2),
            lambda: zeroshard.load(tmp_path, model, optimizer),
            lambda: zeroshard.release(model),
        ]
        with zeroshard.offloaded(model):
            for line in lines:
                with refused("while the LanguageModel is offloaded"):
                    line()
        return train(run, model, optimizer)

    matches_oracle(loop, stage=stage)


def test_at_stage_3_a_pass_without_gradients_runs_within_it():
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(), adamw)
        train(run, model, optimizer, steps=1)
        with zeroshard.offloaded(model) if run.sharded else contextlib.nullcontext(), torch.no_grad():
            seen = [loss_of(run, model) for _ in range(3)]
        return seen, train(run, model, optimizer)

    matches_oracle(loop, stage=3)


def test_bad_arguments_are_refused():
    with refused("one or more"), zeroshard.offloaded():
        pass
    with refused("not prepared"), zeroshard.offloaded(nn.Linear(1, 1)):
        pass


@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_clearing_the_optimizers_state_gives_its_memory_back_once_no_rank_can_read_it(make_optimizer):
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, LanguageModel(), make_optimizer)
    train(run, model, optimizer)
    optimizer.state.clear()
    gc.collect()
    assert not any(zeroshard.memory_report(model).bytes["optimizer"].values())
    train(run, model, optimizer)


@pytest.mark.parametrize("through_data", [False, True])
def test_moving_the_optimizers_state_by_hand_works_or_raises(through_data):
    def move(optimizer, device):
        for state in optimizer.state.values():
            for key in ("exp_avg", "exp_avg_sq"):
                if through_data:
                    with contextlib.suppress(zeroshard.ZeroshardError):
                        state[key].data = state[key].data.to(device)
                else:
                    state[key] = state[key].to(device)

    def loop(run):
        model, optimizer = prepared(run, LanguageModel(), adamw)
        train(run, model, optimizer)
        move(optimizer, "cpu")
        move(optimizer, run.device)
        return train(run, model, optimizer)

    matches_oracle(loop, stage=3)
