"""`deepspeed.runtime.zero.offload_config`."""

import enum

__all__ = ["OffloadDeviceEnum", "OffloadStateTypeEnum"]

OffloadDeviceEnum = enum.StrEnum("OffloadDeviceEnum", "none cpu nvme")
OffloadStateTypeEnum = enum.StrEnum(
    "OffloadStateTypeEnum", "optim_states hp_params lp_params lp_grads contiguous_grad_buffer"
)
