"""Turns the two ranks of a job into two hosts, each in namespaces of its own that have no route out.

Each host's name resolves to a loopback address, as on Debian and in many containers. Two links join them.
"""

import os
import socket
import subprocess
import time

import psutil
import pytest
import torch.distributed as dist

from benchmarks import network
from zeroshard import _compat

FIRST_LINK, SECOND_LINK = network.INTERFACE, "second0"
PORT = 29500
needs_namespaces = pytest.mark.skipif(network.obstacle() is not None, reason=str(network.obstacle()))


def address_of(rank, link=FIRST_LINK):
    return f"10.0.{int(link == SECOND_LINK)}.{rank + 1}"


def run(command):
    subprocess.run(command.split(), check=True)


def become_hosts(folder):
    """Leave the job's process group, and set only the variables that torchrun would. Return this rank's number."""
    rank, store = dist.get_rank(), _compat.group_store(dist.group.WORLD)
    dist.barrier()
    dist.destroy_process_group()
    network.become_host(rank, store, 1e10)

    if rank == 0:
        other = int(store.get("link/process"))
        run(f"ip link add name {SECOND_LINK} type veth peer name {SECOND_LINK} netns {other}")
        store.set("second link", "")
    store.wait(["second link"])
    run(f"ip address add {address_of(rank, SECOND_LINK)}/30 dev {SECOND_LINK}")
    run(f"ip link set dev {SECOND_LINK} up")
    while not all(psutil.net_if_stats()[link].isup for link in (FIRST_LINK, SECOND_LINK)):
        time.sleep(0.02)  # the kernel reports a carrier up to a second late

    names = folder / f"hosts-{rank}"
    names.write_text(f"127.0.0.1 localhost\n127.0.1.1 host{rank}\n{address_of(1 - rank)} host{1 - rank}\n")
    run(f"mount --bind {names} /etc/hosts")
    assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.pop(variable, None)
    os.environ.update(MASTER_ADDR="host0", MASTER_PORT=str(PORT), LOCAL_WORLD_SIZE="1")
    return rank


def drop_packets(rank, link):
    """Have the link lose all that this host sends over it, as a firewall would."""
    run(f"ip neighbour replace {address_of(1 - rank, link)} lladdr 02:00:00:00:00:01 dev {link}")


def listening_addresses(store=False):
    """The addresses on which this process listens on this host: for the job's store, or for everything else."""
    listening = [each.laddr for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    return {address.ip for address in listening if (address.port == PORT) == store}


def name_this_host(folder, address):
    """Have this host's name resolve to an address that others can reach, which is where gloo listens by itself."""
    names = folder / f"hosts-{socket.gethostname().removeprefix('host')}"
    names.write_text(names.read_text().replace("127.0.1.1", address))
