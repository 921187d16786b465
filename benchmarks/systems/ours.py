"""zeroshard, with no option but the stage, the precision, the workload's offload and what a system's name says."""

from contextlib import nullcontext

from torch import nn

import zeroshard
from benchmarks.systems.loop import Setting, Step, adamw, ordinary_loop


def set_up(model: nn.Module, setting: Setting, *, stage: int, **options: bool) -> Step:
    config = zeroshard.Config(
        stage=stage,
        precision=setting.precision,
        device=setting.device,
        offload_optimizer="cpu" if setting.offload else None,
        offload_params="cpu" if setting.offload else None,
        **options,
    )
    model, optimizer = zeroshard.prepare(model, adamw(model, setting), config)
    return ordinary_loop(model, optimizer, model.no_sync if setting.no_sync else nullcontext)
