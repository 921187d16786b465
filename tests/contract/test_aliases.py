"""A tensor that shares a weight's memory in plain PyTorch, as those of a state dict do, follows that weight."""

import copy
import gc
import io
import pickle
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, save
from support.compare import same_everywhere
from support.models import LanguageModel, adamw, loss_of, mlp, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import DEVICE, cpu_only
from torch import nn

import zeroshard
from zeroshard.memory import raw
from zeroshard.tensor import state_dict_copies

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore:.* gathers the whole of")]
STAGES = [{"stage": 0}, {"stage": 2, "units": None}, {"stage": 3}]
TAKEN = {
    "as it is": lambda value: value,
    "detached": lambda value: value.detach(),
    "by data": lambda value: value.data,
    "flattened": lambda value: value.view(-1),
    "a row": lambda value: value[1:2],
}


def clones(state):
    return {name: value.clone() for name, value in state.items()}


@pytest.mark.parametrize("taken", TAKEN)
@pytest.mark.parametrize("when", ["before prepare", "after prepare"])
def test_a_state_dict_that_was_taken_once_follows_the_weights(taken, when):
    def loop(run):
        model = mlp().to(DEVICE)
        if when == "after prepare":
            model, optimizer = prepared(run, model)
        held = {name: TAKEN[taken](value) for name, value in model.state_dict().items()}
        if when == "before prepare":
            model, optimizer = prepared(run, model)
        seen = []
        for _ in range(2):
            train(run, model, optimizer, steps=1)
            seen.append(clones(held))
            held["0.weight"].mul_(0.5)
            held["2.bias"].data.add_(0.1)
        return seen

    same_everywhere(loop, [*STAGES, {"stage": 3, "precision": "bf16"}])


def halve_through_data(value):
    value.data.div_(2)


def swap_two_rows_through_data(value):
    value.data[[0, 1]] = value[[1, 0]]


def negate_two_through_a_slice(value):
    value[0, :2].data.neg_()


@pytest.mark.parametrize("edit", [halve_through_data, swap_two_rows_through_data, negate_two_through_a_slice])
@pytest.mark.parametrize("then", ["forward", "a read", "a step", "a save", "another dict"])
def test_an_edit_that_bumps_no_version_reaches_the_weight(edit, then, tmp_path):
    def loop(run):
        model, optimizer = prepared(run, mlp(inputs=32, width=32))
        edit(model.state_dict()["0.weight"])
        if then == "forward":
            return model(run.randn(2, 32))
        if then == "a step":
            optimizer.step()
        if then == "a save" and run.sharded:
            zeroshard.save(tmp_path, model)
            zeroshard.load(tmp_path, model)
        return model[0].weight.clone() if then == "a read" else None

    same_everywhere(loop, STAGES[1:])


def test_the_hash_of_a_copy_sees_edits_that_keep_a_sum():
    values = torch.randn(1024).to(DEVICE)
    edited = [values, values / 2, values.flip(0), -values, values.roll(1), values.view(torch.int8)[:-1]]
    assert len({int(raw.hash_of(each.contiguous())) for each in edited}) == len(edited)
    assert raw.hash_of(values) == raw.hash_of(values.clone())


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


SAVERS = {
    "torch": through_torch,
    "safetensors": lambda state: load(save({name: value for name, value in state.items() if "head" not in name})),
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_held_state_dict_saves_the_present_weights_on_one_rank(saver):
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(tied=True))
        held, saved = model.state_dict(), []
        for _ in range(2):
            train(run, model, optimizer, steps=1)
            if run.rank == 0:
                saved.append(SAVERS[saver](held))
                assert all(type(value) is torch.Tensor for value in saved[-1].values())
        if run.rank == 0 and saver in ("torch", "deepcopy"):
            assert saved[0]["head.weight"].data_ptr() == saved[0]["embed.weight"].data_ptr()
        return [{name: value.cpu() for name, value in state.items()} for state in saved]

    same_everywhere(loop, STAGES)


@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_an_optimizers_state_dict_follows_its_state(make_optimizer):
    def moments(state):
        return [value for each in state["state"].values() for value in each.values() if value.ndim]

    def loop(run):
        model, optimizer = prepared(run, mlp(), make_optimizer)
        train(run, model, optimizer, steps=1)
        held = optimizer.state_dict()
        moments(held)[0].zero_()
        train(run, model, optimizer, steps=1)
        seen = [value.clone() for value in moments(held)]
        moments(held)[1].mul_(3)
        optimizer.load_state_dict(held)
        train(run, model, optimizer, steps=1)

        other, its_optimizer = prepared(run, mlp(), make_optimizer, units=None)
        its_optimizer.load_state_dict(through_torch(held))
        return seen, train(run, other, its_optimizer, steps=1)

    same_everywhere(loop, STAGES)


@pytest.mark.parametrize("stage", [0, 3])
def test_held_tensors_follow_across_release_and_a_second_prepare(stage):
    def loop(run):
        model, optimizer = prepared(run, mlp(), adamw)
        train(run, model, optimizer, steps=1)
        held = dict(model.state_dict(), data=model[0].weight.data, moment=optimizer.state_dict()["state"][0]["exp_avg"])
        train(run, model, optimizer, steps=1)
        if run.sharded:
            zeroshard.release(model)
            assert {type(value) for value in held.values()} == {torch.Tensor}
        with torch.no_grad():
            model[0].weight.mul_(0.5)
            optimizer.state[model[0].weight]["exp_avg"].neg_()
        seen = clones(held)
        if run.sharded:
            zeroshard.prepare(model, optimizer, stage=stage)
        train(run, model, optimizer, steps=1)
        del held["moment"]
        return seen, held

    matches_oracle(loop, stage=stage)


def test_a_held_state_dict_shows_a_load(tmp_path):
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp())
    zeroshard.save(tmp_path, model)
    saved = copy.deepcopy(model.state_dict())
    train(run, model, optimizer, steps=1)
    held = model.state_dict()
    zeroshard.load(tmp_path, model)
    torch.testing.assert_close(held, saved, rtol=0, atol=0)


def test_a_plain_model_that_was_assigned_the_state_dict_shares_the_weights():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        twin = mlp().requires_grad_(False)
        twin.load_state_dict(model.state_dict(), assign=True)
        train(run, model, optimizer)
        return loss_of(run, twin)

    same_everywhere(loop, STAGES[1:])


def test_giving_a_held_tensor_other_data_leaves_the_weight_alone():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        held = model.state_dict()
        train(run, model, optimizer, steps=1)
        held["0.weight"].data = held["0.weight"].data.double()
        train(run, model, optimizer, steps=1)
        return held

    same_everywhere(loop, STAGES[1:])


def test_a_new_state_dict_is_plain_though_part_of_an_earlier_one_is_held():
    model, _ = prepared(ShardedRun(stage=3), mlp())
    last = model.state_dict()["4.bias"]
    state = model.state_dict()
    assert {type(value) for value in state.values()} == {torch.Tensor}
    state["4.bias"].fill_(2)
    assert last.tolist() == [2, 2]


@pytest.mark.parametrize("when", ["before prepare", "after prepare"])
def test_an_edit_of_a_flat_buffer_that_the_weights_were_views_of_is_refused(when):
    run, model = ShardedRun(stage=2), mlp().to(DEVICE)
    if when == "after prepare":
        model, optimizer = prepared(run, model)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    for param, part in zip(model.parameters(), flat.split([each.numel() for each in model.parameters()]), strict=True):
        param.data = part.view_as(param)
    if when == "before prepare":
        model, optimizer = prepared(run, model)
    train(run, model, optimizer, steps=1)
    flat.mul_(0.5)
    with pytest.raises(zeroshard.ZeroshardError, match=r"shared its memory with 0\.weight .* Edit the weight itself"):
        loss_of(run, model)


def test_loading_a_held_state_dict_hashes_each_tensor_once_more(monkeypatch):
    model, _ = prepared(ShardedRun(stage=3), nn.Sequential(*(nn.Linear(3, 3) for _ in range(20))))
    state = model.state_dict()
    looks, look = [], state_dict_copies._Entry.find_edit
    monkeypatch.setattr(state_dict_copies._Entry, "find_edit", lambda entry: looks.append(look(entry)))
    model.load_state_dict(state)
    monkeypatch.undo()
    assert len(looks) == len(state)


def test_a_state_dict_that_is_dropped_is_freed_at_once_and_one_that_is_held_keeps_no_model():
    model, _ = prepared(ShardedRun(stage=3), mlp())
    memory = weakref.ref(model.state_dict()["0.weight"].untyped_storage())
    assert memory() is None

    held, bucket = model.state_dict(), weakref.ref(model[0].weight._sharded_storage)
    expected = clones(held)
    del model, _
    gc.collect()
    assert bucket() is None
    torch.testing.assert_close(dict(held), expected)


@cpu_only("it is the same code, and a rank that waits for a file is slow on a device")
def test_one_rank_alone_may_hold_a_state_dict_while_all_train():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        held = model.state_dict() if run.rank == 0 else {}
        train(run, model, optimizer)
        time.sleep(0.05 * run.rank)
        seen = clones(held)
        dist.barrier()
        return seen

    same_everywhere(loop, STAGES)
