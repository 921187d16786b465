"""The wrapper that a framework hands out in place of DDP's."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from zeroshard import frameworks
from zeroshard.integrations._extras import AbsentError


class Replicated(DistributedDataParallel):
    """Stands where DDP's wrapper would. It is one to `isinstance`, by which scripts and libraries know to unwrap it.

    Attributes that it lacks are looked up on the model.
    """

    def __init__(self, module: nn.Module, broadcast_buffers: bool) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.training = module.training
        self.broadcast_buffers = broadcast_buffers
        self.process_group = frameworks.process_group_of(module)
        self.require_backward_grad_sync = True

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        with contextlib.suppress(AttributeError):
            return getattr(super().__getattr__("module"), name)
        raise AbsentError(
            f"The prepared model has no attribute `{name}`. It stands for DDP's wrapper, with `module` and `no_sync`, "
            "and at most for the calls of DeepSpeed's engine that save. Use the framework's own call instead."
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.broadcast_buffers:
            frameworks.SharedBuffers.of(self.module).before_forward()
        return self.module(*args, **kwargs)

    def no_sync(self) -> Any:
        return frameworks.accumulating(self.module)

    def train(self, mode: bool = True) -> Replicated:
        return nn.Module.train(self, mode)

    def join(self, *args: Any, **kwargs: Any) -> Any:
        raise AbsentError("join() needs DDP itself. Give the ranks equally many batches.")

    def register_comm_hook(self, state: object, hook: Any) -> None:
        raise AbsentError("zeroshard averages the gradients, so DDP's hook would never run. Use `compress_traffic`.")

    def _set_static_graph(self) -> None:
        """It only tunes DDP's reductions."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"process_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
