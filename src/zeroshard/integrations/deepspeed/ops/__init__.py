"""`deepspeed.ops`."""

from zeroshard.integrations.deepspeed import _absent
from zeroshard.integrations.deepspeed.ops import adam

__all__ = ["adam"]
__getattr__ = _absent.module_getattr(__name__)
