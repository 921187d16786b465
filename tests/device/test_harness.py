"""On the simulated device, a race or a differing launch order fails any test that runs on ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import LanguageModel, prepared, train
from support.on_device import ones
from support.oracle import ShardedRun
from support.ranks import Job

from zeroshard.engine.bucket import Bucket


def test_an_engine_whose_stream_does_not_wait_for_a_gather_fails():
    def hasty():
        run = ShardedRun(stage=2)
        model, optimizer = prepared(run, LanguageModel())
        train(run, model, optimizer, steps=2)
        with mock.patch.object(Bucket, "_wait_for"):
            train(run, model, optimizer, steps=1)

    with Job(2) as job, pytest.raises(AssertionError, match="a race on the device"):
        job.run(hasty)


def test_collectives_that_cross_fail():
    def crossing():
        groups = [dist.new_group(), dist.new_group()]
        for order in (groups, groups[::-1] if dist.get_rank() else groups):
            for work in [dist.all_reduce(ones(1), group=group, async_op=True) for group in order]:
                work.wait()
            torch.accelerator.synchronize()

    with Job(2) as job, pytest.raises(AssertionError, match="different orders"):
        job.run(crossing)
