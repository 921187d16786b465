"""Holds the inputs of recomputed blocks on the host. They leave on a side stream, and come back a block ahead."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakTensorKeyDictionary

from zeroshard import _compat
from zeroshard.errors import ZeroshardError
from zeroshard.layout.sizes import format_bytes
from zeroshard.memory import meter
from zeroshard.process import streams


class Offloader:
    """One model's, for one accelerator. The host never waits for it.

    Args:
        is_optional: Whether an input for which the host has no room stays on the device. If not, that raises.
    """

    def __init__(self, device: torch.device, is_optional: bool) -> None:
        self.device = device
        self.latest: Callable[[], OffloadedInputs | None] = lambda: None
        self._is_optional = is_optional
        self._stream = streams.SideStream(device)
        self._in_flight: list[torch.Tensor] = []  # held until the compute stream has waited for their copies
        self._copied: torch.Event | None = None
        self._known = WeakTensorKeyDictionary()  # what blocks share, such as a mask: its version, and its copy
        self._pinned = 0
        self._most_pinned = 0  # torch keeps that much for later

    def copy(self, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Start to copy the second of each pair into the first. The current stream waits for the copies before."""
        self.join()
        with self._stream.after(self._stream.mark_current()):
            for into, values in pairs:
                into.copy_(values, non_blocking=True)
        self._copied = self._stream.end()
        self._in_flight = [tensor for pair in pairs for tensor in pair if not tensor.is_cpu]

    def join(self) -> None:
        streams.join(self._copied)
        self._copied = None
        self._in_flight = []

    def place_for(self, tensor: torch.Tensor, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor | None:
        """Return the host memory that will hold these values, and list the copy that it needs, if any."""
        version, reference = self._known.get(tensor, (None, lambda: None))
        if version == _compat.version_of(tensor) and (shared := reference()) is not None:
            return shared
        nbytes = 1 << (tensor.nbytes - 1).bit_length()  # as torch's allocator rounds
        if not self._has_room_for(nbytes):
            return None
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._count(nbytes)
        weakref.finalize(on_host, self._count, -nbytes).atexit = False
        self._known[tensor] = _compat.version_of(tensor), weakref.ref(on_host)
        # A clone, since the loop may edit the input in place while it is on its way.
        pairs.append((on_host, tensor.detach().clone(memory_format=torch.contiguous_format)))
        return on_host

    def _count(self, nbytes: int) -> None:
        self._pinned += nbytes
        self._most_pinned = max(self._most_pinned, self._pinned)

    def _has_room_for(self, nbytes: int) -> bool:
        if self._pinned + nbytes <= self._most_pinned or nbytes <= meter.host_room():
            return True
        if self._is_optional:
            return False
        raise ZeroshardError(
            f'recompute="offload" needs at least {format_bytes(self._pinned + nbytes)} of the host\'s memory on this '
            f'rank, and has got {format_bytes(self._pinned)}. Use a smaller batch, or recompute="auto".'
        )


class OffloadedInputs:
    """Those of one call of a block. Save them within `hooks`, and then `send` them."""

    def __init__(self, offloader: Offloader) -> None:
        self._offloader = offloader
        self._earlier = offloader.latest  # the call whose replay will follow this one's
        offloader.latest = weakref.ref(self)
        self._on_host: list[torch.Tensor] = []
        self._to_send: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._fetched: list[torch.Tensor] | None = None

    def hooks(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self._pack, operator.call)

    def _pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        if _compat.is_dtensor(tensor):
            if not tensor.is_contiguous():  # its layout would not describe the copy
                return tensor.detach
            local = self._pack(_compat.local_of(tensor))
            layout = _compat.layout_of(tensor)
            return lambda: _compat.new_dtensor(local(), layout)
        can_leave = tensor.device == self._offloader.device and tensor.layout == torch.strided
        on_host = self._offloader.place_for(tensor, self._to_send) if can_leave else None
        if on_host is None:
            return tensor.detach
        self._on_host.append(on_host)
        return functools.partial(self._unpack, len(self._on_host) - 1)

    def send(self) -> None:
        self._offloader.copy(self._to_send)
        self._to_send = []

    def _unpack(self, place: int) -> torch.Tensor:
        """Give an input back. The last also starts the next block's on their way, to arrive during this replay."""
        self._fetch()
        self._offloader.join()
        assert self._fetched is not None
        tensor = self._fetched[place]
        if place == len(self._on_host) - 1:
            self._fetched = None  # a graph that is retained must not keep them
            if (earlier := self._earlier()) is not None:
                earlier._fetch()
        return tensor

    def _fetch(self) -> None:
        if self._fetched is None:
            self._fetched = [torch.empty_like(each, device=self._offloader.device) for each in self._on_host]
            self._offloader.copy(list(zip(self._fetched, self._on_host, strict=True)))
