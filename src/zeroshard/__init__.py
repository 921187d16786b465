"""ZeRO training for PyTorch that changes neither your loop nor your results."""

from zeroshard.building import sharded_init
from zeroshard.checkpoint.exporting import export
from zeroshard.checkpoint.loading import load
from zeroshard.checkpoint.saving import save
from zeroshard.config import Config
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.optim.adam import HybridAdam
from zeroshard.preparing import prepare
from zeroshard.report import memory_report
from zeroshard.scaler import DynamicGradScaler
from zeroshard.step_reports import step_report
from zeroshard.stopping import StopSignal
from zeroshard.unsharding import gathered, release

__all__ = [
    "Config",
    "DynamicGradScaler",
    "HybridAdam",
    "StopSignal",
    "ZeroshardError",
    "ZeroshardWarning",
    "export",
    "gathered",
    "load",
    "memory_report",
    "prepare",
    "release",
    "save",
    "sharded_init",
    "step_report",
]
