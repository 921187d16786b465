"""ZeRO training for PyTorch that changes neither your loop nor your results."""

from zeroshard.config import Config
from zeroshard.errors import ZeroshardError, ZeroshardWarning

__all__ = ["Config", "ZeroshardError", "ZeroshardWarning"]
