"""Under the drop-in, the modules that `import deepspeed` gives.

Scripts import names that they use only with some option, so a name that zeroshard lacks raises when it is used.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any, NoReturn

from zeroshard.integrations.deepspeed._absent import refuse

_OURS = "zeroshard.integrations.deepspeed"
# Which of our modules has the names of each of DeepSpeed's.
_HOMES = {
    **{name: f".{name}" for name in ("accelerator", "checkpointing", "comm", "ops", "ops.adam", "utils", "zero")},
    **{name: f".{name}" for name in ("runtime.lr_schedules", "utils.zero_to_fp32")},
    **dict.fromkeys(("ops.adam.cpu_adam", "ops.adam.fused_adam"), ".ops.adam"),
    **dict.fromkeys(("runtime.zero", "runtime.zero.partition_parameters"), ".zero"),
    **dict.fromkeys(("runtime.utils", "runtime.dataloader", "utils.logging", "utils.tensor_fragment"), ".utils"),
    **dict.fromkeys(("checkpoint.utils", "compression.helper"), ".utils"),
    **dict.fromkeys(("", "git_version_info", "launcher.runner"), ""),
    **dict.fromkeys(("checkpoint", "launcher", "runtime", "runtime.activation_checkpointing")),
    "runtime.activation_checkpointing.checkpointing": ".checkpointing",
    "runtime.zero.offload_config": ".runtime.offload_config",
    "runtime.engine": ".engine",
}


class _Absent(type):
    """As a class, it may be inherited from, named in a type hint, and asked about by isinstance()."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(cls._absent)

    def __getattr__(cls, name: str) -> Any:
        return _absent(cls._absent, name)


def _absent(owner: str, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return _Absent(name, (), {"_absent": f"{owner}.{name}"})


def fill(module: ModuleType) -> None:
    path = module.__name__.partition(".")[2]
    home = _HOMES.get(path)
    ours = None if home is None else importlib.import_module(_OURS + home)

    def find(name: str) -> Any:
        if f"{path}.{name}".lstrip(".") in _HOMES:
            return importlib.import_module(f"{module.__name__}.{name}")
        if ours is not None and name in ours.__all__:
            return getattr(ours, name)
        return _absent(module.__name__, name)

    vars(module).update(__getattr__=find, __all__=[name for name in getattr(ours, "__all__", ()) if name[0] != "_"])
