"""Under a limit on files or descriptors, a job falls back or names the limit."""

import os
import resource
import warnings

import pytest
import torch.distributed as dist
from support.checkpoints import refused
from support.models import mlp, prepared, train
from support.on_device import zeros
from support.oracle import ShardedRun, matches_oracle
from support.paths import PATH


def leave_descriptors(count, is_hard=True):
    limit = len(os.listdir("/dev/fd")) + count
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (limit, limit if is_hard else resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("limit", ["ulimit -f", "ulimit -n"])
def test_ranks_that_cannot_share_memory_say_why_and_train(limit):
    def loop(run):
        return train(run, *prepared(run, mlp(width=3000)))

    if limit == "ulimit -f":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 17, resource.RLIM_INFINITY))
    else:
        leave_descriptors(48)
    with warnings.catch_warnings(record=True, action="always") as seen:
        matches_oracle(loop, stage=3, tolerance=1e-4)
    assert any(limit in str(warning.message) for warning in seen) == (dist.get_rank() == 0 and not PATH.across_hosts)


@pytest.mark.ranks(2, fresh=True)
def test_too_few_descriptors_on_one_rank_are_named_on_all():
    if dist.get_rank() == 1:
        leave_descriptors(6)
    with refused(r"rank 1 needs \d+ more file descriptors.*ulimit -n"):
        prepared(ShardedRun(stage=2), mlp())


@pytest.mark.ranks(2, fresh=True)
def test_a_soft_limit_on_descriptors_is_raised():
    leave_descriptors(6, is_hard=False)
    with warnings.catch_warnings(action="error"):
        matches_oracle(lambda run: train(run, *prepared(run, mlp())), stage=3)


@pytest.mark.ranks(2, fresh=True, seconds=30)
@pytest.mark.skipif(PATH.across_hosts, reason="only the ranks of a host write into each other's memory")
def test_an_answer_that_cannot_be_written_raises_on_the_reader():
    model, _ = prepared(ShardedRun(stage=3), mlp(width=30_000))
    dist.all_reduce(zeros(1))  # the first connects through the job's store, which is a file
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    dist.all_reduce(zeros(1))
    if dist.get_rank() == 0:
        with refused("rank 1 could not serve a read: .*File too large"):
            model.state_dict()
