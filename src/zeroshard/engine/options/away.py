"""For `offloaded`: takes one model's state off its accelerator for a while. See Note [Away]."""

# Note [Away]
# Each buffer on the device changes places with a twin in pinned memory, which is kept for the next time. Reads, saves
# and all-gathers work with a shard on any tier, so they go on, and so does a pass without gradients at stage 3.
#
# What can be made again is dropped: cleared gradients, the device's copy of offloaded masters, and the resident buffers
# of stages 0 to 2, which an all-gather brings back. Under compress_traffic those differ from the masters, so each rank
# keeps its part. Masters that have not changed since the last time, as a frozen model's have not, are not copied again.
#
# Nothing may change meanwhile. So the run afterwards is the one that never paused.

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket, BucketWatcher
from zeroshard.engine.engine import Engine
from zeroshard.engine.extensions import Extension
from zeroshard.errors import ZeroshardError
from zeroshard.memory import pinned
from zeroshard.memory.buffer import HOST, Buffer, Tier
from zeroshard.memory.compact import CompactBuffer
from zeroshard.process import streams
from zeroshard.tensor.sharded import ShardedTensor

Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # to copy the second into the first


class Away(Extension, BucketWatcher):
    """One model's, from its first `offloaded` on. Every rank leaves and comes back within a mutation."""

    def __init__(self, engine: Engine) -> None:
        self.is_away = False
        self.depth = 0  # of `offloaded` blocks
        self._engine = engine
        self._context = engine.context
        self._stream = streams.SideStream(engine.context.device)
        self._twins: weakref.WeakKeyDictionary[Buffer | Bucket, torch.Tensor] = weakref.WeakKeyDictionary()
        self._copied_at: dict[Buffer, int] = {}  # for masters: their bucket's count of edits

        # While it is away
        self._moved: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._dropped: list[Bucket] = []  # whose resident buffers have gone
        self._local_grads: list[weakref.ref[torch.Tensor]] = []

    @classmethod
    def of(cls, engine: Engine) -> Away:
        return engine.extensions.only(cls, lambda: cls(engine))

    # Refusing

    def before_forward(self, module: nn.Module) -> None:
        if self.is_away and torch.is_grad_enabled() and any(p.param.requires_grad for p in self._engine.param_states):
            self._refuse("A forward pass with gradients")
        if self._dropped:
            self._refuse("Below stage 3, a forward pass")

    def on_first_gradient(self, begins_pass: bool) -> None:
        if self.is_away:
            self._refuse("A backward pass")

    def before_step(self, optimizer: Optimizer) -> None:
        if self.is_away:
            self._refuse("optimizer.step()")

    def before_edit(self, bucket: Bucket) -> None:
        self._refuse("A change to the weights")

    def _refuse(self, what: str) -> NoReturn:
        raise ZeroshardError(
            f"{what} cannot run while the {type(self._engine.model).__name__} is offloaded. Do that after the block of "
            "zeroshard.offloaded(), or after reload_states()."
        )

    # Leaving

    def host_bytes_wanted(self, frees_gradients: bool, keeps_resident: bool) -> int:
        """Return what `leave` would take of the host's memory, beyond what it has."""
        sizes = self._to_copy(frees_gradients, keeps_resident)
        new = sum(numel * dtype.itemsize for key, (numel, dtype) in sizes.items() if key not in self._twins)
        return new + sum(grad.nbytes for grad in self._own_gradients())

    def allocate_twins(self, frees_gradients: bool, keeps_resident: bool) -> None:
        for key, (numel, dtype) in self._to_copy(frees_gradients, keeps_resident).items():
            if key in self._twins:
                continue
            if self._context.tiers.pin:
                self._twins[key] = pinned.empty(numel, dtype, self._context.device)
            else:
                self._twins[key] = torch.empty(numel, dtype=dtype, device=HOST)

    def _to_copy(self, frees_gradients: bool, keeps_resident: bool) -> dict[Buffer | Bucket, tuple[int, torch.dtype]]:
        """List the buffers that move, and the buckets that keep their part of a resident buffer."""
        if self._context.on_host:
            return {}
        buckets = self._engine.buckets
        left_out = {bucket.copies.device_buffer for bucket in buckets if bucket.copies is not None}
        if frees_gradients:
            left_out.update(each for bucket in buckets for each in _plain_buffers(bucket.grad_buffer))
        sizes: dict[Buffer | Bucket, tuple[int, torch.dtype]] = {
            buffer: (buffer.numel, buffer.dtype)
            for buffer in list(self._context.tiers.buffers)
            if buffer.is_on_accelerator()
            and buffer not in left_out
            and not (keeps_resident and buffer.aliases_unsharded)
        }
        for bucket in () if keeps_resident else buckets:
            if bucket.resident and bucket.is_compressed:
                sizes[bucket] = bucket.shard_numel, bucket.compute_dtype
        return sizes

    def _own_gradients(self) -> Iterator[torch.Tensor]:
        """Those on the device that passes under no_sync() have left."""
        with _compat.no_torch_function():
            grads = [_compat.grad_of(p.param) for p in self._engine.param_states]
        for grad in grads:
            own = grad._sharded_storage.unsynced if isinstance(grad, ShardedTensor) else grad
            if type(own) is torch.Tensor and not own.is_cpu and own.layout == torch.strided:
                yield own

    def leave(self, frees_gradients: bool, keeps_resident: bool) -> None:
        """It blocks until the state is on the host. With `keeps_resident`, the weights of stages 0 to 2 stay."""
        engine = self._engine
        self.is_away = True
        engine.scheduler.reshard_all()
        for let_go in engine.extensions.let_go:
            let_go()
        self._context.session.finish_abandoned()
        for bucket in engine.buckets:
            bucket.watchers += (self,)
        if self._context.on_host:
            return

        moving = self._to_copy(frees_gradients, keeps_resident)
        edits = {buffer: bucket.edits for bucket in engine.buckets for buffer in _masters(bucket)}
        pairs: Pairs = []
        for key in moving:
            if isinstance(key, Bucket):
                pairs.append((self._twins[key], key.unshard()[slice(*key.master.span)]))
            elif key not in edits or self._copied_at.get(key) != edits[key]:
                pairs.append((self._twins[key], key.load(0, key.numel)))
        self._copy(pairs)
        self._copied_at = {buffer: edits[buffer] for buffer in edits if buffer in moving}

        for key in moving:
            if isinstance(key, Buffer):
                key.swap(self._twins[key], Tier.HOST)
                self._moved.add(key)
        for grad in self._own_gradients():
            grad.data = grad.to(HOST)
            self._local_grads.append(weakref.ref(grad))
        for bucket in engine.buckets:
            if bucket.copies is not None and bucket.copies.device_buffer is not None:
                bucket.copies.device_buffer.free()
                bucket.master.cast = bucket.copies.to_send
            if frees_gradients and bucket.grad_buffer.is_on_accelerator():
                bucket.grad_buffer.free()
            if bucket.resident and not keeps_resident:
                bucket.unshard()
                engine.forward.views[bucket].unbind(for_good=True)
                bucket.unsharded = None
                self._dropped.append(bucket)

    def _copy(self, pairs: Pairs) -> None:
        with self._stream.after(self._stream.mark_current()):
            for into, values in pairs:
                into.copy_(values, non_blocking=True)
        streams.block_for(self._stream.end())

    # Coming back

    @contextlib.contextmanager
    def coming_back(self) -> Iterator[None]:
        """Take all the device's memory that the state needs. If the block then raises nothing, move the state there."""
        self._engine.scheduler.cache.release()
        device = self._context.device
        with torch.inference_mode(False):
            resident = {
                each: torch.empty(each.numel, dtype=each.compute_dtype, device=device) for each in self._dropped
            }
            places = {each.master_buffer: resident[each][slice(*each.master.span)] for each in resident}
            targets = {
                buffer: places[buffer] if buffer.aliases_unsharded else torch.empty_like(buffer.tensor, device=device)
                for buffer in list(self._moved)
                if buffer.tensor is not None
            }
            copies = [each.copies for each in self._engine.buckets if each.copies and each.copies.device_buffer]
            uploads = [(torch.empty_like(each.on_host, device=device), each.on_host) for each in copies]
            grads = [(grad, grad.to(device)) for each in self._local_grads if (grad := each()) is not None]
        yield

        self._copy([*((target, self._twins[buffer]) for buffer, target in targets.items()), *uploads])
        for buffer, target in targets.items():
            buffer.swap(target, Tier.DEVICE)
        for grad, values in grads:
            grad.data = values
        for each, (target, _) in zip(copies, uploads, strict=True):
            assert each.device_buffer is not None
            each.device_buffer.swap(target, Tier.DEVICE)
        for bucket in self._engine.buckets:
            bucket.unwatch(self)
            if bucket.copies is not None:
                bucket.master.cast = bucket.copies.to_send
        for bucket, unsharded in resident.items():
            bucket.refill(unsharded, self._twins.get(bucket))
        self.is_away = False
        self._moved.clear()
        self._dropped = []
        self._local_grads = []


def _plain_buffers(buffer: Buffer | CompactBuffer) -> list[Buffer]:
    return [buffer.records, buffer.residues] if isinstance(buffer, CompactBuffer) else [buffer]


def _masters(bucket: Bucket) -> list[Buffer]:
    return [*_plain_buffers(bucket.master_buffer), *_plain_buffers(bucket.to_gather.buffer)]
