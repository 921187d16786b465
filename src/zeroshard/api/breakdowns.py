"""A config file's `wall_clock_breakdown` and `memory_breakdown`: which of our reports are printed and logged."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from zeroshard.api.report import MemoryReport, memory_report
from zeroshard.api.step_reports import StepReport, step_report
from zeroshard.engine.engine import Engine, engine_of, engines_in

SETTINGS = ("step_reports", "memory_reports", "steps_per_report")


def _asked_for(engine: Engine) -> dict[str, Callable[[nn.Module], StepReport | MemoryReport]]:
    file = engine.config.file
    reports: dict[str, Any] = {"step": step_report, "memory": memory_report}
    return {name: report for name, report in reports.items() if file is not None and file.value(f"{name}_reports")}


def numbers_if_asked(*modules: nn.Module) -> dict[str, float]:
    """Return this rank's reports for a framework's logger, on the first model within these that an optimizer trains."""
    trained = [engine for module in modules for engine in engines_in(module) if engine.optimizers]
    if not trained:
        return {}
    engine = min(trained, key=lambda engine: engine.serial)
    return {
        f"zeroshard/{name}/{key}": value
        for name, report in _asked_for(engine).items()
        for key, value in report(engine.model).as_dict().items()
    }


def print_if_asked(model: nn.Module) -> None:
    """Have the first rank print after the first step and every `steps_per_print`, while the model stays prepared."""
    engine = engine_of(model, "prepare")
    file = engine.config.file
    session = engine.context.session
    reports = _asked_for(engine).values()
    if file is None or not reports or session.world_ranks[session.rank] != 0:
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
