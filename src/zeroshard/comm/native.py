"""The transport for accelerators: the backend's own collectives, on side streams. See Note [Streams]."""

# Note [Streams]
# One lane launches every collective of a group's models, in the order of Note [Sequencing]. Gathers have a stream and a
# communicator of their own, so that they overlap with reductions. A job waits for an event from the compute stream,
# queues its collective and records an event, for which the compute stream waits in turn. Buffers are allocated on the
# compute stream and held until then, so the allocator never reuses one early and the host never waits for the device.
# Work for another rank waits only for the event of the last change to shards. The compute stream may be stuck beyond
# that, in a collective of the user's that needs the very rank that is being served.

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.joining import Link
from zeroshard.comm.sequencer import UNANIMOUS, Sequencer
from zeroshard.comm.session import PREPARING, Pending
from zeroshard.comm.shard import Key, Shard
from zeroshard.comm.streams import SideStream
from zeroshard.comm.transport import Commit, Mesh, Run, Transport, spans
from zeroshard.errors import ZeroshardError
from zeroshard.hardware import is_accelerator
from zeroshard.layout import Split
from zeroshard.memory.pool import Pool

_GRACE = 0.2  # seconds for the other ranks to want the same bucket


class Native(Transport):
    def __init__(self, link: Link, mesh: Mesh, pool: Pool) -> None:
        super().__init__(link, mesh, pool)
        self._device, self._name = pool.device, str(self.session.serial())
        known = list(link.communicators.values())
        self._row, self._column = self._communicator("row", mesh.row), self._communicator("column", mesh.column)
        self._fetch_row = self._communicator("fetch", mesh.row)
        self._lane = link.launcher
        self._main, self._fetching = SideStream(self._device), SideStream(self._device)
        if is_accelerator(self._device):
            self.session.serving = SideStream(self._device)
        self._turns = itertools.count()
        self._waiting: dict[Key, Callable[[], None]] = {}  # what every rank must ask for before it is launched
        self._wishes: dict[Key, _Wish] = {}
        self.alone_in: int | None = None  # the epoch in which the other ranks last kept this one waiting
        self.sequencer = None
        if self.session.watch is not None:
            self.sequencer = Sequencer(self.session, self._name, self._execute, link.launch_lock)
        self._connect([backend for backend in link.communicators.values() if backend not in known])

    def _communicator(self, name: str, ranks: range) -> Any:
        """The group's models share their communicators, since each costs device memory and seconds to build."""
        if len(ranks) == 1:
            return None
        key = name, ranks, self._device
        if key not in self.link.communicators:
            self.link.communicators[key] = self._new_communicator(name, ranks)
        return self.link.communicators[key]

    def _new_communicator(self, name: str, ranks: range) -> Any:
        session = self.session
        if session.watch is None:
            return _compat.fake_backend(ranks)
        store = dist.PrefixStore(f"{self._name}/{name}/{ranks[0]}", session.store)
        rank, kind = ranks.index(session.rank), _compat.backend_name(session.group, self._device)
        if kind is not None and kind.startswith("nccl"):  # also torch 2.14's "nccl2" and "nccl-lazy"
            backend = _compat.new_nccl(store, rank, len(ranks))
        elif kind == "gloo":
            backend = _compat.new_gloo(store, rank, len(ranks), self.link.gloo_devices)
        else:
            raise ZeroshardError(f"The process group moves {self._device.type} tensors with {kind}. Use NCCL or gloo.")
        session.backends.append(backend)
        return backend

    def _connect(self, new: Sequence[Any]) -> None:
        """NCCL builds a communicator at its first use, which must not overlap with work on another."""
        with self.session.writing(PREPARING):  # past it, every rank's sequencer is listening
            for backend in new if self.session.watch else ():
                backend.allreduce([probe := torch.zeros(1, device=self._device)]).wait()
                probe.item()

    def flush(self, doing: str) -> None:
        for pending in self.session.due():
            pending.result(doing)

    def close(self) -> None:
        """The lane and the communicators are the link's, and end with it."""

    def _launch(self, stream: SideStream, job: Callable[[], None], after: Callable[[], Any]) -> Future[Any]:
        def run() -> torch.Event | None:
            with stream.after(after()):
                job()
                return stream.mark()

        return self._lane.submit(run)

    def _submit(self, job: Callable[[], None], holds: Any) -> Pending:
        ready = self._main.mark()
        if self.sequencer is None:
            return Pending(self.session, self._launch(self._main, job, lambda: ready), holds=holds)
        key, future = (UNANIMOUS, next(self._turns)), Future[Any]()
        with self.sequencer.lock:
            self._waiting[key] = lambda: _pass_on(self._launch(self._main, job, lambda: ready), future)
            self.sequencer.want(key, urgent=False)
        return Pending(self.session, future, holds=holds)

    def _count(self, values: torch.Tensor, ranks: range, passes: int = 1) -> None:
        self.link.wire.messages += 1
        self.link.wire.bytes_sent += passes * values.nbytes * (len(ranks) - 1) // len(ranks)

    def reduce(self, runs: Sequence[Run], length: int, commit: Commit) -> Pending:
        mesh, start = self.mesh, self.mesh.position * length
        if mesh.size == 1:
            return self._submit(lambda: _commit_each(runs, commit), runs)
        # The library sums in the wire's dtype. Dividing first, by a power of two, is exact and keeps fp16 finite.
        headroom = 1 << (mesh.shards - 1).bit_length() if runs[0][1].dtype == torch.float16 else 1
        whole = self.pool.take(length * mesh.shards, runs[0][1].dtype).zero_()
        for offset, values in runs:
            torch.div(values[:], headroom, out=whole[offset : offset + values.numel()])
        own = spans(runs, start, start + length)
        part = whole if self._row is None else self.pool.take(length, whole.dtype)

        def job() -> None:
            if self._row is not None:
                self._count(whole, mesh.row)
                _compat.reduce_scatter(self._row, _real(part), _real(whole)).wait()
            summed = part.to(torch.promote_types(part.dtype, torch.float32))
            if headroom > 1:
                summed.mul_(headroom)
            if self._column is not None:
                self._count(summed, mesh.column, passes=2)
                self._column.allreduce([_real(summed)]).wait()
            _commit_each([(low, summed[low - start : high - start]) for low, high in own], commit)

        return self._submit(job, (whole, part))

    def share(self, whole: torch.Tensor, split: Split) -> Pending:
        def job() -> None:
            self._count(whole, self.mesh.row)
            if split.offset == 0 and split.numel == split.length * self.mesh.shards:
                own = whole[slice(*split.span(self.mesh.position))]
                _compat.all_gather(self._row, _bytes(whole), _bytes(own)).wait()
                return
            for position, start, stop in split.owners(0, split.numel):
                _broadcast(self._row, whole[start:stop], position)

        return self._submit(job, whole)

    def broadcast(self, values: torch.Tensor) -> Pending:
        def job() -> None:
            if self._row is not None and 0 in self.mesh.row:
                _broadcast(self._row, values, 0)
            if self._column is not None:
                _broadcast(self._column, values, 0)

        return self._submit(job, values)

    def total(self, vector: torch.Tensor, doing: str) -> Sequence[torch.Tensor]:
        if self._row is not None:
            self._submit(lambda: self._row.allreduce([vector]).wait(), vector).wait(doing)
        return vector.sqrt().unbind()

    # See Note [Sequencing].

    def fetch(self, shard: Shard, whole: torch.Tensor) -> Pending:
        if self.sequencer is None or self._fetch_row is None:
            ready = self._fetching.mark()
            job = self._launch(self._fetching, lambda: self._gather(shard, whole), lambda: ready)
            return Pending(self.session, job, holds=whole).tracked()
        wish = _Wish(self, shard.key, whole, self._fetching.mark())
        with self.sequencer.lock:
            self._wishes[shard.key] = wish
            self.sequencer.want(shard.key, urgent=self.alone_in == self.session.epoch)
        return wish.tracked()

    def hurry(self, wish: _Wish) -> None:
        assert self.sequencer is not None
        with self.sequencer.lock:
            if self._wishes.get(wish.key) is wish:
                self.sequencer.want(wish.key, urgent=True)

    def _execute(self, key: Key, epoch: int) -> None:
        if key[0] == UNANIMOUS:
            return self._waiting.pop(key)()
        wish = self._wishes.pop(key, None)

        def ready() -> torch.Event | None:
            self.session.await_epoch(epoch)
            return wish.ready if wish else self.session.written

        def job() -> None:
            shard = self.link.server.shard(key)
            self._gather(shard, wish.holds if wish else self.pool.take(shard.split.numel, shard.compute_dtype))

        future = self._launch(self._fetching, job, ready)
        if wish is None:
            Pending(self.session, future, alone=True).tracked(epoch)
        else:
            _pass_on(future, wish.future)

    def _gather(self, shard: Shard, whole: torch.Tensor) -> None:
        master = shard.read()
        own = whole[slice(*shard.span)].copy_(master, non_blocking=True)
        if is_accelerator(master.device):
            master.record_stream(torch.accelerator.current_stream())  # a budget may move the master, and free this
        else:
            self.session.host_read = self._fetching.mark()
        if self._fetch_row is not None:
            self._count(whole, self.mesh.row)
            _compat.all_gather(self._fetch_row, _bytes(whole), _bytes(own)).wait()


class _Wish(Pending):
    """A gather that this rank has asked for, and that may not have been ordered yet."""

    def __init__(self, transport: Native, key: Key, whole: torch.Tensor, ready: torch.Event | None) -> None:
        super().__init__(transport.session, Future(), transport.mesh.row, alone=True, holds=whole)
        self.transport, self.key, self.ready = transport, key, ready

    def result(self, doing: str) -> Any:
        with contextlib.suppress(TimeoutError):
            self.future.exception(_GRACE)
        if not self.future.done():
            self.transport.alone_in = self.session.epoch
            self.transport.hurry(self)
        return super().result(doing)


def _pass_on(source: Future[Any], target: Future[Any]) -> None:
    def done(source: Future[Any]) -> None:
        error = source.exception()
        target.set_result(source.result()) if error is None else target.set_exception(error)

    source.add_done_callback(done)


def _commit_each(runs: Sequence[Run], commit: Commit) -> None:
    for offset, values in runs:
        commit(offset, [values[:]])


def _broadcast(backend: Any, values: torch.Tensor, root: int) -> None:
    options = dist.BroadcastOptions()
    options.rootRank = root
    backend.broadcast([_bytes(values)], options).wait()


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    """For a collective that only moves values. NCCL lacks some dtypes."""
    return flat.view(torch.uint8)


def _real(flat: torch.Tensor) -> torch.Tensor:
    """For a sum. NCCL has no complex numbers."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
