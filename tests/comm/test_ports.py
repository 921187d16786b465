"""A job listens on loopback, or on the address that it was given. These hosts have two links and no route out."""

import os
import socket
import subprocess
import sys
import warnings

import pytest
import torch.distributed as dist
from support import hosts
from support.checkpoints import refused
from support.hosts import FIRST_LINK, PORT, SECOND_LINK, address_of
from support.paths import cpu_only
from torch import nn

import zeroshard
from zeroshard.comm.network import addresses

pytestmark = [cpu_only("the simulated NCCL has no sockets"), hosts.needs_namespaces]
between_hosts = pytest.mark.ranks(2, fresh=True, seconds=150)

# It starts its own process group, so only the launcher can tell gloo where to listen.
SCRIPT = """
import os, psutil, torch.distributed as dist
dist.init_process_group("gloo")
for pid in os.getppid(), os.getpid():
    print(*{each.laddr.ip for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"}, end=";")
print(dist.get_rank(), end="")
dist.barrier()
"""


def become_named_hosts(folder):
    rank = hosts.become_hosts(folder)
    hosts.name_this_host(folder, address_of(rank, FIRST_LINK))
    return rank


@between_hosts
@pytest.mark.parametrize("numbered", [True, False], ids=["static", "c10d"])
def test_a_launcher_on_several_hosts_listens_only_where_it_was_told(tmp_path, numbered):
    rank = become_named_hosts(tmp_path)
    folder = tmp_path / str(rank)
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT)
    (folder / "job.yaml").write_text(f"num_machines: 2\nrdzv_backend: {'static' if numbered else 'c10d'}\n")
    arguments = ["--config", "job.yaml", "--address", address_of(0, SECOND_LINK), "--host-rank", str(rank), "train.py"]
    command = [sys.executable, "-m", "zeroshard", "launch", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=140)
    assert done.returncode == 0, done.stderr
    own = address_of(rank, SECOND_LINK)
    assert done.stdout.split(";") == ["" if rank else own, own, str(rank)]


@between_hosts
def test_prepare_serves_the_store_on_the_address_that_it_was_given_each_time(tmp_path):
    rank = become_named_hosts(tmp_path)
    os.environ["MASTER_ADDR"] = address_of(0, SECOND_LINK)
    for attempt in range(2):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt)
        zeroshard.prepare(nn.Linear(2, 2))
        assert hosts.listening_addresses() == {address_of(rank, SECOND_LINK)}
        assert hosts.listening_addresses(store=True) == (set() if rank else {address_of(0, SECOND_LINK)})
        dist.barrier()
        dist.destroy_process_group()


@between_hosts
def test_a_single_rank_listens_on_loopback_alone(tmp_path):
    """Each host runs a job of its own: one with a launcher's variables, and one without."""
    rank = become_named_hosts(tmp_path)
    os.environ.update(RANK="0", WORLD_SIZE="1")
    if rank:
        del os.environ["MASTER_ADDR"]
    zeroshard.prepare(nn.Linear(2, 2))
    dist.new_group([0])
    assert hosts.listening_addresses() == {"127.0.0.1"}
    assert hosts.listening_addresses(store=True) == (set() if rank else {"127.0.0.1"})


@between_hosts
def test_an_address_that_is_not_the_first_hosts_is_refused(tmp_path):
    rank = become_named_hosts(tmp_path)
    os.environ.update(RANK="0", MASTER_ADDR=address_of(1 - rank))
    with refused(f"Rank 0 cannot listen on {address_of(1 - rank)}:{PORT}"):
        zeroshard.prepare(nn.Linear(2, 2))


@between_hosts
def test_a_hosts_name_stands_for_one_of_its_addresses(tmp_path):
    rank = hosts.become_hosts(tmp_path)
    with pytest.warns(zeroshard.ZeroshardWarning, match=f"loopback address on this host.*{SECOND_LINK}"):
        assert addresses.for_store(socket.gethostname()) == address_of(rank)
    hosts.name_this_host(tmp_path, address_of(rank, SECOND_LINK))
    with warnings.catch_warnings(action="error"):
        assert addresses.for_store(socket.gethostname()) == address_of(rank, SECOND_LINK)
        assert addresses.for_store(f"host{1 - rank}") == f"host{1 - rank}"
        assert addresses.for_store("localhost") == "127.0.0.1"

    addresses._SECONDS_FOR_A_NAME = 0
    with refused("cannot meet at host7"):
        addresses.for_store("host7")
