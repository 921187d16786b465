"""Starting and ending the one session that each process group has."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm import nearby
from zeroshard.comm.lane import Lane
from zeroshard.comm.server import Server
from zeroshard.comm.session import Session
from zeroshard.comm.wire import Wire
from zeroshard.errors import ZeroshardError, ZeroshardWarning

_LONG_WAIT = 60.0  # seconds
_LIVENESS_TAG = 2**31 - 2


@dataclass(eq=False)
class Link:
    """Everything that joins this rank to the others of a group. All models prepared on the group share it."""

    session: Session
    wire: Wire
    server: Server
    gloo_devices: list[Any]
    communicators: dict[tuple[str, range, torch.device], Any] = field(default_factory=dict)
    launch_lock: threading.RLock = field(default_factory=threading.RLock)

    @functools.cached_property
    def launcher(self) -> Lane:
        """The one thread that launches collectives on an accelerator. See Note [Streams]."""
        return self.session.lane("launcher")


_links: dict[dist.ProcessGroup, Link] = {}
_joined: collections.Counter[tuple[Any, ...]] = collections.Counter()  # a later group may reuse a name and its store
_exit_hooks: set[int] = set()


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


def join(group: dist.ProcessGroup, timeout: float) -> Link:
    """The group's link, made on first use. Every rank of the group calls this."""
    for destroyed in [known for known in _links if _compat.find_group(known.group_name) is not known]:
        leave(_links[destroyed])
    link = _links.get(group)
    if link is not None and not link.session.usable:
        leave(link, linger=False)
    if group not in _links:
        _links[group] = _new_link(group, timeout)
        _leave_at_exit()
    return _links[group]


def leave(link: Link, linger: bool = True) -> None:
    if _links.get(link.session.group) is link:
        del _links[link.session.group]
    link.session.leave(linger)
    link.server.close()


def _new_link(group: dist.ProcessGroup, timeout: float) -> Link:
    name = group.group_name, *dist.get_process_group_ranks(group)
    _joined[name] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart
    store = dist.PrefixStore(f"zeroshard/{attempt}/{_joined[name]}", _compat.group_store(group))
    if group.size() == 1 or dist.get_backend(group) == "fake":
        session = Session(group, store, None, timeout)
        wire = Wire(None)
        return Link(session, wire, Server(session, wire), [])
    _await_everyone(group, store)
    devices = _compat.gloo_devices(group)
    control, data = (
        _compat.new_gloo(dist.PrefixStore(name, store), group.rank(), group.size(), devices)
        for name in ("control", "data")
    )
    session = Session(group, store, control, timeout)
    session.backends.append(data)
    wire = Wire(data)
    link = Link(session, wire, Server(session, wire), devices)
    assert session.watch is not None
    session.watch.mailbox.open()
    wire.nearby = nearby.connect(session)
    return link


def _await_everyone(group: dist.ProcessGroup, store: dist.Store) -> None:
    """Making a group blocks until all ranks come, and cannot be interrupted. So first see that they have."""
    names, start = dist.get_process_group_ranks(group), time.monotonic()
    gloo, probes = _compat.gloo_backend(group), []
    check_at, warned = start + 1.0, False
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


def _leave_at_exit() -> None:
    if os.getpid() not in _exit_hooks:
        _exit_hooks.add(os.getpid())
        atexit.register(_on_exit, os.getpid())
        multiprocessing.util.Finalize(None, _on_exit, (os.getpid(),), exitpriority=100)  # its children skip atexit


def _on_exit(pid: int) -> None:
    if pid != os.getpid():
        return
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    crashed = error is not None and not (isinstance(error, SystemExit) and not error.code)
    for link in list(_links.values()):
        session = link.session
        if crashed:
            session.fail(f"{session.name(session.rank)} has died of {type(error).__name__}: {error}")
        elif session.watch:
            session.watch.tell_all("left", session.meetings)  # on every group, before lingering on any
    for link in list(_links.values()):
        with contextlib.suppress(KeyboardInterrupt):
            leave(link, linger=not crashed)
