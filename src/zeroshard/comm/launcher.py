"""Launches collectives on an accelerator, from the caller's thread. See Note [Streams]."""

# Note [Streams]
# A session's collectives run one after another on one side stream, whatever their communicator. What they send is
# prepared on the compute stream or on `inbound`, and sums are taken on `outbound`. Buffers are allocated on the compute
# stream, and held until that stream has waited for the collective, so the allocator never reuses one early.
#
# Within forward and backward, the compute stream waits only for a collective that is over. The host polls its event
# first. A peer may be held up by a collective of the user's that this rank has yet to issue, and a stream that waited
# for that peer would never get there. A host that polls can give up instead. After an agreement all ranks are known to
# launch, and the host does not wait.

from __future__ import annotations

import functools
import math
import os
import socket
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm import operations
from zeroshard.comm.channels import worker
from zeroshard.comm.connect import Connection
from zeroshard.comm.control.session import PREPARING, Session, Work
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.health.launches import Communicator
from zeroshard.comm.health.monitor import Monitor
from zeroshard.comm.operations import Operation
from zeroshard.comm.transport import Gather, Mesh, Ranks
from zeroshard.errors import ZeroshardError
from zeroshard.layout.splits import Split
from zeroshard.memory.compact import CompactBuffer
from zeroshard.memory.shard import Shard
from zeroshard.process import streams
from zeroshard.process.hardware import is_accelerator
from zeroshard.process.streams import SideStream


class Transfer(Work):
    """Collectives that have been launched. `then` runs once the stream may use their results, and gives its own end."""

    def __init__(self, session: Session, event: torch.Event | None, works: Sequence[dist.Work], holds: object) -> None:
        self.session = session
        self.event = event
        self.holds = holds
        self.then: Callable[[], torch.Event | None] | None = None
        self._works = works  # gloo's, whose wait() blocks the host

    def is_over(self) -> bool:
        return all(work.is_completed() for work in self._works) and (self.event is None or self.event.query())

    def wait(self, operation: str) -> None:
        self.session.in_flight.discard(self)
        self.wait_for_gloo(operation)
        then = self.then
        self.then = None
        try:
            streams.join(self.event if then is None else then())
        except RuntimeError as error:
            raise self.session.explain(error, operation) from error
        self.event = None
        self.holds = None

    def wait_for_gloo(self, operation: str) -> None:
        works = self._works
        if works:
            self.session.poll(lambda: all(work.is_completed() and work.wait() for work in works), operation)
        self._works = ()

    def wait_unless_peer_blocked(self, operation: str, model: int) -> bool:
        return self.session.poll(self.is_over, operation, patience=math.inf)


class Launcher:
    """A session's communicators and streams. Every rank makes the same calls in the same order, and none blocks."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._device: torch.device | None = None
        self._hosts: list[str] = []  # by rank
        self._communicators: dict[Ranks, Communicator] = {}
        self._abandoned: list[Transfer] = []
        self._scratch: torch.Tensor | None = None
        self._monitor: Monitor | None = None

    def connect(self, connection: Connection, mesh: Mesh, device: torch.device) -> None:
        """Make the communicators that a model needs. It blocks if one is new."""
        if self._device is None:
            self._start(connection, device)
        if device != self._device:
            raise ZeroshardError(
                f"This rank trains on {self._device} in this process group, and cannot add a model on {device}. "
                "Give that model a process group of its own."
            )
        for purpose, ranks in (("shard", mesh.shard_ranks), ("replica", mesh.replica_ranks)):
            if len(ranks) > 1 and ranks not in self._communicators:
                self._communicators[ranks] = self._new_communicator(connection, purpose, ranks)

    def _start(self, connection: Connection, device: torch.device) -> None:
        self._device = device
        self._traffic = connection.p2p
        self._collectives = SideStream(device)
        self.inbound = SideStream(device)
        self.outbound = SideStream(device)
        session = self.session
        self._hosts = session.collect(PREPARING, os.environ.get("NCCL_HOSTID") or socket.gethostname())
        if is_accelerator(device):
            session.serving = SideStream(device)
            if isinstance(session, TreeSession):
                self._monitor = Monitor(session)
                self._monitor.watch(torch.accelerator.current_stream(device))

    def _new_communicator(self, connection: Connection, purpose: str, ranks: Ranks) -> Communicator:
        """Each costs device memory and seconds to build, so the session's models share them."""
        session = self.session
        assert self._device is not None
        name = f"zeroshard/{session.group.group_name}/{purpose}/{len(self._communicators)}/{ranks[0]}"
        if not isinstance(session, TreeSession):
            return Communicator(name, ranks, _compat.fake_backend(ranks))
        store = dist.PrefixStore(name, session.store)
        rank = ranks.index(session.rank)
        kind = _compat.backend_name(session.group, self._device)
        if _compat.nccl_backend(session.group, self._device):
            backend = _compat.new_nccl(store, rank, [session.world_ranks[each] for each in ranks], name)
        elif kind == "gloo":
            make = functools.partial(_compat.new_gloo, store, rank, len(ranks), connection.gloo_devices)
            backend = session.wait(worker.run_apart("connect", make), PREPARING)
        else:
            raise ZeroshardError(f"The process group moves {self._device.type} tensors with {kind}. Use NCCL or gloo.")
        session.backends.append(backend)
        return Communicator(name, ranks, backend)

    def is_gloo(self, ranks: Ranks) -> bool:
        return len(ranks) > 1 and isinstance(self._communicators[ranks].backend, dist.ProcessGroupGloo)

    def share_a_host(self, ranks: Ranks) -> bool:
        """Say whether any two of these ranks are on one host, as NCCL tells hosts apart."""
        return len({self._hosts[rank] for rank in ranks}) < len(ranks)

    # Launching

    def launch(self, ranks: Ranks, operation: Operation, after: torch.Event | None, holds: object) -> Transfer:
        """Queue a collective behind an event. Between a single rank there is only the event."""
        if len(ranks) == 1:
            return Transfer(self.session, after, (), holds)
        return self.queue(ranks, operation, after, holds)

    def queue(self, ranks: Ranks, operation: Operation, after: torch.Event | None, holds: object) -> Transfer:
        """Put a collective between several ranks on the side stream. The first of its kind may block, to connect."""
        communicator = self._communicators[ranks]
        with self._collectives.after(after):
            if self.is_gloo(ranks):
                with _compat.unprofiled():
                    return Transfer(self.session, None, [operation.run(communicator.backend)], holds)
            try:
                operation.run(communicator.backend)
            except RuntimeError:
                self.session.refuse_if_spoiled()  # the backend says only that it was aborted, and not why
                raise
            end = self._collectives.mark()
        if end is not None:
            self.session.launches.add(communicator, operation.kind, operation.nbytes, after, end)
        return Transfer(self.session, end, (), holds)

    def count(self, values: torch.Tensor, ranks: Ranks, passes: int = 1) -> None:
        """Add a collective to the traffic's counters, as a ring would send it."""
        if len(ranks) > 1:
            self._traffic.messages += 1
            self._traffic.bytes_sent += passes * values.nbytes * (len(ranks) - 1) // len(ranks)

    def copy_in(self, into: torch.Tensor, values: torch.Tensor) -> torch.Event | None:
        """Copy a shard beside the compute stream, from the device or from the host. Returns the copy's end."""
        with self.inbound.after(self.inbound.mark()):
            into.copy_(values, non_blocking=True)
            if is_accelerator(values.device):
                values.record_stream(torch.accelerator.current_stream())  # a budget may move the shard, and free this
        event = self.inbound.end()
        if values.device != into.device:
            self.session.host_read = event
            self.session.bytes_copied += values.nbytes
        return event

    def _copy_masters_in(self, into: torch.Tensor, master: Shard) -> torch.Event | None:
        """As `copy_in`, for this rank's masters of a whole bucket. Compact ones are decoded where they are wanted."""
        buffer = master.buffer
        if master.cast is not None or not (isinstance(buffer, CompactBuffer) and buffer.is_on_accelerator()):
            return self.copy_in(into, master.weights())
        records = buffer.records.load(0, buffer.records.numel)
        with self.inbound.after(self.inbound.mark()):
            buffer.tiers.kernels_on_device.decode(buffer.format, records, into)
            records.record_stream(torch.accelerator.current_stream())
        return self.inbound.end()

    def all_gather_in_place(
        self, unsharded: torch.Tensor, split: Split, ranks: Ranks, own: torch.Tensor | None
    ) -> Transfer:
        """Fill `unsharded`. This rank's span of it comes from `own`, or is there already."""
        part = unsharded[slice(*split.span(ranks.index(self.session.rank)))]
        ready = self.inbound.mark() if own is None else self.copy_in(part, own)
        return self._launch_all_gather(ranks, unsharded, part, ready)

    def _launch_all_gather(
        self, ranks: Ranks, unsharded: torch.Tensor, part: torch.Tensor, ready: torch.Event | None
    ) -> Transfer:
        self.count(unsharded, ranks)
        return self.launch(ranks, operations.all_gather(unsharded, part), ready, (unsharded, part))

    def all_gather(self, master: Shard, ranks: Ranks) -> Gather:
        """Unshard a bucket into new memory."""
        self._drop_those_that_are_over()
        with torch.inference_mode(False):
            unsharded = torch.empty(master.split.numel, dtype=master.compute_dtype, device=self._device)
        part = unsharded[slice(*master.span)]
        return Gather(unsharded, self._launch_all_gather(ranks, unsharded, part, self._copy_masters_in(part, master)))

    def all_gather_for_others(self, master: Shard, ranks: Ranks) -> None:
        """Take part in an all-gather that this rank has no use for. All of those share one buffer for the result."""
        self._drop_those_that_are_over()
        nbytes = master.split.numel * master.compute_dtype.itemsize
        with torch.inference_mode(False):
            if self._scratch is None or self._scratch.numel() < nbytes:
                self._scratch = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
            part = torch.empty(master.numel, dtype=master.compute_dtype, device=self._device)
        scratch = self._scratch[:nbytes]
        self.abandon(self._launch_all_gather(ranks, scratch, part, self._copy_masters_in(part, master)))

    # Transfers that nobody will wait for

    def abandon(self, transfer: Work | None) -> None:
        """Keep its buffers until it is over, or until the next mutation. Any thread may call this."""
        assert isinstance(transfer, Transfer)
        self._abandoned.append(transfer)

    def _drop_those_that_are_over(self) -> None:
        while self._abandoned and self.session.poll(self._abandoned[0].is_over, "an all-gather", patience=0):
            self._abandoned.pop(0)

    def let_go_of_transfers(self) -> None:
        """Free the buffers of those that are over. Any thread may call this."""
        for transfer in list(self._abandoned):
            if transfer.is_over():
                transfer.holds = None

    def join_abandoned(self) -> None:
        """After an agreement: make the compute stream wait for those, and for every copy of a shard."""
        while self._abandoned:
            self._abandoned.pop().wait("an all-gather for other ranks")
        self._scratch = None
        if self._monitor is not None:
            self._monitor.watch(torch.accelerator.current_stream(self._device))
        streams.join(self.inbound.end())
