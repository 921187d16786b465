"""Check that a cluster which is set up for NCCL alone needs no further variable."""

import os

import pytest
import torch.distributed as dist
from support import hosts
from support.checkpoints import refused
from support.hosts import FIRST_LINK, SECOND_LINK, address_of

from nullcuda import runtime
from nullcuda.jobs import GpuJob
from nullcuda.loops import prepared, stack, train

pytestmark = hosts.needs_namespaces


def start(folder, how, **variables):
    rank = hosts.become_hosts(folder)
    os.environ.update(variables)
    if how == "nccl":
        dist.init_process_group("nccl")
    elif how == "nccl, through a file":
        dist.init_process_group("nccl", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    return rank


def on_two_hosts(function, *args):
    with GpuJob(2) as job:
        job.run(function, *args, seconds=90)


def trains(folder, how, variables, link):
    rank = start(folder, how, **variables)
    calls = runtime.calls_of(lambda: train(*prepared(stack()), steps=3))
    assert hosts.listening_addresses() == {address_of(rank, link)}
    # With one GPU on each host, gradients travel in 16 bits.
    assert calls[calls[:, runtime.KIND] == runtime.ALL_TO_ALL, runtime.A].max() == 2 * 256**2


@pytest.mark.parametrize(
    ("how", "variables", "link"),
    [
        ("nccl", {}, FIRST_LINK),
        ("nccl", {"NCCL_SOCKET_IFNAME": SECOND_LINK}, SECOND_LINK),
        ("nccl, through a file", {}, FIRST_LINK),
        ("by prepare", {}, FIRST_LINK),
    ],
)
def test_hosts_whose_names_resolve_to_loopback_train_together(tmp_path, how, variables, link):
    on_two_hosts(trains, tmp_path, how, variables, link)


def cannot_connect(folder):
    start(folder, "nccl", NCCL_SOCKET_IFNAME="lo")
    with refused(r"(?s)rank 0 listens on 127.0.0.1 \(lo\), rank 1 listens on 127.0.0.1 .* set GLOO_SOCKET_IFNAME"):
        prepared(stack())


def test_ranks_that_cannot_reach_each_other_give_their_addresses_and_the_variable(tmp_path):
    on_two_hosts(cannot_connect, tmp_path)
