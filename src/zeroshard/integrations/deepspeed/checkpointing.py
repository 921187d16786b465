"""`deepspeed.checkpointing`: torch's activation checkpointing, under DeepSpeed's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from zeroshard.integrations.deepspeed import _absent

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]
__getattr__ = _absent.module_getattr(__name__)
_is_configured = False


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


non_reentrant_checkpoint = checkpoint


def configure(mpu_: Any, *args: Any, checkpoint_in_cpu: bool | None = None, **tuning: Any) -> None:
    """Without model parallelism, the other arguments only tune DeepSpeed's buffers and timers."""
    global _is_configured
    if mpu_ is not None or checkpoint_in_cpu:
        _absent.refuse(f"deepspeed.checkpointing.configure({'checkpoint_in_cpu=True' if checkpoint_in_cpu else 'mpu'})")
    _is_configured = True


def is_configured() -> bool:
    return _is_configured


def reset() -> None:
    """There are no buffers to free."""
