"""Ranks on several hosts find an address at which they can reach each other, or say which they tried."""

import os

import pytest
import torch
from support import hosts
from support.checkpoints import refused
from support.hosts import FIRST_LINK, SECOND_LINK, address_of
from support.paths import cpu_only
from torch import nn

import zeroshard
from zeroshard.comm.network import addresses, rendezvous

pytestmark = cpu_only("the simulated NCCL has no way of its own between hosts; tests/nullcuda has NCCL alone")


def between_hosts(test):
    return pytest.mark.ranks(2, fresh=True)(hosts.needs_namespaces(test))


def step_once(rank, **options):
    """Let `prepare` start the process group. The ranks' gradients are 1 and 3."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    model, optimizer = zeroshard.prepare(model, torch.optim.SGD(model.parameters(), 1.0), stage=3, **options)
    model(torch.tensor([1.0 + 2 * rank])).backward()
    optimizer.step()
    assert model.weight.item() == -2


@between_hosts
@pytest.mark.parametrize(
    ("variables", "link"),
    [
        ({}, FIRST_LINK),
        ({"NCCL_SOCKET_IFNAME": "sec"}, SECOND_LINK),
        ({"NCCL_SOCKET_IFNAME": FIRST_LINK, "GLOO_SOCKET_IFNAME": SECOND_LINK}, SECOND_LINK),
    ],
    ids=["nothing", "nccl's", "gloo's"],
)
def test_hosts_whose_names_resolve_to_loopback_train_together(tmp_path, variables, link):
    rank = hosts.become_hosts(tmp_path)
    os.environ.update(variables)
    step_once(rank)
    assert hosts.listening_addresses() == {address_of(rank, link)}
    assert hosts.listening_addresses(store=True) == (set() if rank else {address_of(0)})


@between_hosts
def test_a_loopback_interface_between_hosts_is_named_with_the_variable(tmp_path):
    rank = hosts.become_hosts(tmp_path)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with refused(r"(?s)rank 0 listens on 127.0.0.1 \(lo\), rank 1 listens on 127.0.0.1 .* set GLOO_SOCKET_IFNAME"):
        step_once(rank)


@between_hosts
@pytest.mark.long
def test_a_link_that_drops_packets_ends_in_an_error_with_the_addresses(tmp_path):
    rank = hosts.become_hosts(tmp_path)
    os.environ["NCCL_SOCKET_IFNAME"] = SECOND_LINK
    hosts.drop_packets(rank, SECOND_LINK)
    rendezvous._LEAST_TO_CONNECT = 0
    with refused(r"(?s)rank 0 listens on 10.0.1.1 .*rank 1 listens on 10.0.1.2 .* set GLOO_SOCKET_IFNAME"):
        step_once(rank, timeout=3)


@between_hosts
def test_an_interface_that_one_host_lacks_is_named_on_all(tmp_path):
    rank = hosts.become_hosts(tmp_path)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth9" if rank else FIRST_LINK
    with refused(r"GLOO_SOCKET_IFNAME=eth9 names no interface .* 10.0.0.2 \(slow0\).* \(on rank 1\)"):
        step_once(rank)


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [
        (None, "eth0"),
        ("ib", "ib0"),
        ("=ib1", "ib1"),
        ("eth1,ib1", "ib1"),
        ("^lo,docker,eth", "ib0"),
        ("^=lo,docker0,eth0,ib0", "ib1"),
    ],
)
def test_without_a_way_to_the_store_the_interface_is_one_that_nccl_may_use(monkeypatch, setting, chosen):
    names = ["lo", "docker0", "eth0", "ib0", "ib1"]
    found = [addresses.Interface(name, f"10.0.{at}.1" if at else "127.0.0.1") for at, name in enumerate(names)]
    monkeypatch.setattr(addresses, "_interfaces", lambda: found)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting or "")
    here, there = addresses.Hint("here", None), addresses.Hint("there", None)

    assert addresses.choose([here, there], 0).name == chosen
    assert addresses.choose([here, here], 0).name == "lo"
