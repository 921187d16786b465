"""Side streams, on which an accelerator copies and communicates while it computes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from zeroshard.errors import ZeroshardError
from zeroshard.process.hardware import is_accelerator


class SideStream:
    """On the CPU there are no streams, and each method does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device, priority=-1) if is_accelerator(device) else None
        self._index = 0 if self._stream is None else self._stream.device_index  # cheaper to pass than a device

    def mark_current(self) -> torch.Event | None:
        """Return the point that the calling thread's current stream has reached. That is mostly the compute stream."""
        return None if self._stream is None else torch.accelerator.current_stream(self._index).record_event()

    def end(self) -> torch.Event | None:
        """Return the point that this stream has reached."""
        return None if self._stream is None else self._stream.record_event()

    @contextlib.contextmanager
    def after(self, event: torch.Event | None) -> Iterator[None]:
        """Put the block's work on this stream, to start once `event` has passed."""
        if self._stream is None:
            yield
            return
        torch.accelerator.set_device_index(self._index)
        with self._stream:
            if event is not None:
                self._stream.wait_event(event)
            yield


def current(device: torch.device) -> torch.Stream | None:
    """Return the calling thread's current stream on an accelerator."""
    return torch.accelerator.current_stream(device.index) if is_accelerator(device) else None


def empty_apart(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return an accelerator's memory for the current stream, out of none of the blocks that are cached for that.

    The allocator keeps blocks by stream. A tensor that lasts would cut up a cached one, such as the logits', for good.
    """
    user = torch.accelerator.current_stream(device.index)
    with _unused_stream(user.device) as stream:
        tensor = torch.empty(numel, dtype=dtype, device=device)
    user.wait_stream(stream)  # torch gives out its streams in turn, so others may have this one too
    tensor.record_stream(user)
    return tensor


@functools.cache
def _unused_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def join(event: torch.Event | None) -> None:
    """Make the current stream wait for the event. The host goes on."""
    if event is not None:
        torch.accelerator.current_stream(event.device.index).wait_event(event)


def block_for(event: torch.Event | None) -> None:
    """Make the host wait for the event, if it has not passed yet."""
    if event is not None and not event.query():
        event.synchronize()


def refuse_graph_capture(device: torch.device, operation: str) -> None:
    """Raise within a CUDA graph's capture. A replay would skip the ranks' agreement, and freeze Adam's step count."""
    if not is_accelerator(device):
        return
    is_capturing = getattr(torch.get_device_module(device.type), "is_current_stream_capturing", None)
    if is_capturing is not None and is_capturing():
        raise ZeroshardError(
            f"A CUDA graph cannot capture {operation} of a prepared model: a replay would skip the work that keeps the "
            "ranks together. Run it outside torch.cuda.graph(), and use torch.compile on the model's blocks instead."
        )
