"""What this machine computes on, and in which dtypes."""

import functools
import os
import time

import torch

_MUCH_SLOWER = 3.0


def local_device() -> torch.device:
    """This rank's accelerator, or the CPU where there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # torch.distributed cannot move MPS tensors
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())


@functools.cache
def computes_natively(device: torch.device | str, dtype: torch.dtype) -> bool:
    """Whether matrix products in `dtype` run about as fast as in fp32, or faster."""
    device = torch.device(device)
    if dtype.itemsize >= 4:
        return True
    if device.type == "cuda":
        return dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return True
    # Feature flags differ by vendor and say nothing of the kernels that this build of torch has, so measure.
    return _product_seconds(dtype) < _MUCH_SLOWER * _product_seconds(torch.float32)


def _product_seconds(dtype: torch.dtype) -> float:
    matrix, times = torch.ones(192, 192, dtype=dtype, device="cpu"), []
    with torch.autocast("cpu", enabled=False):
        for _ in range(4):
            start = time.perf_counter()
            torch.mm(matrix, matrix)
            times.append(time.perf_counter() - start)
    return min(times)
