"""Stands in for torch's NCCL backend, under its name. module.cpp has the streams; this moves the data, over gloo."""

import collections
import datetime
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
_POINT_TO_POINT = ("send", "recv")
_TAG = 1


class ProcessGroupNCCL(native.Communicator):
    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self._timeout = is_high_priority_stream, c10d.default_pg_timeout

    def __init__(self, store: dist.Store, rank: int, size: int, options: Options | None = None) -> None:
        super().__init__(rank, size, _Carrier(store, rank, size, (options or self.Options())._timeout))

    def _group_start(self) -> None: ...

    def _group_end(self) -> None: ...


class _Carrier:
    """One communicator's thread. It runs each collective once those that its stream waits for have run."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
        self._rank, self._size, self._meeting_place = rank, size, (store, rank, size, timeout)
        self._gloo, self._jobs = None, queue.SimpleQueue()
        self._name, self._count, self._sends = None, itertools.count(), []
        self._thread = threading.Thread(target=self._serve, name="simdevice-nccl", daemon=True)

    def connect(self) -> None:
        """As with NCCL, the first collective blocks the host until every rank has launched it."""
        if self._gloo is None:
            self._gloo = dist.ProcessGroupGloo(*self._meeting_place)
            self._name = int(self._gather(torch.tensor([secrets.randbits(62)], device="cpu"))[0])
            self._thread.start()

    def submit(self, ticket, kind: str, *job) -> None:
        is_collective = kind not in _POINT_TO_POINT
        if is_collective:
            launched.append((self._name, next(self._count)))
        everyone = is_collective and dist.is_initialized() and self._size == dist.get_world_size()
        self._jobs.put((next(_launches) if everyone else -1, ticket, kind, *job))

    def close(self) -> None:
        if self._thread.is_alive():
            self._jobs.put(None)
            self._thread.join()

    def abort(self) -> None:
        for peer in set(range(self._size)) - {self._rank} if self._gloo else ():
            try:  # gloo closes its connections when a receive times out
                self._gloo.recv([torch.empty(1, device="cpu")], peer, 0).wait(datetime.timedelta(milliseconds=1))
            except RuntimeError:
                continue
        self._jobs.put(None)

    @torch.inference_mode()
    def _serve(self) -> None:
        for turn, ticket, kind, outputs, inputs, op, factor, root, label in iter(self._jobs.get, None):
            try:
                native.start(ticket)
                if kind == "send":  # as if the peer had buffer enough, so that a batch of both kinds goes through
                    self._sends = [work for work in self._sends if not work.is_completed()]
                    self._sends.append(self._gloo.send([_flat(inputs[0]).clone()], root, _TAG))
                elif kind == "recv":
                    self._gloo.recv([_flat(outputs[0])], root, _TAG).wait()
                elif kind == "all_to_all":  # its sizes may differ between ranks
                    self._agree(turn, label, kind, inputs[0].dtype)
                    self._exchange(outputs, inputs)
                else:
                    self._agree(turn, label, kind, op, root, [(tensor.dtype, tensor.numel()) for tensor in inputs])
                    self._run(kind, outputs, inputs, _Op(op), factor, root)
            except Exception as error:
                native.finish(ticket, f"{label}: {error}")
            else:
                native.finish(ticket, "")
            del outputs, inputs  # or their memory would stay mapped until the next collective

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
