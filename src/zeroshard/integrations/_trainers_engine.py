"""`trainer.deepspeed`, by which scripts save. The Trainer's own loop trains, so it has none of the engine's."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist
from torch import nn

from zeroshard.integrations import _accelerate_optimizers, _wrapping
from zeroshard.integrations.deepspeed._checkpoints import Checkpoints


class TrainersEngine(Checkpoints, _wrapping.Replicated):
    """The wrapper of a Trainer's model, if the job has a DeepSpeed config."""

    def __init__(self, module: nn.Module, trainer: Any) -> None:
        super().__init__(module, broadcast_buffers=False)
        self._trainer = weakref.proxy(trainer)
        self.zero = trainer.zero
        self.global_rank = dist.get_rank()

    @property
    def basic_optimizer(self) -> Any:  # type: ignore[override]
        return self._trainer.optimizer and _accelerate_optimizers.inner(self._trainer.optimizer)

    @property
    def lr_scheduler(self) -> Any:  # type: ignore[override]
        return self._trainer.lr_scheduler

    @property
    def global_steps(self) -> int:  # type: ignore[override]
        return self._trainer.state.global_step

    def counts(self) -> dict[str, int]:
        return {"global_steps": self.global_steps}

    def load_counts(self, saved: dict[str, Any]) -> None:
        """The Trainer keeps its own."""

    def zero_optimization_stage(self) -> int:
        return self.zero.stage

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trainer": None}
