"""`deepspeed.runtime`."""

from zeroshard.integrations.deepspeed import _absent, engine, utils, zero
from zeroshard.integrations.deepspeed.runtime import lr_schedules

__all__ = ["engine", "lr_schedules", "utils", "zero"]
__getattr__ = _absent.module_getattr(__name__)
