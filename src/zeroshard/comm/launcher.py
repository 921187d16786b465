"""Launches collectives on an accelerator, from the caller's thread. See Note [Streams]."""

# Note [Streams]
# A session's collectives run one after another on one side stream. A second one is for those that must not hold up the
# all-gathers, since they use other links: the replicas' sums, and a sum within a host. What is sent is prepared on
# the compute stream or on `inbound`, and the last sum is taken on `outbound`. Buffers are allocated on the compute
# stream, and held until that stream has waited for the collective, so the allocator never reuses one early.
#
# Within forward and backward, a stream must not wait for a collective that a peer may never launch. So unless the pass
# is steady, the host polls its event first: see Note [Running ahead]. After an agreement all ranks are known to launch,
# and the host does not wait.

from __future__ import annotations

import contextlib
import functools
import os
import socket
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.channels import worker
from zeroshard.comm.control.session import Session, Work
from zeroshard.comm.health.advice import PREPARING
from zeroshard.comm.health.launches import Communicator
from zeroshard.comm.mesh import Mesh, Ranks
from zeroshard.comm.p2p import P2P
from zeroshard.errors import ZeroshardError
from zeroshard.process import streams
from zeroshard.process.hardware import is_accelerator
from zeroshard.process.streams import SideStream

Collective = Callable[..., Any]  # one of `_compat`'s, such as `all_gather`


@dataclass(eq=False)
class Transfer(Work):
    """A collective that has been launched."""

    session: Session
    event: torch.Event | None  # follows it on its stream
    holds: object
    gloos_work: dist.Work | None = None  # in place of the event. Waiting for it blocks the host
    then: Callable[[], torch.Event | None] | None = None  # queues work on the result, and returns the end of that
    number: int = 0  # among the session's launches

    def is_over(self) -> bool:
        if self.gloos_work is not None and not self.gloos_work.is_completed():
            return False
        return self.event is None or self.event.query()

    def wait(self, operation: str) -> None:
        self.session.in_flight.discard(self)
        if self.first_stage is not None:
            self.first_stage.wait(operation)
            self.first_stage = None
        if self.gloos_work is not None:
            self.wait_for_gloo(operation)
        then = self.then
        self.then = None
        try:
            if then is not None:
                self.event = then()
            streams.join(self.event)
        except RuntimeError as error:
            raise self.session.explain(error, operation) from error
        self.event = None
        self.holds = None

    def wait_for_gloo(self, operation: str) -> None:
        """Block for the collective if it is gloo's, whose end no stream can wait for."""
        work = self.gloos_work
        if work is not None:
            self.session.poll(lambda: work.is_completed() and work.wait(), operation)
        self.gloos_work = None

    def wait_unless_peer_blocked(self, operation: str, model: int) -> bool:
        # The peer may be in a call of the user's that no count shows. Go on before torch's limit ends that call.
        return self.is_sure_to_end(operation, self.session.time_limit / 2)

    def is_sure_to_end(self, operation: str, timeout: float) -> bool:
        session = self.session
        if not session.runs_ahead:
            return session.poll(self.is_over, operation, timeout)
        # The host will not see abandoned all-gathers end. To wait for those that come first costs the stream nothing.
        for work in [each for each in session.abandoned if isinstance(each, Transfer) and each.number < self.number]:
            session.abandoned.remove(work)
            work.wait(operation)
        return True

    def abandon(self) -> None:
        if self in self.session.in_flight:
            self.wait("an all-gather")
        elif self.holds is not None:  # a peer may not have launched it yet, so no stream may wait for it now
            self.session.abandoned.append(self)


class Launcher:
    """A session's communicators and streams. Every rank makes the same calls in the same order."""

    def __init__(self, session: Session, traffic: P2P, gloo_devices: list[Any], device: torch.device) -> None:
        """Make the streams, and block to learn each rank's host."""
        self.session = session
        self.device = device
        self.inbound = SideStream(device)
        self.outbound = SideStream(device)
        self.on_gloo: set[Ranks] = set()  # the communicators that are gloo's
        self.warmed_up: set[object] = set()  # see warm_up.py
        self.has_all_to_all = True  # gloo lacks it for some devices
        self._main = SideStream(device)
        self._second = SideStream(device)
        self._standby = SideStream(device)
        self._traffic = traffic
        self._gloo_devices = gloo_devices
        self._communicators: dict[Ranks, Communicator] = {}
        self._hosts = session.collect(PREPARING, os.environ.get("NCCL_HOSTID") or socket.gethostname())
        if is_accelerator(device):
            session.use_device(device)

    def connect(self, mesh: Mesh) -> None:
        """Make the communicators that a model needs, which blocks. Each costs device memory, so models share them."""
        self._connect("shard", mesh.shard_ranks, self._main)
        self._connect("replica", mesh.replica_ranks, self._second)

    def connect_by_host(self, ranks: Ranks) -> tuple[Ranks, Ranks] | None:
        """Connect this rank to those of `ranks` on its host, and to those that have its place on the others.

        Return the two sets, or None unless there are several hosts, each with a run of equally many of these ranks.
        """
        hosts = [self._hosts[rank] for rank in ranks]
        size = hosts.count(hosts[0])
        if size in (1, len(ranks)) or hosts != [host for host in dict.fromkeys(hosts) for _ in range(size)]:
            return None
        number, place = divmod(ranks.index(self.session.rank), size)
        within = ranks[number * size : (number + 1) * size]
        across = ranks[place::size]
        self._connect("within-host", within, self._second)
        self._connect("across-hosts", across, self._main)
        return within, across

    def _connect(self, purpose: str, ranks: Ranks, stream: SideStream) -> None:
        if len(ranks) > 1 and ranks not in self._communicators:
            # The name is the communicator's place in the store, so a range and a tuple of the same ranks must differ.
            digest = zlib.crc32(repr(ranks).encode())
            name = f"zeroshard/{self.session.group.group_name}/{purpose}/{ranks[0]}-{ranks[-1]}/{digest:08x}"
            self._communicators[ranks] = Communicator(name, ranks, self._new_backend(name, ranks), stream)

    def stream_of(self, ranks: Ranks) -> SideStream:
        """Return the stream on which these ranks' collectives run, for the kernels that lie between two of them."""
        return self._communicators[ranks].stream if len(ranks) > 1 else self._main

    def _new_backend(self, name: str, ranks: Ranks) -> _compat.Backend:
        session = self.session
        if not session.has_peers:
            return _compat.fake_backend(ranks)
        store = dist.PrefixStore(name, session.store)
        rank = ranks.index(session.rank)
        kind = _compat.backend_name(session.group, self.device)
        if _compat.backend_of(session.group, self.device, "nccl"):
            backend = _compat.new_nccl(store, rank, [session.world_ranks[each] for each in ranks], name)
        elif kind == "gloo":
            make = functools.partial(_compat.new_gloo, store, rank, len(ranks), self._gloo_devices)
            backend = session.wait(worker.run_apart("connect", make), PREPARING)
            self.on_gloo.add(ranks)
        else:
            raise ZeroshardError(f"The process group moves {self.device.type} tensors with {kind}. Use NCCL or gloo.")
        session.backends.append(backend)
        return backend

    def share_a_host(self, ranks: Ranks) -> bool:
        """Say whether any two of these ranks are on one host, as NCCL tells hosts apart."""
        return len({self._hosts[rank] for rank in ranks}) < len(ranks)

    def launch(
        self, ranks: Ranks, collective: Collective, args: Sequence[Any], after: torch.Event | None, moved: int = 0
    ) -> Transfer:
        """Queue a collective on its side stream. Only the first of its kind and size may block, to connect.

        Args:
            ranks: Those that take part. With only one, there is nothing to launch.
            collective: It is called with the backend and `args`, whose tensors the transfer holds.
            after: The event at which its inputs are ready.
            moved: The bytes that pass round the ranks, for the counters of traffic. They count as a ring sends them.
        """
        if len(ranks) == 1:
            return Transfer(self.session, after, args)
        if moved:
            self._traffic.messages += 1
            self._traffic.bytes_sent += moved * (len(ranks) - 1) // len(ranks)

        communicator = self._communicators[ranks]
        with communicator.stream.after(after):
            if ranks in self.on_gloo:
                with _compat.unprofiled():
                    return Transfer(self.session, None, args, collective(communicator.backend, *args))
            try:
                collective(communicator.backend, *args)
            except RuntimeError:
                self.session.refuse_if_aborted()  # the backend says only that it was aborted, and not why
                raise
            end = communicator.stream.end()
        if end is not None:
            nbytes = max(each.nbytes for each in args if isinstance(each, torch.Tensor))
            self.session.launches.add(communicator, collective.__name__, nbytes, after, end)
        return Transfer(self.session, end, args, number=self.session.launches.total)

    @contextlib.contextmanager
    def apart_from_compute(self) -> Iterator[None]:
        """Give this thread a stream that waits only for the last change to the shards, and for earlier collectives."""
        with self._standby.after(self.session.written):
            # Those may still use memory that this stream's allocations will get.
            for stream in (self._main, self._second, self.outbound):
                streams.join(stream.end())
            yield

    def copy_in(
        self, into: torch.Tensor, values: torch.Tensor, decode: Callable[..., object] | None = None
    ) -> torch.Event | None:
        """Copy a shard beside the compute stream, from the device or from the host, and return the end of the copy.

        The copy also casts fp32 masters to the compute dtype. With `decode`, the values are compact records, and
        `decode(values, into)` takes the place of the copy.
        """
        with self.inbound.after(self.inbound.mark_current()):
            if decode is None:
                into.copy_(values, non_blocking=True)
            else:
                decode(values, into)
            end = self.inbound.end()
            if end is not None and not values.is_cpu:
                values.record_stream(torch.accelerator.current_stream())  # a budget may move the shard, and free this
        self.session.device_read = end
        if values.device != into.device:
            self.session.host_read = end
            self.session.bytes_copied += values.nbytes
        return end
