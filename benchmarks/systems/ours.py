"""zeroshard, with no option but the stage and the precision."""

from contextlib import nullcontext

from torch import nn

import zeroshard
from benchmarks.systems.loop import Setting, Step, adamw, ordinary_loop


def set_up(model: nn.Module, setting: Setting, *, stage: int) -> Step:
    model, optimizer = zeroshard.prepare(model, adamw(model), stage=stage, precision=setting.precision)
    return ordinary_loop(model, optimizer, model.no_sync if setting.no_sync else nullcontext)
