"""`torch.sim`: the part of `torch.cuda`'s interface that device-neutral code uses."""

import contextlib
import warnings

import torch

from simdevice.build import native

_initialized = True  # or checkpointing would not keep the device's random state
Stream, Event = torch.Stream, torch.Event
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache
memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
set_device = torch.accelerator.set_device_index


def is_available() -> bool:
    return True


is_initialized = is_bf16_supported = is_available


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return native.DEVICES


def get_device_name(device=None) -> str:
    return "simulated accelerator"


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _index(device) -> int:
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_device() if index is None or index < 0 else index


class device(torch.accelerator.device_index):
    def __init__(self, device) -> None:
        super().__init__(_index(device))


@contextlib.contextmanager
def stream(stream: torch.Stream | None):
    earlier = current_stream()
    set_stream(earlier if stream is None else stream)
    try:
        yield
    finally:
        set_stream(earlier)


def _sleep(cycles: int) -> None:
    """On CUDA it holds up the stream, to expose a missing wait. Here the race detector needs no such help."""


_syncs_before: dict[tuple[str, str], float] = {}


def set_sync_debug_mode(mode: str) -> None:
    """After "warn", the next call warns of each synchronisation in between."""
    global _syncs_before
    syncs = {key: times for key, times in native.counts().items() if key[0] == "syncs"}
    if mode != "warn":
        for (counter, label), times in syncs.items():
            for _ in range(int(times - _syncs_before.get((counter, label), 0))):
                warnings.warn(f"called a synchronizing CUDA operation: {label}", stacklevel=2)
    _syncs_before = syncs


_capturing: set[int] = set()  # by stream


@contextlib.contextmanager
def graph():
    """Marks the current stream as capturing a graph. Nothing is recorded: kernels run as ever, and nothing replays."""
    captured = current_stream().stream_id
    _capturing.add(captured)
    try:
        yield
    finally:
        _capturing.discard(captured)


def is_current_stream_capturing() -> bool:
    return bool(_capturing) and current_stream().stream_id in _capturing


def get_rng_state(device=None) -> torch.Tensor:
    return native.default_generator(_index(device)).get_state()


def set_rng_state(state: torch.Tensor, device=None) -> None:
    native.default_generator(_index(device)).set_state(state)


def manual_seed(seed: int) -> None:
    native.default_generator(current_device()).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        native.default_generator(index).manual_seed(seed)
