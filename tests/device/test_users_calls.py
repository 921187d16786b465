"""On an accelerator torch.distributed is left as it is, and still no wait for a call of the user's is endless."""

import datetime
import os
import signal
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import loss_of, mlp, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import DEVICE
from support.ranks import DIED, Job
from torch import nn

import zeroshard
from zeroshard import _compat


def with_a_time_limit(seconds):
    """As for a process group that was started with this `timeout`."""
    return mock.patch.object(_compat, "time_limit", lambda _: seconds)


@pytest.mark.ranks(2, fresh=True)
def test_only_the_methods_that_would_crash_on_a_sharded_tensor_are_wrapped():
    owners = (dist.ProcessGroup, dist.Work, torch._C.Future, dist.distributed_c10d)
    before = [dict(vars(owner)) for owner in owners]
    run = ShardedRun(stage=3)
    train(run, *prepared(run, mlp()))
    changed = {
        name
        for owner, earlier in zip(owners, before, strict=True)
        for name, value in vars(owner).items()
        if callable(value) and earlier.get(name, value) is not value
    }
    takes_lists = ("scatter", "reduce_scatter", "gather", "allgather", "all_gather")
    assert {"scatter", "recv"} <= changed and all(name.startswith((*takes_lists, "recv")) for name in changed)


@pytest.mark.ranks(2, fresh=True, seconds=30)  # less than a pass with gradients waits for a rank that is only late
@pytest.mark.parametrize("call", ["barrier", "recv"])
def test_a_lone_pass_does_not_wait_for_a_rank_that_is_in_a_call_over_gloo(call):
    run = ShardedRun(stage=3)
    model, _ = prepared(run, mlp())
    group = dist.new_group(backend="gloo")
    if run.rank == 0:
        with pytest.warns(zeroshard.ZeroshardWarning, match="the host"):
            assert loss_of(run, model).isfinite()
    if call == "barrier":
        dist.barrier(group)
    else:
        (dist.recv if run.rank else dist.send)(torch.ones(1), 1 - run.rank, group)


def train_with_a_call_in_backward(run, call):
    """In one step rank 1 skips the layers after the call, so it is there while rank 0 waits to reduce those."""
    model, optimizer = prepared(run, nn.ModuleList(nn.Linear(5, 5) for _ in range(6)), sgd)
    for step in range(3):
        x = model[0](run.randn(4, 5))
        x.register_hook(lambda _: call() and None)
        for layer in model[1:] if (step, run.rank) != (2, 1) else ():
            x = layer(x).tanh()
        run.backward(x.square().mean())
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.ranks(2, fresh=True)
def test_a_reduction_does_not_wait_for_a_rank_that_is_in_a_collective_over_gloo():
    group = dist.new_group(backend="gloo")
    matches_oracle(lambda run: train_with_a_call_in_backward(run, lambda: dist.barrier(group)), stage=2)


@pytest.mark.ranks(2, fresh=True)
def test_a_reduction_goes_on_within_the_time_limit_if_a_rank_waits_in_a_call_that_no_count_shows():
    with with_a_time_limit(1.0):
        matches_oracle(lambda run: train_with_a_call_in_backward(run, lambda: dist.new_group(backend="gloo")), stage=2)


def test_a_call_over_gloo_that_no_other_rank_makes_ends_the_job_at_its_own_time_limit():
    def job():
        run = ShardedRun(stage=2)
        model, optimizer = prepared(run, mlp())
        group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=2))
        if run.rank == 1:
            try:
                dist.barrier(group)
            finally:
                os._exit(1)  # as a script does that has raised
        train(run, model, optimizer)

    with Job(2) as ranks:
        (_, error), second = ranks.outcomes(job, seconds=20)
    assert second == (False, DIED) and "ZeroshardError: rank 1 has died" in error


@pytest.mark.parametrize("is_lost", [True, False])
def test_a_rank_that_stays_away_for_the_time_limit_exits_only_if_another_is_lost(is_lost):
    def job():
        run = ShardedRun(stage=2)
        with with_a_time_limit(2.0), warnings.catch_warnings(action="error"):
            model, optimizer = prepared(run, mlp())
        train(run, model, optimizer)
        torch.accelerator.synchronize()
        time.sleep(0.3)
        if is_lost and run.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Event().wait(None if is_lost else 5)  # as in NCCL's first call on a new group
        train(run, model, optimizer)

    with Job(2) as ranks:
        outcomes = ranks.outcomes(job, seconds=20)
        assert outcomes == [(False, DIED) if is_lost else (True, None)] * 2
        ranks.processes[0].join(1)
        assert ranks.processes[0].exitcode == (1 if is_lost else None)


def test_a_call_over_gloo_that_waits_for_a_stopped_rank_raises():
    def job():
        prepared(ShardedRun(stage=2, timeout=1.5), mlp())
        group = dist.new_group(backend="gloo")
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid(), group)
        time.sleep(60 if dist.get_rank() else 0.1)
        os.kill(pids[1], signal.SIGSTOP)
        try:
            with pytest.raises(RuntimeError):
                dist.barrier(group)
        finally:
            os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(zeroshard.ZeroshardError, match="rank 1 is unreachable"):
            zeroshard.prepare(mlp(), device=DEVICE)

    with Job(2) as ranks:
        assert ranks.outcomes(job, seconds=25) == [(True, None), (False, DIED)]
