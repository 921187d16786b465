"""How deep a model must be to fill this machine's accelerator."""

import torch

from benchmarks.workloads import Workload
from zeroshard.memory import meter

# Of the accelerator, for weights, gradients, optimizer state and activations. The rest is for buckets in flight.
_SHARE = 0.8
# Bytes that a block keeps for backward, for each token and unit of width.
_ACTIVATIONS = 48
# Adam's 16 bytes a parameter on the host, and half as much again, since pinned memory is rounded up to powers of two.
_OFFLOADED = 24


def depth_that_fills(workload: Workload, ranks: int) -> int:
    """The most blocks with which stage 2 fits on the accelerator, and its offloaded state on the host."""
    sizes = workload.sizes
    block = workload.parameters(sizes | {"depth": 2}) - workload.parameters(sizes | {"depth": 1})
    rows, length = workload.input_shape
    training = (2 + 16 / ranks) * block + _ACTIVATIONS * rows * length * sizes["width"]
    setting_up = (4 + 2 + 4 / ranks) * block  # the whole fp32 model, beside what it is sharded into
    _, card = torch.accelerator.get_memory_info(0)
    host = meter.capacity(torch.device("cpu"))
    return max(1, int(min(_SHARE * card / max(training, setting_up), host / (_OFFLOADED * block))))
