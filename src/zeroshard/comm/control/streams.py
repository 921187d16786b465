"""Side streams, which let background threads use an accelerator without queueing behind the training thread."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from zeroshard.hardware import is_accelerator


class SideStream:
    """On the CPU there are no streams, and each method does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device, priority=-1) if is_accelerator(device) else None

    def mark(self) -> torch.Event | None:
        """The point that the calling thread's stream has reached."""
        return None if self._stream is None else torch.accelerator.current_stream(self._device).record_event()

    @contextlib.contextmanager
    def after(self, event: torch.Event | None) -> Iterator[None]:
        """The block's work goes on this stream, and starts once `event` has passed."""
        if self._stream is None:
            yield
            return
        torch.accelerator.set_device_index(self._device)
        with self._stream:
            if event is not None:
                self._stream.wait_event(event)
            yield
