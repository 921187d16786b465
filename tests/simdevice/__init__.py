"""A simulated accelerator. Importing this makes `torch.device("sim")` the process's accelerator. See README.md."""

import collections
import contextlib
import os
from collections.abc import Iterator

import torch

TYPE = "sim"
torch.utils.rename_privateuse1_backend(TYPE)

from simdevice import kernels, module, nccl, recurrent, triton_kernels  # noqa: E402
from simdevice.build import native  # noqa: E402

# For the virtual clock: roughly an H100 in bf16, with 200 Gb/s between ranks. Seconds, and so many a second.
SPEEDS = {"flops": 4e14, "memory": 2.5e12, "host_link": 2.5e10, "network": 2.5e10, "latency": 2e-5, "kernel": 2e-6}


class Counts:
    """`lines` has, for each counter, a Counter of the operations and lines that added to it."""

    def __init__(self) -> None:
        self.lines: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
        self.seconds = 0.0  # on the virtual clock
        self.peak_bytes = 0

    def total(self, counter: str, containing: str = "") -> float:
        return sum(amount for label, amount in self.lines[counter].items() if containing in label)


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Counts what all threads launch within the block, and fills in the result when it ends."""
    counts, before, start = Counts(), native.counts(), native.seconds()
    torch.accelerator.reset_peak_memory_stats()
    yield counts
    for (counter, label), amount in native.counts().items():
        if added := amount - before.get((counter, label), 0):
            counts.lines[counter][label] = added
    counts.seconds, counts.peak_bytes = native.seconds() - start, torch.accelerator.max_memory_allocated()


def races() -> list[str]:
    """The races found since the last call."""
    return native.take_races()


def out_of_order() -> list[str]:
    """Since the last call: collectives that ranks launched in different orders across communicators. NCCL may hang."""
    return [nccl.out_of_order.pop(0) for _ in range(len(nccl.out_of_order))]


def launch_order() -> list[tuple[int, int]]:
    """Since the last call: this rank's collectives, each under a name that is the same on all of its ranks."""
    return [nccl.launched.popleft() for _ in range(len(nccl.launched))]


def local_device() -> torch.device:
    """This rank's device, which becomes the calling thread's current one."""
    module.set_device(int(os.environ.get("LOCAL_RANK", 0)) % native.DEVICES)
    return torch.device(TYPE, module.current_device())


def set_capacity(nbytes: int) -> None:
    """Beyond this, an allocation on the current device raises torch.OutOfMemoryError."""
    native.set_capacity(module.current_device(), nbytes)


def set_speeds(**speeds: float) -> None:
    for name, value in (SPEEDS | speeds).items():
        native.set_speed(name, value)


torch._register_device_module(TYPE, module)
torch.utils.generate_methods_for_privateuse1_backend()
kernels.register()
recurrent.register()
triton_kernels.register()
nccl.register(TYPE)
set_speeds()
