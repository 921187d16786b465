"""Chooses the address on which this rank listens for control messages and reads.

gloo's own choice is whatever the host's name resolves to. That is often a loopback address, or one that no other host
can reach, on clusters where NCCL works well.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from zeroshard.errors import ZeroshardError

VARIABLE = "GLOO_SOCKET_IFNAME"
_NOT_BY_DEFAULT = "^lo,docker,virbr"  # as NCCL has it
_ANY_PORT = 9


class Interface(NamedTuple):
    name: str
    address: str

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.address).is_loopback

    def __str__(self) -> str:
        return f"{self.address} ({self.name})"


class Hint(NamedTuple):
    """What each rank tells the others before any of them chooses."""

    host: str  # the same for ranks that share a loopback interface
    towards_store: str | None  # its address on the way to the job's store, unless that is on this host


def own_hint(store_host: str | None) -> Hint:
    host = socket.gethostname()
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:  # on Linux
        host = file.read().strip() + os.readlink("/proc/self/ns/net")
    return Hint(host, _own_address_towards(store_host) if store_host else None)


def choose(hints: Sequence[Hint], rank: int) -> Interface:
    """Return the interface that the user has named, or else one by which the other hosts can reach this rank."""
    interfaces = _interfaces()
    if named := os.environ.get(VARIABLE):
        for interface in interfaces:
            if interface.name == named.partition(",")[0]:
                return interface
        known = ", ".join(map(str, interfaces))
        raise ZeroshardError(f"{VARIABLE}={named} names no interface with an address. This host has {known}.")

    others = [hint for hint in hints if hint.host != hints[rank].host]
    if not others:
        return loopback()

    # The store's own host may know it only by a loopback address, so it takes its way to another host.
    peer = next((hint.towards_store for hint in others if hint.towards_store), None)
    routed = hints[rank].towards_store or (peer and _own_address_towards(peer))
    for_nccl = os.environ.get("NCCL_SOCKET_IFNAME") or _NOT_BY_DEFAULT
    allowed = [interface for interface in interfaces if _matches(interface.name, for_nccl)]
    on_the_route = [interface for interface in interfaces if interface.address == routed]
    return next(iter([each for each in on_the_route if each in allowed] or allowed or on_the_route), loopback())


def loopback() -> Interface:
    return next(interface for interface in _interfaces() if interface.is_loopback)


def _interfaces() -> list[Interface]:
    """List the addresses that are not link-local: first those of interfaces with a carrier, and IPv4 before IPv6."""
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    interfaces = [
        Interface(name, each.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == family and "%" not in each.address
    ]
    return sorted(interfaces, key=lambda interface: interface.name not in running)


def _own_address_towards(host: str) -> str | None:
    """Return the address that this host would send from, unless it is a loopback one. Nothing is sent."""
    with contextlib.suppress(OSError):
        for family, kind, protocol, _, destination in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind, protocol) as probe:
                probe.connect(destination)
                address = probe.getsockname()[0]
                return None if ipaddress.ip_address(address).is_loopback else address
    return None


def _matches(name: str, setting: str) -> bool:
    """Apply NCCL_SOCKET_IFNAME's syntax: a list of prefixes, or after "=" of whole names, which "^" excludes."""
    patterns = setting.removeprefix("^")
    if patterns.startswith("="):
        is_listed = name in patterns[1:].split(",")
    else:
        is_listed = name.startswith(tuple(filter(None, patterns.split(","))))
    return is_listed != setting.startswith("^")
