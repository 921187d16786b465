"""A rank that waits on its device, where no Python runs, is freed when another dies or can never match."""

import os
import signal
import time
from unittest import mock

import pytest
import torch.distributed as dist
from support.models import adamw, loss_of, mlp, prepared, train
from support.on_device import ones
from support.oracle import ShardedRun
from support.ranks import Job

import zeroshard
from zeroshard.engine.bucket import Bucket


def waits_in_item(ending):
    """Rank 1 stops between the step's agreement and its all-gathers, so that rank 0's compute stream waits for ever."""
    run = ShardedRun(stage=2, timeout=1.5)
    model, optimizer = prepared(run, mlp(), adamw)
    train(run, model, optimizer, steps=2)
    run.backward(loss_of(run, model))

    def stop(_):
        time.sleep(0.2)
        if os.fork() == 0:
            time.sleep(9 if ending == signal.SIGSTOP else 0)
            os.kill(os.getppid(), signal.SIGKILL)
            os._exit(0)
        os.kill(os.getpid(), ending)

    start = time.monotonic()
    with (
        pytest.raises(RuntimeError),
        mock.patch.object(Bucket, "after_update", stop if run.rank else Bucket.after_update),
    ):
        optimizer.step()
        loss_of(run, model).item()
    seconds = time.monotonic() - start
    time.sleep(3)
    with pytest.raises(zeroshard.ZeroshardError) as error:
        model.state_dict()  # what the aborted collectives left must not be saved
    return str(error.value), seconds


@pytest.mark.parametrize(("ending", "words"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "is unreachable")])
def test_a_rank_ends_while_the_other_waits_for_its_device(ending, words):
    with Job(2) as job:
        (ok, outcome), _ = job.outcomes(waits_in_item, ending)
    assert ok, outcome
    assert f"rank 1 {words}" in outcome[0] and outcome[1] < 8


def collective_on_either_side_of_the_step():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp(), adamw)
    total = ones(1)
    dist.all_reduce(total)
    run.backward(loss_of(run, model))
    with pytest.raises(RuntimeError) as error:
        if run.rank == 1:
            dist.all_reduce(total)
        optimizer.step()
        if run.rank == 0:
            dist.all_reduce(total)
        loss_of(run, model).item()
    return str(error.value)


def test_a_collective_that_crosses_the_step_is_named():
    with Job(2) as job:
        outcomes = job.outcomes(collective_on_either_side_of_the_step, seconds=20)
    for ok, message in outcomes:
        assert ok and "rank 1 is in a collective on its device" in message, outcomes


@pytest.mark.ranks(2, fresh=True)
def test_an_asynchronous_collective_on_either_side_of_the_step_is_no_fault():
    import simdevice

    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp(), adamw)
    total = ones(1)
    dist.all_reduce(total)
    for _ in range(2):
        run.backward(loss_of(run, model))
        work = dist.all_reduce(total, async_op=True) if run.rank == 1 else None
        optimizer.step()
        (work or dist.all_reduce(total, async_op=True)).wait()
    assert total.item() == 8
    train(run, model, optimizer)
    simdevice.out_of_order()  # the program itself crosses the step's all-gather
