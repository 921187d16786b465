"""`deepspeed.get_accelerator()`: the calls of it that scripts make."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from zeroshard.integrations.deepspeed import _absent
from zeroshard.process import hardware

__all__ = ["get_accelerator"]
__getattr__ = _absent.module_getattr(__name__)
_MEMORY = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


class _Accelerator:
    def __init__(self) -> None:
        self._type = hardware.local_device().type
        self._is_host = self._type == "cpu"

    def device_name(self, device_index: int | None = None) -> str:
        return self._type if device_index is None or self._is_host else f"{self._type}:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device(self) -> int:
        return 0 if self._is_host else torch.accelerator.current_device_index()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def set_device(self, device_index: int) -> None:
        if not self._is_host:
            torch.accelerator.set_device_index(device_index)

    def device_count(self) -> int:
        return max(torch.accelerator.device_count(), 1)

    def is_available(self) -> bool:
        return True

    def is_bf16_supported(self) -> bool:
        return hardware.computes_natively(hardware.local_device(), torch.bfloat16) or self._is_host

    def communication_backend_name(self) -> str:
        return dist.get_default_backend_for_device(self._type)

    def manual_seed(self, seed: int) -> None:
        (torch if self._is_host else torch.get_device_module(self._type)).manual_seed(seed)

    manual_seed_all = manual_seed

    def __getattr__(self, name: str) -> Any:
        if name not in (*_MEMORY, "synchronize", "empty_cache", "reset_peak_memory_stats"):
            _absent.refuse(f"deepspeed.get_accelerator().{name}")
        return (lambda *_: 0) if self._is_host else getattr(torch.accelerator, name)


def get_accelerator() -> _Accelerator:
    return _Accelerator()
