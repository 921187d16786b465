"""`deepspeed.runtime.lr_schedules`."""

from zeroshard.configfile.curves import LRRangeTest, OneCycle, WarmupCosineLR, WarmupDecayLR, WarmupLR
from zeroshard.integrations.deepspeed import _absent

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]
__all__ = ["VALID_LR_SCHEDULES", "LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]
__getattr__ = _absent.module_getattr(__name__)
