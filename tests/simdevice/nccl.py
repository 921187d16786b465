"""Stands in for torch's NCCL backend, under its name. module.cpp has the streams; this moves the data, over gloo."""

import collections
import datetime
import functools
import itertools
import queue
import secrets
import threading
import zlib

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from simdevice.build import native

_Op = dist.ReduceOp.RedOpType
_COMBINE = {
    **dict.fromkeys((_Op.SUM, _Op.AVG, _Op.PREMUL_SUM), torch.add),
    **{_Op.PRODUCT: torch.mul, _Op.MIN: torch.minimum, _Op.MAX: torch.maximum},
}
_launches = itertools.count()  # on communicators of all the ranks
out_of_order: list[str] = []
launched: collections.deque[tuple[int, int]] = collections.deque(maxlen=1 << 16)  # a communicator, and its count
EAGER_BYTES = 1 << 16  # a send of up to so many fits NCCL's buffers. A larger one ends only once it has been received


class ProcessGroupNCCL(native.Communicator):
    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.group_name, self.global_ranks_in_group = "", []
            self.is_high_priority_stream, self._timeout = is_high_priority_stream, c10d.default_pg_timeout

    def __init__(self, store: dist.Store, rank: int, size: int, options: Options | None = None) -> None:
        super().__init__(rank, size, _Carrier(store, rank, size, (options or self.Options())._timeout))

    def _group_start(self) -> None: ...

    def _group_end(self) -> None: ...


class _Carrier:
    """One communicator's threads, one for each of its streams. They run each launch after those that it waits for."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
        self._rank, self._size, self._meeting_place = rank, size, (store, rank, size, timeout)
        self._gloo, self._name, self._count, self._sends = None, None, itertools.count(), []
        self._lanes: dict[int | None, tuple[queue.SimpleQueue, threading.Thread]] = {}  # by the peer of a lone send
        self._tags = collections.defaultdict(lambda: itertools.count(1))  # so that messages pair up in launch order

    def connect(self) -> None:
        """As with NCCL, the first collective blocks the host until every rank has launched it."""
        if self._gloo is None:
            self._gloo = dist.ProcessGroupGloo(*self._meeting_place)
            self._name = int(self._gather(torch.tensor([secrets.randbits(62)], device="cpu"))[0])

    def submit(self, ticket, kind: str, outputs: list, inputs: list, op, factor, root, peers: list, label: str) -> None:
        if peers:
            tags = [next(self._tags[peer, place < len(inputs)]) for place, peer in enumerate(peers)]
            job = functools.partial(self._send_and_receive, outputs, inputs, peers, tags)
        else:
            launched.append((self._name, next(self._count)))
            turn = next(_launches) if dist.is_initialized() and self._size == dist.get_world_size() else -1
            job = functools.partial(self._collective, turn, label, kind, outputs, inputs, op, factor, root)
        lane = root if kind in ("send", "recv") else None
        if lane not in self._lanes:
            jobs = queue.SimpleQueue()
            self._lanes[lane] = jobs, threading.Thread(target=_serve, args=[jobs], name="simdevice-nccl", daemon=True)
            self._lanes[lane][1].start()
        self._lanes[lane][0].put((ticket, label, job))

    def close(self) -> None:
        for jobs, thread in list(self._lanes.values()):
            jobs.put(None)
            thread.join()

    def abort(self) -> None:
        for peer in set(range(self._size)) - {self._rank} if self._gloo else ():
            try:  # gloo closes its connections when a receive times out
                self._gloo.recv([torch.empty(1, device="cpu")], peer, 0).wait(datetime.timedelta(milliseconds=1))
            except RuntimeError:
                continue
        for jobs, _ in list(self._lanes.values()):
            jobs.put(None)

    def _send_and_receive(self, outputs: list, inputs: list, peers: list, tags: list) -> None:
        awaited = []
        for place, (tensor, peer, tag) in enumerate(zip([*inputs, *outputs], peers, tags, strict=True)):
            if place >= len(inputs):
                awaited.append(self._gloo.recv([_flat(tensor)], peer, tag))
            elif tensor.nbytes > EAGER_BYTES:
                awaited.append(self._gloo.send([_flat(tensor)], peer, tag))
            else:
                self._sends.append(self._gloo.send([_flat(tensor).clone()], peer, tag))
        for work in awaited:
            work.wait()

    def _collective(self, turn: int, label: str, kind: str, outputs: list, inputs: list, op, factor, root) -> None:
        if kind == "all_to_all":  # its sizes may differ between ranks
            self._agree(turn, label, kind, inputs[0].dtype)
            self._exchange(outputs, inputs)
        else:
            self._agree(turn, label, kind, op, root, [(tensor.dtype, tensor.numel()) for tensor in inputs])
            self._run(kind, outputs, inputs, _Op(op), factor, root)

    def _agree(self, turn: int, label: str, *call) -> None:
        """Where NCCL would hang or give rubbish, say so."""
        turns, calls = self._gather(torch.tensor([turn, zlib.crc32(repr(call).encode())])).T.tolist()
        if len(set(calls)) > 1:
            raise RuntimeError(f"another rank has launched a collective that differs from {call}")
        if len(set(turns)) > 1:
            out_of_order.append(label)

    def _gather(self, values: torch.Tensor) -> torch.Tensor:
        """Every rank's values, a row each."""
        rows = values.new_empty(self._size, values.numel())
        if values.numel():
            self._gloo._allgather_base(rows.view(-1).view(torch.uint8), _flat(values).view(torch.uint8)).wait()
        return rows

    def _exchange(self, outputs: list, inputs: list) -> None:
        sent = [tensor.nbytes for tensor in inputs]
        expected = [tensor.nbytes for tensor in outputs]
        sizes = self._gather(torch.tensor([sent, expected])).view(self._size, 2, self._size)
        if not torch.equal(sizes[:, 0], sizes[:, 1].T):
            raise RuntimeError("what a rank sends in an all-to-all differs in size from what its peer expects")
        outgoing = torch.cat([_flat(tensor).view(torch.uint8) for tensor in inputs])
        incoming = outgoing.new_empty(sum(expected))
        self._gloo.alltoall_base(incoming, outgoing, expected, sent, dist.AllToAllOptions()).wait()
        for output, part in zip(outputs, incoming.split(expected), strict=True):
            _flat(output).view(torch.uint8).copy_(part)

    def _run(self, kind: str, outputs: list, inputs: list, op: _Op, factor: float, root: int) -> None:
        for index, values in enumerate(inputs):
            rows = self._gather(values)
            if not outputs:
                continue
            if kind == "all_gather_list":
                for output, row in zip(outputs, rows, strict=True):
                    _flat(output).copy_(row)
            elif kind == "all_gather":
                for part, row in zip(_flat(outputs[index]).view(rows.shape), rows, strict=True):
                    if part.data_ptr() != values.data_ptr():
                        part.copy_(row)
            elif kind == "broadcast":
                _flat(outputs[index]).copy_(rows[root])
            else:
                rows = rows.view(self._size, self._size, -1)[:, self._rank] if kind == "reduce_scatter" else rows
                _flat(outputs[index]).copy_(_reduced(rows, op, factor))


@torch.inference_mode()
def _serve(jobs: queue.SimpleQueue) -> None:
    for ticket, label, job in iter(jobs.get, None):
        try:
            native.start(ticket)
            job()
        except Exception as error:
            native.finish(ticket, f"{label}: {error}")
        else:
            native.finish(ticket, "")
        del job  # or its tensors' memory would stay mapped until the next launch


def _flat(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def _reduced(rows: torch.Tensor, op: _Op, factor: float) -> torch.Tensor:
    """In the tensors' own dtype, rounding at each hop as a ring does."""
    if op in (_Op.AVG, _Op.PREMUL_SUM):
        rows = rows * (1 / len(rows) if op == _Op.AVG else factor)
    total = rows[0]
    for row in rows[1:]:
        total = _COMBINE[op](total, row)
    return total


def register(device_type: str) -> None:
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, datetime.timedelta(minutes=10)
    torch.cuda.nccl.version = lambda: (2, 0, 0)  # torch logs it with every error
    dist.Backend.backend_capability["nccl"] = [device_type]
    dist.Backend.default_device_backend_map[device_type] = "nccl"
