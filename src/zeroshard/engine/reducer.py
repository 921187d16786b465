"""Averages one model's gradients over the ranks while backward runs. See Note [Plans]."""

# Note [Plans]
# Ranks reduce buckets in an order that they agreed on at the end of the previous pass: the plan. A rank sends a bucket
# once the gradients that it expects are there, or once later buckets pile up behind it, with zeros for what is missing.
# When backward ends it sends the rest of the plan and meets the others. They then reduce, in a second round, whatever
# any rank still holds, and make the next plan. So any rank may use any parameters in any order, and a loop that repeats
# itself has no second round.

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch

from zeroshard import _compat
from zeroshard._compat import grad_of
from zeroshard.comm.session import Pending, if_alike
from zeroshard.comm.transport import Flat
from zeroshard.engine import rows
from zeroshard.engine.slot import Slot
from zeroshard.engine.summing import Packing, Sum
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.backing import Home
from zeroshard.tensor.sharded import ShardedTensor, flatten_like, whole

BACKWARD = "backward"
_IDLE_PASSES = 4  # a bucket that no rank has used for so long leaves the plan
_DIGITS = bytes.maketrans(b"\0\1", b"01")
Report = dict[str, Any]


class _Track:
    """One bucket: what earlier passes taught, and where it stands in this one."""

    def __init__(self, index: int, packing: Packing) -> None:
        self.index, self.packing, self.bucket, self.slots = index, packing, packing.bucket, packing.slots
        self.expected = sum(slot.param.requires_grad for slot in self.slots)
        self.learned = False
        self.turn = -float(index)
        self.idle = _IDLE_PASSES - 1 if self.expected else _IDLE_PASSES
        self.wide = False  # whether it travels in the master's dtype
        self.reset()

    def reset(self) -> None:
        self.held: dict[Slot, Flat] = {}
        self.arrived = self.last_arrival = 0
        self.saw_wide = self.sent = False

    @property
    def ready(self) -> bool:
        return self.arrived >= self.expected


class Reducer:
    def __init__(self, home: Home, packings: Sequence[Packing], overlap: bool) -> None:
        self.home, self._overlap, self._serial = home, overlap, home.session.serial()
        self._tracks = [_Track(index, packing) for index, packing in enumerate(packings)]
        self._track_of = [track for track in self._tracks for _ in track.slots]
        self._slots = [slot for track in self._tracks for slot in track.slots]
        self._pile = 2 * sum(sorted((track.bucket.nbytes for track in self._tracks), reverse=True)[1:2])
        self._replan()
        self.begin(1.0)

    def _replan(self) -> None:
        self._plan = sorted((t for t in self._tracks if t.idle < _IDLE_PASSES), key=lambda track: track.turn)

    def begin(self, scale: float) -> None:
        self._scale, self._cursor, self._clock, self._waiting_bytes = scale, 0, 0, 0
        self._used = bytearray(len(self._slots))  # a flag for each slot
        self._in_flight: collections.deque[Pending] = collections.deque()
        self._patient, self._differentiable = True, False
        self._squares = torch.zeros(len(self._slots), dtype=torch.float64, device=self.home.device)
        for track in self._tracks:
            track.reset()

    def arrive(self, slot: Slot, grad: torch.Tensor | None) -> None:
        track = self._track_of[slot.index]
        if grad is not None:
            self._differentiable |= grad.requires_grad
            as_rows = grad.is_sparse and grad.sparse_dim() == 1 and grad.dtype == slot.usual_dtype and rows.suits(slot)
            self._hold(track, slot, rows.Rows(slot, grad) if as_rows else _flat(slot, grad))
        elif track.bucket.replayed:
            return  # each reentrant checkpoint reports all that it did not use, and another may yet use it
        self._clock += 1
        track.arrived, track.last_arrival = track.arrived + 1, self._clock
        if track.arrived == track.expected and not track.sent and track.idle < _IDLE_PASSES:
            self._waiting_bytes += track.bucket.nbytes
            while self._cursor < len(self._plan) and (
                self._plan[self._cursor].ready or self._waiting_bytes > self._pile
            ):
                self._send_next()

    def keep_local(self, slot: Slot, grad: torch.Tensor, scale: float) -> None:
        """Under no_sync: add to this rank's own gradient, in the master's dtype."""
        param = slot.param
        earlier = grad_of(param)
        if type(earlier) is torch.Tensor and type(grad) is torch.Tensor:
            earlier.add_(grad, alpha=1 / scale)
            return
        flat = _flat(slot, grad)
        if slot.owns(earlier):
            backing = earlier._backing
            if backing.unsynced is None:
                backing.unsynced = torch.zeros_like(flat, dtype=slot.bucket.dtype)
            backing.unsynced.add_(flat, alpha=1 / scale)
        elif earlier is None:
            flat = flat.to(slot.bucket.dtype, copy=True)
            param.grad = (flat if scale == 1 else flat.div_(scale)).as_strided(slot.shape, slot.stride).data
        else:
            if isinstance(param.grad, ShardedTensor):
                param.grad = whole(param.grad)
            param.grad.add_(flat.as_strided(slot.shape, slot.stride), alpha=1 / scale)

    def _hold(self, track: _Track, slot: Slot, flat: Flat, alpha: float = 1.0) -> None:
        if slot in track.held:
            flat = torch.add(track.held[slot][:], flat[:], alpha=alpha)
        elif alpha != 1:
            flat = flat[:] * alpha
        track.held[slot] = flat
        track.saw_wide |= flat.dtype != track.bucket.compute
        self._used[slot.index] = True

    def _take_local(self, track: _Track) -> None:
        """A gradient that is this rank's own, from no_sync or from the user, is averaged with the rest."""
        for slot in track.slots:
            grad = grad_of(slot.param)
            if grad is None:
                continue
            if not slot.owns(grad):
                self._hold(track, slot, _flat(slot, grad), self._scale)
                slot.param.grad = None
            elif grad._backing.unsynced is not None:
                self._hold(track, slot, grad._backing.unsynced, self._scale)
                grad._backing.unsynced = None

    def _send_next(self) -> None:
        track = self._plan[self._cursor]
        self._cursor += 1
        if track.ready:
            self._waiting_bytes -= track.bucket.nbytes
        self._take_local(track)
        self._send(track)
        # Waiting bounds the memory in flight. But a rank that never gets here must not be waited for.
        while self._patient and len(self._in_flight) > self._overlap:
            self._patient = self.home.session.wait_while_useful(self._in_flight[0].future, BACKWARD, self._serial)
            if self._patient:
                self._in_flight.popleft().wait(BACKWARD)

    def _send(self, track: _Track) -> None:
        bucket = track.bucket
        dtype = bucket.dtype if track.wide else bucket.compute
        grads = {slot: flat for slot, flat in track.held.items() if track.wide or flat.dtype == dtype}
        track.held = {slot: flat for slot, flat in track.held.items() if slot not in grads}
        kept = {slot for slot in track.slots if track.sent or grad_of(slot.param) is not None}
        for slot in track.slots:
            slot.grad.norm = None
            if slot not in kept and (earlier := slot.grad.holder()) is not None and earlier.private is None:
                earlier.cut_loose()  # the user still holds a gradient that was cleared
        track.sent = True
        with _compat.span("reduce", bucket.name):
            self.home.tiers.observe(in_forward=False)
            with self.home.session.failing_together(BACKWARD):
                bucket.grad_buffer.allocate()
            commit = Sum(track.packing, kept, 1 / (self.home.mesh.size * self._scale), self._squares)
            self._in_flight.append(self.home.transport.reduce(track.packing.runs(grads, dtype), bucket.length, commit))

    def flush(self) -> None:
        while self._cursor < len(self._plan):
            self._send_next()

    def report(self) -> Report:
        """What this rank brings to the meeting at the end of the pass."""
        for track in self._tracks:
            self._take_local(track)
        touched = [track for track in self._tracks if track.held or any(self._used[track.packing.span])]
        return {
            "used": _mask(self._used),
            "kept": _mask(bytes([grad_of(slot.param) is not None for slot in self._slots])),
            "buckets": {
                str(track.index): [track.last_arrival / max(1, self._clock), track.saw_wide, bool(track.held)]
                for track in touched
            },
        }

    def second_round(self, merged: Report, own: Report | None) -> None:
        """After the meeting. Without a report of its `own`, this rank's backward never reached the model."""
        self._patient = False
        if own is None:
            self.flush()
        for index, (_, wide, late) in sorted((int(key), value) for key, value in merged["buckets"].items()):
            track = self._tracks[index]
            track.wide = bool(wide)
            if late:
                self._send(track)
                while len(self._in_flight) > 1:
                    self._in_flight.popleft().wait(BACKWARD)

    def conclude(self, merged: Report, completed: bool) -> list[Slot]:
        """Wait for the sums, hand out the gradients, and learn. Returns the slots that any rank used."""
        while self._in_flight:
            self._in_flight.popleft().wait(BACKWARD)
        if not completed:
            return []
        norms = self.home.transport.total(self._squares, BACKWARD)
        used = [self._slots[index] for index, bit in enumerate(bin(int(merged["used"], 16))[:1:-1]) if bit == "1"]
        for slot in used:
            if grad_of(slot.param) is None:
                grad = _Averaged.apply(slot.param, slot) if self._differentiable else slot.new_grad()
                _compat.raw_grad.__set__(slot.param, grad)
        for track in self._tracks:
            if track.sent:
                for slot in track.slots:
                    slot.grad.norm, slot.grad.factor = norms[slot.index], 1.0
            seen = merged["buckets"].get(str(track.index))
            track.turn, track.idle = (seen[0], 0) if seen else (track.turn, track.idle + 1)
            if track.arrived:
                track.expected, track.learned = max(track.arrived, track.expected * track.learned), True
            elif seen and not track.expected:
                track.expected = 1
        self._replan()
        return used


class _Averaged(torch.autograd.Function):
    """After `backward(create_graph=True)`, a gradient that refuses to be differentiated instead of seeming constant."""

    @staticmethod
    def forward(ctx: Any, param: torch.Tensor, slot: Slot) -> torch.Tensor:
        ctx.name_ = slot.name
        return slot.new_grad()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> None:
        raise ZeroshardError(
            f"{ctx.name_}.grad is averaged over the ranks and has no graph. "
            "To differentiate gradients, take them with `torch.autograd.grad(..., create_graph=True)`."
        )


def merge_reports(ours: Report, theirs: Report) -> Report:
    buckets = dict(ours["buckets"])
    for index, values in theirs["buckets"].items():
        buckets[index] = [max(pair) for pair in zip(values, buckets.get(index, values), strict=True)]
    used = f"{int(ours['used'], 16) | int(theirs['used'], 16):x}"
    return {"used": used, "kept": if_alike(ours["kept"], theirs["kept"]), "buckets": buckets}


def _mask(flags: bytes | bytearray) -> str:
    """In hexadecimal, with the first flag as the lowest bit."""
    return f"{int(b'0' + flags.translate(_DIGITS)[::-1], 2):x}"


def _flat(slot: Slot, grad: torch.Tensor) -> torch.Tensor:
    if type(grad) is torch.Tensor and grad.dtype == slot.usual_dtype and not grad.is_sparse and grad.is_contiguous():
        return grad.view(-1)
    grad = whole(grad) if isinstance(grad, ShardedTensor) else grad.detach()
    if grad.dtype != slot.bucket.compute:
        grad = grad.to(slot.bucket.dtype)
    return flatten_like(grad.to_dense().resolve_conj(), slot.like).contiguous()
