"""A late rank is waited for, and one that is elsewhere is not. See Note [Late or elsewhere]."""

import threading
import time
import warnings
from unittest import mock

import pytest
import simdevice
import torch
import torch.distributed as dist
from support.checkpoints import refused
from support.models import adamw, loss_of, mlp, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import PATH

import zeroshard
from zeroshard.checkpoint import first_rank
from zeroshard.comm.control import meetings
from zeroshard.engine.bucket import Bucket
from zeroshard.memory.buffer import Tiers
from zeroshard.memory.shard import Shard

pytestmark = pytest.mark.ranks(2)


def late(function, seconds, rank=0):
    """Return `function`, which on one rank first sleeps, once."""
    delays = [seconds * (dist.get_rank() == rank)]

    def call(*args):
        time.sleep(delays.pop() if delays else 0)
        return function(*args)

    return call


def bytes_through_the_host(counts):
    return counts.total("bytes_to_host") + counts.total("bytes_to_device")


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("where", ["forward", "update"])
def test_a_rank_that_is_slow_between_two_collectives_is_no_stall(where):
    def loop(run):
        model, optimizer = prepared(run, mlp(), adamw, timeout=1, stage=3 if where == "forward" else 2)
        train(run, model, optimizer)
        pause = late(lambda *_: None, 5 * run.sharded)
        if where == "forward":
            model[0].register_forward_hook(pause)
        after_update = Bucket.after_update
        with (
            mock.patch.object(Bucket, "after_update", lambda *args: pause() or after_update(*args)),
            warnings.catch_warnings(action="error"),  # a rank that reads alone warns
        ):
            return train(run, model, optimizer)

    matches_oracle(loop)


@pytest.mark.ranks(3)
@pytest.mark.skipif(
    PATH.across_hosts, reason="in that path's chain of ranks, none has most of the others for neighbours"
)
@pytest.mark.parametrize("training", [False, True])
def test_while_most_ranks_wait_a_late_one_costs_no_reads(training):
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp())
    train(run, model, optimizer)
    x = run.randn(4, 5)
    with (
        mock.patch.object(meetings, "LONG_WAIT", 1.0 if training else meetings.LONG_WAIT),
        torch.set_grad_enabled(training),
        simdevice.counting() as counts,
    ):
        dist.barrier()
        late(model, 2.5, rank=2)(x)
    assert not bytes_through_the_host(counts)


def test_a_lone_pass_with_gradients_ends_while_the_others_wait_for_its_file(tmp_path):
    run = ShardedRun(stage=3)
    model, _ = prepared(run, mlp())
    if run.rank == 0:
        with (
            mock.patch.object(meetings, "LONG_WAIT", 1.0),
            pytest.warns(zeroshard.ZeroshardWarning, match="the host"),
        ):
            assert loss_of(run, model).isfinite()
        (tmp_path / "done").touch()
    while not (tmp_path / "done").exists():
        time.sleep(0.05)


def test_a_rank_that_has_begun_to_read_alone_joins_the_others_when_they_come():
    def slowly(*args):
        time.sleep(0.6)
        return read(*args)

    def loop(run):
        model, optimizer = prepared(run, torch.nn.Sequential(mlp(5, 5), mlp(5, 5), mlp()), sgd)
        train(run, model, optimizer, steps=1)
        with (
            torch.no_grad(),
            mock.patch.object(Tiers, "free_bytes", lambda *_: 0),  # as for a model too large to keep between passes
            mock.patch.object(Bucket, "read_alone", autospec=True, side_effect=slowly) as reads,
        ):
            loss_of(run, model)
            dist.barrier()
            seen = late(loss_of, 1.8 * run.sharded)(run, model)
        assert not run.sharded or (reads.call_count == 0 if run.rank == 0 else 1 <= reads.call_count <= 3)
        return seen, train(run, model, optimizer)

    read = Bucket.read_alone
    matches_oracle(loop, stage=3)


@pytest.mark.ranks(2, fresh=True)
def test_a_read_that_the_owners_device_never_serves_ends_in_an_error():
    run = ShardedRun(stage=3, timeout=2)
    model, _ = prepared(run, mlp())
    with mock.patch.object(Shard, "read_on_host", lambda *_: threading.Event().wait()):
        dist.barrier()
        if run.rank == 1:
            time.sleep(6)
            return
        with refused(r"rank 0 reads weights alone, but rank 1 .*dist.barrier\(\).*CUDA_MODULE_LOADING=EAGER"):
            model.state_dict()


def test_the_others_wait_in_an_export_while_the_first_rank_evaluates_alone(tmp_path):
    """Each of its passes first waits for the others, which is no sign that it is stuck."""
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp())
    train(run, model, optimizer)
    with mock.patch.object(first_rank, "_SECONDS_ELSEWHERE", 0.1), warnings.catch_warnings(action="ignore"):
        for _ in range(3 * (run.rank == 0)):
            with torch.no_grad():
                loss_of(run, model)
        zeroshard.export(tmp_path, model)
    assert (tmp_path / "model.safetensors").exists()
