"""What this machine computes on, and in which dtypes."""

import functools
import os

import torch


def local_device() -> torch.device:
    """This rank's accelerator, or the CPU where there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # torch.distributed cannot move MPS tensors
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())


def is_accelerator(device: torch.device) -> bool:
    """Whether the device has streams, and must be made the current one."""
    return device.type not in ("cpu", "meta", "mps")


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
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN also claims bf16 where it only emulates it with AVX-512.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated
