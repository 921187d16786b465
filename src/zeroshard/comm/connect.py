"""Starting and ending the one session that each process group has."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import _compat, _patches
from zeroshard.comm import shm
from zeroshard.comm.control.session import LocalSession, Session
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.health.advice import PREPARING
from zeroshard.comm.launcher import Launcher
from zeroshard.comm.network import addresses
from zeroshard.comm.network.addresses import Interface
from zeroshard.comm.network.rendezvous import Rendezvous
from zeroshard.comm.network.store import call_within, endpoint, serve
from zeroshard.comm.p2p import P2P
from zeroshard.comm.server import RemoteServer, Server
from zeroshard.config import Config
from zeroshard.errors import ZeroshardError
from zeroshard.process import slurm


@dataclass(eq=False)
class Connection:
    """Everything that joins this rank to the others of a group. All models prepared on the group share it."""

    session: Session
    p2p: P2P
    server: Server
    gloo_devices: list[Any]
    on_leaving: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _launcher: Launcher | None = None

    def launcher_for(self, device: torch.device) -> Launcher:
        """Return what launches the group's collectives. Every rank calls this, and the first call blocks."""
        if self._launcher is None:
            self._launcher = Launcher(self.session, self.p2p, self.gloo_devices, device)
        if device != self._launcher.device:
            raise ZeroshardError(
                f"This rank trains on {self._launcher.device} in this process group, and cannot add a model on "
                f"{device}. Give that model a process group of its own."
            )
        return self._launcher


_connections: dict[dist.ProcessGroup, Connection] = {}
_joined: collections.Counter[tuple[object, ...]] = collections.Counter()  # a later group may reuse a name
_STARTS = ("start",)  # its key for the default groups that we have started


def start_process_group(
    device: torch.device, timeout: float = Config.timeout, group_timeout: timedelta | None = None
) -> None:
    """Start the default group if the user has not: from torchrun's or srun's variables, or else as one rank.

    `timeout` is for the ranks to find each other. `group_timeout` is torch's limit for a collective.
    """
    if dist.is_initialized():
        return
    slurm.set_torchruns_variables()
    launcher = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    missing = [name for name in launcher if name not in os.environ]
    backend = dist.get_default_backend_for_device(device)
    backend = backend if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"
    size = int(os.environ.get("WORLD_SIZE", "1"))
    if missing and size > 1:
        raise ZeroshardError(f"WORLD_SIZE is set but {', '.join(missing)} is not. Start the job with torchrun.")
    rank = 0 if missing else int(os.environ["RANK"])
    is_one_host = size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    store = dist.HashStore() if missing else _jobs_store(rank, size, is_one_host)
    if is_one_host:
        addresses.listen_on(addresses.loopback(), nccl="nccl" in backend)
        dist.init_process_group(backend, timeout=group_timeout, store=store, rank=rank, world_size=size)
    else:
        _start_between_hosts(backend, store, rank, size, timeout, group_timeout)


def _jobs_store(rank: int, size: int, is_one_host: bool) -> dist.Store:
    """Reach the launcher's store. If the launcher has none, the first rank serves one."""
    address, port, served = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        address = addresses.LOOPBACK if is_one_host else addresses.for_store(address)
        try:
            served = serve(address, port) if rank == 0 else None
        except OSError as error:
            # If this process has the port, from an earlier group, torch shares that server. If not, it raises.
            if error.errno != errno.EADDRINUSE:
                raise ZeroshardError(
                    f"Rank 0 cannot listen on {endpoint(address, port)}: {error.strerror}. On its host, set "
                    "MASTER_ADDR to an address of that host."
                ) from None
    store, _, _ = next(dist.rendezvous(f"tcp://{endpoint(address, port)}", rank, size))
    del served  # only now that `store` keeps the server alive

    # torchrun's store outlives a restart, and would give gloo the addresses of the dead ranks.
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


def _start_between_hosts(
    backend: str, store: dist.Store, rank: int, size: int, timeout: float, group_timeout: timedelta | None
) -> None:
    """The ranks may yet turn out to share one host."""

    def connect(interface: Interface | None) -> None:
        assert interface is not None
        addresses.listen_on(interface, nccl="nccl" in backend and rendezvous.is_on_one_host)
        dist.init_process_group(backend, timeout=group_timeout, store=store, rank=rank, world_size=size)

    _joined[_STARTS] += 1
    own_connection = call_within(timeout, _compat.own_connection, store)
    own_store = dist.PrefixStore(f"zeroshard/start/{_joined[_STARTS]}", own_connection)
    rendezvous = Rendezvous(own_store, rank, range(size), timeout, gloo=None)
    rendezvous.run(connect)


def join(group: dist.ProcessGroup, timeout: float) -> Connection:
    """Return the group's connection. Every rank of the group calls this. The first call makes it, and blocks."""
    for destroyed in [known for known in _connections if _compat.find_group(known.group_name) is not known]:
        leave(_connections[destroyed])
    for known, connection in list(_connections.items()):
        if connection.session.usable:
            continue
        error = connection.session.lost_rank(PREPARING)
        if error is None:  # the script has gone on after a failure, which would end any long wait of the new job's
            leave(connection, linger=False)
        elif known is group:
            raise error
    if group not in _connections:
        _connections[group] = connection = _new_connection(group, timeout)
        _patches.call_at_exit(_on_exit, os.getpid())
        session = connection.session
        if isinstance(session, TreeSession):
            with session.uninterrupted(PREPARING), session.failing_together(PREPARING):
                connection.p2p.shm = shm.connect(session)
    return _connections[group]


def leave(connection: Connection, linger: bool = True) -> None:
    """End a connection. With `linger`, block and serve until the other ranks leave too."""
    if _connections.get(connection.session.group) is connection:
        del _connections[connection.session.group]
    with connection.on_leaving:
        connection.session.leave(linger)


def _new_connection(group: dist.ProcessGroup, timeout: float) -> Connection:
    name = group.group_name, *dist.get_process_group_ranks(group)
    _joined[name] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
    store = dist.PrefixStore(f"zeroshard/{attempt}/{_joined[name]}", _compat.group_store(group))
    if group.size() == 1 or dist.get_backend(group) == "fake":
        local = LocalSession(group, store)
        return Connection(local, P2P(None), Server(local), [])

    for_backends = call_within(timeout, _compat.own_connection, store)

    def connect(interface: Interface | None) -> tuple[list[Any], list[_compat.Backend]]:
        devices = _compat.gloo_devices(group) if interface is None else _compat.gloo_devices(group, interface.address)
        stores = [dist.PrefixStore(purpose, for_backends) for purpose in ("control", "data")]
        return devices, [_compat.new_gloo(each, group.rank(), group.size(), devices) for each in stores]

    gloo = group if _compat.connected_gloo_backend(group) else None
    rendezvous = Rendezvous(store, group.rank(), dist.get_process_group_ranks(group), timeout, gloo)
    devices, (control, data) = rendezvous.run(connect)
    session = TreeSession(group, for_backends, control, timeout)
    session.backends.append(data)
    p2p = P2P(data)
    server = RemoteServer(session, p2p)
    session.open(server.check_progress)
    return Connection(session, p2p, server, devices)


def _on_exit(pid: int) -> None:
    if pid != os.getpid():
        return
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    crashed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    for connection in list(_connections.values()):  # on every group, before lingering on any
        connection.session.announce_exit(error if crashed else None)
    for connection in list(_connections.values()):
        with contextlib.suppress(KeyboardInterrupt):
            leave(connection, linger=not crashed)
