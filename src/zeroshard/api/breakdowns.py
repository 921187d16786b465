"""A config file's `wall_clock_breakdown` and `memory_breakdown`: the first rank prints our reports as it trains."""

from __future__ import annotations

import itertools
import sys
import weakref

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from zeroshard.api.report import memory_report
from zeroshard.api.step_reports import step_report
from zeroshard.engine.engine import engine_of

SETTINGS = ("step_reports", "memory_reports", "steps_per_report")


def print_if_asked(model: nn.Module) -> None:
    """After the first step, and then after every `steps_per_print` steps, until the model is released or dropped."""
    engine = engine_of(model, "prepare")
    file = engine.config.file
    if file is None or engine.context.session.world_ranks[engine.context.session.rank] != 0:
        return
    reports = [report for name, report in zip(SETTINGS, (step_report, memory_report), strict=False) if file.value(name)]
    if not reports:
        return
    interval = file.value("steps_per_report") or 1
    steps = itertools.count(1)
    reference = weakref.ref(engine)

    def after_step(optimizer: Optimizer, *_: object) -> None:
        stepped = reference()
        if stepped is not None and optimizer in stepped.optimizers:
            step = next(steps)
            for report in reports if step == 1 or step % interval == 0 else ():
                print(f"zeroshard: after step {step}\n{report(stepped.model)}", file=sys.stderr, flush=True)

    handle = engine.undo.enter_context(register_optimizer_step_post_hook(after_step))
    weakref.finalize(engine, handle.remove)
