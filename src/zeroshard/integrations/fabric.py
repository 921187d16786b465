"""A Lightning Fabric strategy that shards where `DDPStrategy` would wrap."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import ZeroshardError, configfile, frameworks
from zeroshard.configfile import Arguments
from zeroshard.integrations import _extras, _models, _scaling, _settings, _strategies

_OVERRIDDEN = (
    "setup_environment setup_module setup_optimizer module_init_context backward optimizer_step get_module_state_dict "
    "get_optimizer_state save_checkpoint"
)
_extras.require("lightning.fabric", "lightning", [f"strategies.DDPStrategy.{name}" for name in _OVERRIDDEN.split()])

from lightning.fabric.plugins import MixedPrecision, Precision  # noqa: E402
from lightning.fabric.strategies import DDPStrategy  # noqa: E402

__all__ = ["ZeroStrategy"]


class ZeroStrategy(DDPStrategy):
    """`config` and `options` are those of `zeroshard.prepare`. `DDPStrategy`'s ways to start the ranks work too."""

    def __init__(
        self, config: _settings.Source | Mapping[str, Any] = None, *, broadcast_buffers: bool = True, **options: Any
    ) -> None:
        super().__init__(**_strategies.take_ddp_options(options))
        self.zero = _strategies.stated(config, options)
        self._broadcast_buffers = broadcast_buffers
        self._backward_sync_control = self  # type: ignore[assignment]
        self._models: list[weakref.ref[nn.Module]] = []
        self._is_saving = False

    def setup_environment(self) -> None:
        super().setup_environment()
        plugin = self.precision
        arguments = Arguments(precision=_strategies.PRECISIONS.get(plugin.precision, "fp32"), ranks=self.world_size)
        _strategies.refuse_splitting(self.zero)
        config = _settings.settle(self.zero, arguments)
        self.zero = _scaling.with_scaler(config, _strategies.scaler_settings(plugin))
        if self.zero.precision != "fp32" and type(plugin) not in (Precision, MixedPrecision):
            raise ZeroshardError(
                f"zeroshard handles {self.zero.precision} and the loss scale itself, so {type(plugin).__name__} would "
                "be ignored. Drop it, and pass `precision` to Fabric."
            )
        if isinstance(plugin, MixedPrecision):
            plugin.scaler = None

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """For `fabric.init_module()`."""
        config = _models.on_device(self.zero, self.root_device)
        with zeroshard.sharded_init(config) if config.stage == 3 else contextlib.nullcontext():  # noqa: SIM117
            with super().module_init_context(empty_init):
                yield

    def setup_module(self, module: nn.Module) -> Any:
        _models.prepare_once(module, None, _models.on_device(self.zero, self.root_device))
        if _strategies.shares_buffers(self.zero, self._broadcast_buffers):
            frameworks.share_buffers_at_each_call(module)
        self._models.append(weakref.ref(module))
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        frameworks.adopt(optimizer)
        if self.zero.file is not None:
            configfile.follow(self.zero.file, optimizer)
        return optimizer

    def _prepared(self) -> list[nn.Module]:
        models = (reference() for reference in self._models)
        return [model for model in models if model is not None and frameworks.is_prepared(model)]

    def backward(self, tensor: torch.Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        optimizers = [each for model in self._prepared() for each in frameworks.optimizers_of(model)]
        _scaling.backward(optimizers, tensor, **inspect.signature(tensor.backward).bind(*args, **kwargs).arguments)

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[Any]:
        return frameworks.accumulating(module) if enabled else contextlib.nullcontext()

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if _models.follows_deepspeed(self.zero):
            frameworks.give_zeros_to_the_unused(optimizer)
        return super().optimizer_step(optimizer, **kwargs)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Fabric's own single file. Only the rank that writes it gathers anything."""
        self._is_saving = True
        try:
            super().save_checkpoint(*args, **kwargs)
        finally:
            self._is_saving = False

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return frameworks.checkpoint_state(module, writes=self.is_global_zero or not self._is_saving)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict() if self.is_global_zero or not self._is_saving else {}
