"""A rank that is slow, busy, suspended or behind is healthy, and is waited for."""

import copy
import ctypes
import os
import signal
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import LanguageModel, mlp, prepared, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import DEVICE, cpu_only
from support.ranks import Job

import zeroshard
from zeroshard.comm.control import tree
from zeroshard.comm.health import watchdog

TIMEOUT = 1.0


def quick_to_convict():
    return mock.patch.object(watchdog, "_SURELY_STUCK", 0.2)


@cpu_only("the simulated device has no sends")
@pytest.mark.ranks(3)
def test_a_rank_that_waits_for_a_slow_one_after_uneven_sends_is_not_stuck():
    pair = dist.new_group([1, 2])

    def loop(run):
        model, optimizer = prepared(run, mlp())
        for _ in range(3):
            if run.rank < 2:
                dist.send(torch.ones(1), 0) if run.rank else dist.recv(torch.ones(1), 1)
        time.sleep(1.5 * (run.rank == 2))
        if run.rank:
            dist.all_reduce(torch.ones(1), group=pair)
        return train(run, model, optimizer, steps=1)

    with quick_to_convict():
        matches_oracle(loop, stage=2)


@cpu_only("on a device, wait() holds up the stream and not the host")
@pytest.mark.ranks(2)
def test_a_collective_that_another_thread_will_make_is_waited_for():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp())
    group, total = dist.new_group(), torch.zeros(2)

    def log():
        for index in range(2):
            time.sleep(1.5 * index * (run.rank == 0))
            total[index] = 1
            dist.all_reduce(total[index], group=group)

    logger = threading.Thread(target=log)
    with quick_to_convict():
        logger.start() if run.rank == 0 else log()
        while not total[0]:
            time.sleep(0.01)
        train(run, model, optimizer, steps=1)
    if run.rank == 0:
        logger.join()
    assert total.tolist() == [2, 2]


@pytest.mark.ranks(2, fresh=True)
def test_a_rank_that_keeps_pythons_lock_past_the_timeout_is_alive():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        if run.sharded and run.rank == 1:
            ctypes.PyDLL(None).usleep(int(2.5e6 * TIMEOUT))
        return train(run, model, optimizer, steps=1)

    matches_oracle(loop, stage=3, timeout=TIMEOUT)


@pytest.mark.ranks(3, fresh=True)
def test_it_is_alive_too_for_a_rank_that_has_never_spoken_to_it():
    os.environ["ZEROSHARD_SHARED_MEMORY"] = "0"
    tree._FAN_OUT = 1  # so that rank 2 is no neighbour of rank 0
    model = mlp()
    expected = copy.deepcopy(model.state_dict())
    model, _ = prepared(ShardedRun(stage=3, timeout=TIMEOUT), model)
    if dist.get_rank() == 2:
        ctypes.PyDLL(None).usleep(int(3e6 * TIMEOUT))
    if dist.get_rank() == 0:
        time.sleep(0.3)
        torch.testing.assert_close(copy.deepcopy(model.state_dict()), expected, check_device=False)
    dist.barrier()


def test_a_job_that_is_suspended_past_the_timeout_goes_on(tmp_path):
    def loop(run):
        model, optimizer = prepared(run, LanguageModel())
        if run.sharded and run.rank == 1:
            time.sleep(0.4)  # the other is asking after this one when both are stopped
            (tmp_path / "waiting").touch()
            time.sleep(0.5)
        return train(run, model, optimizer, steps=1)

    def suspend(processes):
        while not (tmp_path / "waiting").exists() and processes[0].is_alive():
            time.sleep(0.01)
        for rank, number, seconds in [
            (1, signal.SIGSTOP, 0.3),
            (0, signal.SIGSTOP, 2 * TIMEOUT),
            (0, signal.SIGCONT, 0.1),
            (1, signal.SIGCONT, 0),
        ]:
            os.kill(processes[rank].pid, number)
            time.sleep(seconds)

    with Job(2) as job:
        threading.Thread(target=suspend, args=[job.processes], daemon=True).start()
        job.run(lambda: matches_oracle(loop, stage=2, timeout=1.5 * TIMEOUT) and None)


@pytest.mark.ranks(2)
def test_a_long_wait_is_reported_with_each_ranks_line_and_goes_on():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp())
    with mock.patch.object(watchdog, "_WARN_EVERY", 0.5), warnings.catch_warnings(record=True, action="always") as seen:
        time.sleep(1.5 * run.rank)
        model(torch.ones(5, device=DEVICE)).sum().backward()
        optimizer.step()

    messages = [str(warning.message) for warning in seen if warning.category is zeroshard.ZeroshardWarning]
    assert bool(messages) == (run.rank == 0)
    for message in messages:
        own, other = message.split("goes on waiting")
        assert "rank 0 has waited" in own and "test_healthy.py:" in own
        assert "rank 1 is at test_healthy.py:" in other
