"""The transport for accelerators: the backend's own collectives, on side streams. See Note [Streams]."""

# Note [Streams]
# One worker thread launches every collective of a group's models, in the order of Note [Sequencing]. All-gathers on
# demand have a stream and a communicator of their own, so that they overlap with reductions. A job waits for an event
# from the compute stream, queues its collective and records an event, for which the compute stream waits in turn.
# Buffers are allocated on the compute stream and held until then, so the allocator never reuses one early and the host
# never waits for the device.
# Work for another rank waits only for the event of the last change to shards. The compute stream may be stuck beyond
# that, in a collective of the user's that needs the very rank that is being served.

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.connect import Connection
from zeroshard.comm.control.session import PREPARING, Work
from zeroshard.comm.control.streams import SideStream
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.packing import Run, spans
from zeroshard.comm.sequencer import UNANIMOUS, Sequencer
from zeroshard.comm.transport import Commit, Mesh, Transport
from zeroshard.errors import ZeroshardError
from zeroshard.hardware import is_accelerator
from zeroshard.layout import Split
from zeroshard.memory.pool import Pool
from zeroshard.memory.shard import Key, Shard

Job = Callable[[], None]
Launched = Future["torch.Event | None"]  # gives the event that follows the job on its stream
_GRACE = 0.2  # seconds for the other ranks to want the same bucket


class CollectiveTransport(Transport):
    """Its worker and its communicators are the connection's, so all the models of a group share them."""

    def __init__(self, connection: Connection, mesh: Mesh, pool: Pool) -> None:
        super().__init__(connection, mesh, pool)
        self._device = pool.device
        self._name = str(self.session.serial())
        self._main = SideStream(self._device)
        self._gathering = SideStream(self._device)
        if is_accelerator(self._device):
            self.session.serving = SideStream(self._device)

        known = list(connection.communicators.values())
        self._shard_group = self._communicator("shard", mesh.shard_ranks)
        self._replica_group = self._communicator("replica", mesh.replica_ranks)
        self._gather_group = self._communicator("gather", mesh.shard_ranks)

        self._turns = itertools.count()
        self._unanimous: dict[Key, Job] = {}  # each launches a collective, once every rank has asked for it
        self._requests: dict[Key, _GatherRequest] = {}
        self._alone_in: int | None = None  # the version in which the other ranks last kept this one waiting
        self._sequencer: Sequencer | None = None
        if isinstance(self.session, TreeSession):
            self._sequencer = Sequencer(self.session, self._name, self._execute, connection.launch_lock)
            self._connect([backend for backend in connection.communicators.values() if backend not in known])

    # Communicators

    def _communicator(self, name: str, ranks: range) -> _compat.Backend | None:
        """None for a single rank. Each costs device memory and seconds to build, so none is built twice."""
        if len(ranks) == 1:
            return None
        key = (name, ranks, self._device)
        if key not in self.connection.communicators:
            self.connection.communicators[key] = self._new_communicator(name, ranks)
        return self.connection.communicators[key]

    def _new_communicator(self, name: str, ranks: range) -> _compat.Backend:
        session = self.session
        if not isinstance(session, TreeSession):
            return _compat.fake_backend(ranks)
        store = dist.PrefixStore(f"{self._name}/{name}/{ranks[0]}", session.store)
        rank = ranks.index(session.rank)
        kind = _compat.backend_name(session.group, self._device)
        if kind is not None and kind.startswith("nccl"):  # also torch 2.14's "nccl2" and "nccl-lazy"
            backend = _compat.new_nccl(store, rank, len(ranks))
        elif kind == "gloo":
            backend = _compat.new_gloo(store, rank, len(ranks), self.connection.gloo_devices)
        else:
            raise ZeroshardError(f"The process group moves {self._device.type} tensors with {kind}. Use NCCL or gloo.")
        session.backends.append(backend)
        return backend

    def _connect(self, new: Sequence[_compat.Backend]) -> None:
        """NCCL builds a communicator at its first use, which must not overlap with work on another."""
        with self.session.mutation(PREPARING):  # within it, every rank's sequencer is listening
            for backend in new:
                probe = torch.zeros(1, device=self._device)
                backend.allreduce([probe]).wait()
                probe.item()

    # Collectives that every rank asks for

    def _reduce_scatter_runs(self, runs: Sequence[Run], length: int, commit: Commit) -> Work:
        mesh = self.mesh
        if mesh.size == 1:
            return self._submit(functools.partial(_commit_each, runs, commit), holds=runs)

        # The library sums in the dtype that it sends. Dividing first by a power of two is exact and keeps fp16 finite.
        dtype = runs[0].values.dtype
        headroom = 1 << (mesh.shard_size - 1).bit_length() if dtype == torch.float16 else 1
        whole = self.pool.take(length * mesh.shard_size, dtype).zero_()
        for offset, values in runs:
            torch.div(values[:], headroom, out=whole[offset : offset + values.numel()])
        part = whole if self._shard_group is None else self.pool.take(length, dtype)
        start = mesh.shard_rank * length
        own_spans = spans(runs, start, start + length)

        def job() -> None:
            if self._shard_group is not None:
                self._count(whole, mesh.shard_ranks)
                _compat.reduce_scatter(self._shard_group, _real(part), _real(whole)).wait()
            summed = part.to(torch.promote_types(dtype, torch.float32))
            if headroom > 1:
                summed.mul_(headroom)
            if self._replica_group is not None:
                self._count(summed, mesh.replica_ranks, passes=2)
                self._replica_group.allreduce([_real(summed)]).wait()
            for low, high in own_spans:
                commit(low, [summed[low - start : high - start]])

        return self._submit(job, holds=(whole, part))

    def all_gather(self, unsharded: torch.Tensor, split: Split) -> Work:
        def job() -> None:
            self._count(unsharded, self.mesh.shard_ranks)
            if split.offset == 0 and split.numel == split.length * self.mesh.shard_size:
                own = unsharded[slice(*split.span(self.mesh.shard_rank))]
                _compat.all_gather(self._shard_group, _bytes(unsharded), _bytes(own)).wait()
                return
            for shard_rank, start, stop in split.owners(0, split.numel):  # the ranks' parts differ in size
                _broadcast(self._shard_group, unsharded[start:stop], shard_rank)

        return self._submit(job, holds=unsharded)

    def broadcast(self, values: torch.Tensor) -> Work:
        def job() -> None:
            if self._shard_group is not None and 0 in self.mesh.shard_ranks:
                _broadcast(self._shard_group, values, 0)
            if self._replica_group is not None:
                _broadcast(self._replica_group, values, 0)

        return self._submit(job, holds=values)

    def all_reduce_norms(self, squares: torch.Tensor, operation: str) -> Sequence[torch.Tensor]:
        group = self._shard_group
        if group is not None:
            self._submit(lambda: group.allreduce([squares]).wait(), holds=squares).wait(operation)
        return squares.sqrt().unbind()

    def _submit(self, job: Job, holds: object) -> Work:
        ready = self._main.mark()
        launch = functools.partial(self._launch, self._main, job, lambda: ready)
        if self._sequencer is None:
            return Work(self.session, launch(), holds=holds)
        key = Key(UNANIMOUS, next(self._turns))
        launched: Launched = Future()
        with self._sequencer.lock:
            self._unanimous[key] = lambda: _pass_on(launch(), launched)
            self._sequencer.want(key, urgent=False)
        return Work(self.session, launched, holds=holds)

    # All-gathers that one rank alone may ask for. See Note [Sequencing].

    def _gather_into(self, master: Shard, unsharded: torch.Tensor) -> Work:
        ready = self._gathering.mark()
        if self._sequencer is None or self._gather_group is None:
            launched = self._launch(self._gathering, functools.partial(self._gather, master, unsharded), lambda: ready)
            return Work(self.session, launched, holds=unsharded).tracked()
        request = _GatherRequest(self, master, unsharded, ready)
        with self._sequencer.lock:
            self._requests[master.key] = request
            self._sequencer.want(master.key, urgent=self._alone_in == self.session.version)
        return request.tracked()

    def escalate(self, request: _GatherRequest) -> None:
        """The other ranks have not asked for this bucket in time. Have it gathered anyway, like any in this version."""
        assert self._sequencer is not None
        self._alone_in = self.session.version
        with self._sequencer.lock:
            if self._requests.get(request.key) is request:
                self._sequencer.want(request.key, urgent=True)

    def _gather_for_others(self, key: Key) -> None:
        assert isinstance(self.session, TreeSession)
        master = self.session.published(key)
        self._gather(master, self.pool.take(master.split.numel, master.compute_dtype))

    def _gather(self, master: Shard, unsharded: torch.Tensor) -> None:
        values = master.read()
        own = unsharded[slice(*master.span)]
        own.copy_(values, non_blocking=True)
        if is_accelerator(values.device):
            values.record_stream(torch.accelerator.current_stream())  # a budget may move the master, and free this
        else:
            self.session.host_read = self._gathering.mark()
        if self._gather_group is not None:
            self._count(unsharded, self.mesh.shard_ranks)
            _compat.all_gather(self._gather_group, _bytes(unsharded), _bytes(own)).wait()

    # Launching

    def flush(self, operation: str) -> None:
        for work in self.session.due():
            work.result(operation)

    def _execute(self, key: Key, version: int) -> None:
        """The sequencer has put this collective next. Any thread may be running, and holds the sequencer's lock."""
        if key.serial == UNANIMOUS:
            self._unanimous.pop(key)()
            return
        request = self._requests.pop(key, None)

        def ready() -> torch.Event | None:
            self.session.await_version(version)
            return self.session.written if request is None else request.ready

        if request is None:
            launched = self._launch(self._gathering, functools.partial(self._gather_for_others, key), ready)
            Work(self.session, launched, alone=True).tracked(version)
        else:
            job = functools.partial(self._gather, request.master, request.unsharded)
            _pass_on(self._launch(self._gathering, job, ready), request.future)

    def _launch(self, stream: SideStream, job: Job, after: Callable[[], torch.Event | None]) -> Launched:
        """Have the worker run `job` on `stream`, behind the event that `after` gives."""

        def run() -> torch.Event | None:
            with stream.after(after()):
                job()
                return stream.mark()

        return self.connection.launcher.submit(run)

    def _count(self, values: torch.Tensor, ranks: range, passes: int = 1) -> None:
        """Add a collective to the traffic's counters, as a ring would send it."""
        self.connection.p2p.messages += 1
        self.connection.p2p.bytes_sent += passes * values.nbytes * (len(ranks) - 1) // len(ranks)


class _GatherRequest(Work):
    """An all-gather that this rank has asked for, and that the sequencer may not have ordered yet."""

    def __init__(
        self, transport: CollectiveTransport, master: Shard, unsharded: torch.Tensor, ready: torch.Event | None
    ) -> None:
        super().__init__(transport.session, Future(), transport.mesh.shard_ranks, alone=True, holds=unsharded)
        self.transport = transport
        self.master = master
        self.key = master.key
        self.ready = ready

    @property
    def unsharded(self) -> torch.Tensor:
        assert isinstance(self.holds, torch.Tensor)
        return self.holds

    def result(self, operation: str) -> torch.Event | None:
        with contextlib.suppress(TimeoutError):
            self.future.exception(_GRACE)
        if not self.future.done():
            self.transport.escalate(self)
        return super().result(operation)


def _pass_on(source: Launched, target: Launched) -> None:
    def done(source: Launched) -> None:
        error = source.exception()
        if error is None:
            target.set_result(source.result())
        else:
            target.set_exception(error)

    source.add_done_callback(done)


def _commit_each(runs: Sequence[Run], commit: Commit) -> None:
    for offset, values in runs:
        commit(offset, [values[:]])


def _broadcast(backend: _compat.Backend, values: torch.Tensor, root: int) -> None:
    options = dist.BroadcastOptions()
    options.rootRank = root
    backend.broadcast([_bytes(values)], options).wait()


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    """For a collective that only moves values. NCCL lacks some dtypes."""
    return flat.view(torch.uint8)


def _real(flat: torch.Tensor) -> torch.Tensor:
    """For a sum. NCCL has no complex numbers."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
