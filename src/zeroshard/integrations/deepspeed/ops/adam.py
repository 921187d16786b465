"""DeepSpeed's two Adam classes, with its arguments and defaults. Unlike AdamW, they decay no weight unless asked to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from zeroshard import HybridAdam
from zeroshard.integrations.deepspeed import _absent

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
__getattr__ = _absent.module_getattr(__name__)


class FusedAdam(HybridAdam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        _refuse_variants("FusedAdam", bias_correction, amsgrad)
        super().__init__(params, lr, (betas[0], betas[1]), eps, weight_decay, adam_w_mode)


class DeepSpeedCPUAdam(HybridAdam):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        _refuse_variants("DeepSpeedCPUAdam", bias_correction, amsgrad)
        super().__init__(model_params, lr, (betas[0], betas[1]), eps, weight_decay, adamw_mode)


def _refuse_variants(name: str, bias_correction: bool, amsgrad: bool) -> None:
    if amsgrad or not bias_correction:
        _absent.refuse(f"{name}({'amsgrad=True' if amsgrad else 'bias_correction=False'})")
