"""A checkpoint is one model, of one kind of optimizer. Ranks that differ are refused by name."""

import json

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import Training, assert_same, names_in, on_first_rank, refused
from support.models import adamw, sgd
from support.paths import DEVICE
from torch import nn

import zeroshard
from zeroshard.checkpoint import manifest
from zeroshard.integrations.deepspeed.ops.adam import FusedAdam


def state_of_first(training):
    return training.optimizer.state[training.model.first.weight]


EDITS = {
    "The weight first.weight": lambda training: training.model.first.weight[10, 10].neg_(),
    "The weight frozen.bias": lambda training: training.model.frozen.bias.copy_(training.model.frozen.bias.flip(0)),
    "The weight codes": lambda training: training.model.codes.add_(1),
    "optimizer/first.weight/exp_avg": lambda training: state_of_first(training)["exp_avg"].zero_(),
    "optimizer/first.weight/step": lambda training: state_of_first(training)["step"].zero_(),
    "The optimizer's state for first.weight": lambda training: state_of_first(training).clear(),
    "`lr` in group 0 of the optimizer": lambda training: training.optimizer.param_groups[0].update(lr=0.5),
    "The set of keys in group 0 of the optimizer": lambda training: training.optimizer.param_groups[0].update(best=1),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("options", [{"stage": 0}, {"stage": 3, "shard_size": 1}], ids=str)
@pytest.mark.parametrize("subject", EDITS)
def test_replicas_that_differ_are_refused_by_name_and_the_old_checkpoint_stays(tmp_path, subject, options):
    training = Training(**options).steps(1)
    training.save(tmp_path)
    expected, names = training.state(), names_in(tmp_path)
    if dist.get_rank() == 2:
        with torch.no_grad():
            EDITS[subject](training)
    for background in (False, True):
        with refused(f"{subject} differs between rank 0 and rank 2"):
            training.save(tmp_path, background=background)
    assert names_in(tmp_path) == names
    assert_same(training.load(tmp_path).state(), expected)
    training.save(tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_change_to_a_large_weight_is_seen(tmp_path, dtype):
    torch.manual_seed(0)
    model, _ = zeroshard.prepare(nn.Linear(1501, 1501, dtype=dtype, device=DEVICE), stage=0)
    rows = model.weight.detach()
    for edit in (lambda: rows[:2].neg_(), lambda: rows[-1, -1].neg_(), lambda: rows.copy_(rows.flip(0))):
        for rank in (0, 1):
            if dist.get_rank() == rank:
                edit()
            if rank == 0:
                with refused("The weight weight differs"):
                    zeroshard.save(tmp_path, model)
    zeroshard.save(tmp_path, model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make_optimizer", [sgd, adamw])
def test_sharded_ranks_whose_settings_differ_are_refused(tmp_path, make_optimizer):
    training = Training(make_optimizer=make_optimizer).steps(1)
    training.optimizer.param_groups[0]["lr"] /= 1 + dist.get_rank()
    with refused("`lr` in group 0 of the optimizer differs"):
        training.save(tmp_path)
    assert names_in(tmp_path) == []


class Logging(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class Adam(torch.optim.Optimizer):
    """Another library's, which has only the name in common with torch's."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})


def forget_the_kind(folder):
    """As a release that named only the class wrote it."""
    content = manifest.read(folder)
    del content["parts"][0]["optimizers"][0]["kind"]
    (folder / manifest.NAME).write_text(json.dumps(content | {"checksum": manifest.checksum_of(content)}))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("is_old", [False, True])
def test_adams_state_is_taken_by_its_own_kind_alone(tmp_path, is_old):
    saved = Training(make_optimizer=torch.optim.Adam).steps(1)
    saved.save(tmp_path)
    if is_old:
        on_first_rank(lambda: forget_the_kind(tmp_path))
    optim = torch.optim
    for other in (optim.Adamax, optim.RAdam, optim.NAdam, optim.RMSprop, optim.Adadelta, *[Adam] * (not is_old)):
        with refused(f"holds the state of .*Adam, not of {other.__name__}"):
            Training(make_optimizer=other).load(tmp_path)
    for same in (optim.AdamW, zeroshard.HybridAdam, FusedAdam, Logging):
        training = Training(make_optimizer=same).load(tmp_path)
        assert_same(training.state()["optimizer"]["state"], saved.state()["optimizer"]["state"])
