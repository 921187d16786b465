"""Chooses the addresses on which a job listens: its store, and each rank for control messages and reads.

gloo's own choice is whatever the host's name resolves to. That is often a loopback address, or one that no other host
can reach, on clusters where NCCL works well.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from zeroshard.errors import ZeroshardError, ZeroshardWarning

VARIABLE = "GLOO_SOCKET_IFNAME"
LOOPBACK = "127.0.0.1"
_NCCLS_VARIABLE = "NCCL_SOCKET_IFNAME"
_NOT_BY_DEFAULT = "^lo,docker,virbr"  # as NCCL has it
_ANY_PORT = 9
_SECONDS_FOR_A_NAME = 600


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
    return Hint(own_host(), _own_address_towards(store_host) if store_host else None)


def own_host() -> str:
    """Return what names this host. Other network namespaces count as other hosts, as their operator meant them to."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:  # on Linux
        return file.read().strip() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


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
    return _between_hosts(hints[rank].towards_store or (peer and _own_address_towards(peer)))


def towards(store_host: str) -> Interface:
    """Return the interface for the ranks of a job whose store is at an address that `for_store` has given."""
    with contextlib.suppress(ValueError):  # a name
        if ipaddress.ip_address(store_host).is_loopback:
            return loopback()
    return _between_hosts(_own_address_towards(store_host))


def listen_on(interface: Interface, nccl: bool) -> None:
    """Have the process groups that start from now on listen there, unless the user has named another interface.

    torch has no other way to be told. NCCL finds its own way between hosts, but leaves loopback out unless it is named.
    """
    for variable in (VARIABLE, _NCCLS_VARIABLE) if nccl and interface.is_loopback else (VARIABLE,):
        os.environ[variable] = os.environ.get(variable) or interface.name


def for_store(given: str) -> str:
    """Return the address on this host that `given` stands for, in a job on several. If it is another host's, `given`.

    A host's own name often resolves to loopback there, as on Debian, and to its real address on the other hosts.
    """
    resolved = sorted(_resolve(given), key=lambda address: ":" in address)  # IPv4 first
    if outside := [address for address in resolved if not ipaddress.ip_address(address).is_loopback]:
        own = {interface.address for interface in _interfaces()}
        return next((address for address in outside if address in own), given)
    if given == "localhost" or given in resolved:
        return resolved[0]

    candidates = [each for each in _interfaces() if _matches(each.name, _NOT_BY_DEFAULT)] or [loopback()]
    chosen = max(candidates, key=lambda each: (":" not in each.address, ipaddress.ip_address(each.address).is_private))
    if len({each.name for each in candidates}) > 1:
        warnings.warn(
            f"{given} is a loopback address on this host, so the job's store is at {chosen}. If the other hosts know "
            f"{given} by another of {', '.join(map(str, candidates))}, give that address instead of the name.",
            ZeroshardWarning,
            stacklevel=2,
        )
    return chosen.address


def _resolve(name: str) -> list[str]:
    """Block until the name has addresses. That of a container which has just started may take a while to get them."""
    deadline = time.monotonic() + _SECONDS_FOR_A_NAME
    while True:
        try:
            return [str(each[4][0]) for each in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
        except OSError as error:
            if time.monotonic() > deadline:
                raise ZeroshardError(f"The job cannot meet at {name}: {error.strerror}. Check the address.") from None
            warnings.warn(f"Waiting for the name {name} to resolve.", ZeroshardWarning, stacklevel=1)
            time.sleep(1)


def _between_hosts(routed: str | None) -> Interface:
    """Return the interface with this address if NCCL may use it, or else the first that NCCL may."""
    interfaces = _interfaces()
    for_nccl = os.environ.get(_NCCLS_VARIABLE) or _NOT_BY_DEFAULT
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
