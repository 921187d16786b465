"""Starting and ending the one session that each process group has."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import time
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import _compat, _patches
from zeroshard.comm import shm
from zeroshard.comm.control.session import LocalSession, Session
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.p2p import P2P
from zeroshard.comm.server import RemoteServer, Server
from zeroshard.errors import ZeroshardError, ZeroshardWarning

_LONG_WAIT = 60.0  # seconds
_LIVENESS_TAG = 2**31 - 2


@dataclass(eq=False)
class Connection:
    """Everything that joins this rank to the others of a group. All models prepared on the group share it."""

    session: Session
    p2p: P2P
    server: Server
    gloo_devices: list[Any]


_connections: dict[dist.ProcessGroup, Connection] = {}
_joined: collections.Counter[tuple[object, ...]] = collections.Counter()  # a later group may reuse a name


def start_process_group(device: torch.device) -> None:
    """Start the default group if the user has not: from torchrun's variables, or else as one rank."""
    if dist.is_initialized():
        return
    launcher = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    missing = [name for name in launcher if name not in os.environ]
    backend = dist.get_default_backend_for_device(device)
    backend = backend if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"
    if not missing:
        # torchrun's store outlives a restart, and would give gloo the addresses of the dead ranks.
        store, rank, size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        dist.init_process_group(backend, store=dist.PrefixStore(f"attempt{attempt}", store), rank=rank, world_size=size)
    elif os.environ.get("WORLD_SIZE", "1") == "1":
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        raise ZeroshardError(f"WORLD_SIZE is set but {', '.join(missing)} is not. Start the job with torchrun.")


def join(group: dist.ProcessGroup, timeout: float) -> Connection:
    """The group's connection. Every rank of the group calls this. The first call makes it, and blocks."""
    for destroyed in [known for known in _connections if _compat.find_group(known.group_name) is not known]:
        leave(_connections[destroyed])
    connection = _connections.get(group)
    if connection is not None and not connection.session.usable:
        leave(connection, linger=False)
    if group not in _connections:
        _connections[group] = _new_connection(group, timeout)
        _patches.call_at_exit(_on_exit, os.getpid())
    return _connections[group]


def leave(connection: Connection, linger: bool = True) -> None:
    """End a connection. With `linger`, block and serve until the other ranks leave too."""
    if _connections.get(connection.session.group) is connection:
        del _connections[connection.session.group]
    connection.session.leave(linger)


def _new_connection(group: dist.ProcessGroup, timeout: float) -> Connection:
    name = group.group_name, *dist.get_process_group_ranks(group)
    _joined[name] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
    store = dist.PrefixStore(f"zeroshard/{attempt}/{_joined[name]}", _compat.group_store(group))
    if group.size() == 1 or dist.get_backend(group) == "fake":
        local = LocalSession(group, store)
        return Connection(local, P2P(None), Server(local), [])

    _await_everyone(group, store)
    devices = _compat.gloo_devices(group)
    control = _compat.new_gloo(dist.PrefixStore("control", store), group.rank(), group.size(), devices)
    data = _compat.new_gloo(dist.PrefixStore("data", store), group.rank(), group.size(), devices)
    session = TreeSession(group, store, control, timeout)
    session.backends.append(data)
    p2p = P2P(data)
    server = RemoteServer(session, p2p)
    session.mailbox.open()  # only now that every handler is there
    p2p.shm = shm.connect(session)
    return Connection(session, p2p, server, devices)


def _await_everyone(group: dist.ProcessGroup, store: dist.Store) -> None:
    """Making a group blocks until all ranks come, and cannot be interrupted. So first see that they have."""
    names = dist.get_process_group_ranks(group)
    start = time.monotonic()
    gloo = _compat.gloo_backend(group)
    probes = []
    check_at = start + 1.0
    warned = False
    try:
        store.set(f"here/{group.rank()}", "")
        arrived = store.add("count", 1)
        while arrived < group.size():
            time.sleep(min(0.2, 0.001 + (time.monotonic() - start) / 10))
            arrived = store.add("count", 0)
            if arrived == group.size() or time.monotonic() < check_at:
                continue
            check_at = time.monotonic() + 2.0
            absent = next((peer for peer in range(group.size()) if not store.check([f"here/{peer}"])), None)
            if absent is None:
                continue
            if gloo is not None:
                try:  # a receive is refused at once on a closed connection, and otherwise just stays posted
                    probes.append(gloo.recv([torch.empty(1, device="cpu")], absent, _LIVENESS_TAG))
                except RuntimeError as error:
                    raise ZeroshardError(
                        f"rank {names[absent]} has died or exited without calling zeroshard.prepare(), which every "
                        "rank must call. Look in its output for the cause."
                    ) from error
            if not warned and time.monotonic() - start > _LONG_WAIT:
                warned = True
                message = f"Still waiting for rank {names[absent]} to call zeroshard.prepare(), as every rank must."
                warnings.warn(message, ZeroshardWarning, stacklevel=2)
            if time.monotonic() - start > store.timeout.total_seconds():  # type: ignore[attr-defined]
                raise ZeroshardError(
                    f"rank {names[absent]} did not call zeroshard.prepare() within the process group's time limit. "
                    "Call it on every rank."
                )
    except dist.DistError as error:
        raise ZeroshardError(
            f"rank {names[0]}, or the launcher that holds the job's store, died before all ranks called "
            "zeroshard.prepare(). Look in its output for the cause."
        ) from error


def _on_exit(pid: int) -> None:
    if pid != os.getpid():
        return
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    crashed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    for connection in list(_connections.values()):
        session = connection.session
        if crashed:
            session.fail(f"{session.name(session.rank)} has died of {type(error).__name__}: {error}")
        elif isinstance(session, TreeSession):
            session.announce_leaving()  # on every group, before lingering on any
    for connection in list(_connections.values()):
        with contextlib.suppress(KeyboardInterrupt):
            leave(connection, linger=not crashed)
