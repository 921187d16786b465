"""ZeRO training for PyTorch that changes neither your loop nor your results."""

# ruff: noqa: E402

from zeroshard.process.platform import refuse_unsupported

refuse_unsupported()  # before an import fails for the same cause, with a message that does not name it

from zeroshard.api.building import sharded_init
from zeroshard.api.offloading import offloaded
from zeroshard.api.preparing import prepare
from zeroshard.api.report import memory_report
from zeroshard.api.step_reports import step_report
from zeroshard.api.streaming import stream_weights
from zeroshard.api.unsharding import gathered, release
from zeroshard.checkpoint.exporting import export
from zeroshard.checkpoint.loading import load
from zeroshard.checkpoint.saving import save
from zeroshard.config import Config
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.optim.adam import HybridAdam
from zeroshard.process.stopping import StopSignal
from zeroshard.scaler import DynamicGradScaler

__version__ = "0.1.0"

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
    "offloaded",
    "prepare",
    "release",
    "save",
    "sharded_init",
    "step_report",
    "stream_weights",
]
