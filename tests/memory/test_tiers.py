"""What works in memory works offloaded, and a folder that cannot be used is refused."""

import functools
import os
import resource

import pytest
import torch
import torch.distributed as dist
from support.models import LanguageModel, adamw, loss_of, mlp, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import DEVICE
from support.ranks import Job
from torch import nn

import zeroshard

DISK = {"stage": 3, "offload_optimizer": "disk", "offload_params": "disk"}
PLACEMENTS = {
    "optimizer on disk, stage 0": {"stage": 0, "offload_optimizer": "disk"},
    "optimizer on disk, stage 2": {"stage": 2, "offload_optimizer": "disk"},
    "parameters on disk": {"stage": 3, "offload_params": "disk"},
    "all on disk": DISK,
    "all on the host": {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu", "pin_memory": True},
    "a tight budget": {"memory_budget": "12kB"},
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_a_busy_loop_matches_the_oracle(placement, optimizer, tmp_path):
    def loop(run):
        model, opt = prepared(run, LanguageModel(tied=True), optimizer)
        seen = []
        for step in range(3):
            for _ in range(2):
                run.backward(loss_of(run, model))
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            model.embed.weight.data.add_(model.embed.weight.grad, alpha=0.1)
            if run.rank == 0:  # alone
                seen.append([model.state_dict()["head.weight"].clone(), model.head.weight.grad.abs().max()])
            opt.step()
            opt.zero_grad(set_to_none=step != 1)
        return seen, opt.state_dict()["state"]

    matches_oracle(loop, offload_dir=tmp_path, **PLACEMENTS[placement])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimizer", [functools.partial(torch.optim.Adafactor, lr=0.05), torch.optim.RMSprop])
def test_other_optimizers_keep_their_state_on_disk(optimizer, tmp_path):
    def loop(run):
        model, run.optimizer = prepared(run, mlp(), optimizer)  # held, or its state would be freed
        return train(run, model, run.optimizer)

    run = matches_oracle(loop, 1e-4, offload_dir=tmp_path, **DISK)
    held = zeroshard.memory_report(run.models[0]).bytes
    on_disk = [None] * run.size  # a rank may hold no part of a vector, and Adafactor shards the state of nothing else
    torch.distributed.all_gather_object(on_disk, held["optimizer"]["disk"])
    assert sum(on_disk) > 0
    assert held["parameters"]["device"] == held["gradients"]["device"] == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_bf16_on_disk_is_bf16_in_memory(stage, tmp_path):
    results = []
    for options in ({"offload_optimizer": "cpu"}, {"offload_optimizer": "disk", "offload_dir": tmp_path}):
        run = ShardedRun(stage=stage, precision="bf16", **options)
        model, optimizer = prepared(run, mlp(), adamw)
        results.append((train(run, model, optimizer), model.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_offload_files_are_private_and_have_no_name(tmp_path):
    run = ShardedRun(offload_dir=tmp_path / "new", **DISK)
    train(run, *prepared(run, mlp(), adamw))
    links = {f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")}
    ours = [link for link in links if os.path.islink(link) and os.readlink(link).startswith(str(tmp_path))]
    assert [os.stat(link).st_mode & 0o777 for link in ours] == [0o600]
    assert os.listdir(tmp_path / "new") == []


@pytest.mark.ranks(2)
def test_a_folder_that_one_rank_cannot_use_is_refused_on_all(tmp_path):
    (tmp_path / "file").touch()
    model = mlp()
    with pytest.raises(zeroshard.ZeroshardError, match=r"offload_dir '.*file/below'"):
        zeroshard.prepare(
            model, offload_dir=tmp_path / ("file/below" if dist.get_rank() else ""), device=DEVICE, **DISK
        )
    assert all(type(param) is nn.Parameter for param in model.parameters())


def run_out_of_room(tmp_path):
    run = ShardedRun(offload_dir=tmp_path, pin_memory=False, **DISK)  # the simulator's pinned memory is a file too
    model, optimizer = prepared(run, mlp(), adamw)
    train(run, model, optimizer, steps=1)
    run.backward(loss_of(run, model))
    if run.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    with pytest.raises(zeroshard.ZeroshardError, match="offload_dir"):
        optimizer.step()
        train(run, model, optimizer)
    with pytest.raises(zeroshard.ZeroshardError, match="rank 1 stopped halfway"):
        train(run, model, optimizer)


def test_running_out_of_room_stops_every_rank_for_good(tmp_path):
    with Job(2) as job:
        outcomes = job.outcomes(run_out_of_room, tmp_path)
    assert all(ok for ok, _ in outcomes), outcomes
