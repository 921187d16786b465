"""A Lightning strategy that shards where `DDPStrategy` would wrap."""

from __future__ import annotations

import contextlib
import inspect
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

import zeroshard
from zeroshard import Config, ZeroshardError, configfile, frameworks
from zeroshard.configfile import Arguments
from zeroshard.integrations import _extras, _models, _scaling, _settings, _strategies

_OVERRIDDEN = (
    "setup setup_environment setup_optimizers block_backward_sync optimizer_step optimizer_state on_train_start "
    "lightning_module_state_dict load_optimizer_state_dict load_checkpoint model_sharded_context teardown"
)
_HOOKS = [*(f"strategies.DDPStrategy.{name}" for name in _OVERRIDDEN.split()), "plugins.Precision.backward"]

if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    # Lightning ships twice, and neither copy accepts the other's classes. The script's own import decides.
    _standalone = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    pl = _extras.require("pytorch_lightning" if _standalone else "lightning.pytorch", "lightning", _HOOKS)

__all__ = ["ZeroStrategy"]

_SHARDED = "zeroshard"  # a key of a checkpoint whose optimizer is in a folder beside it, and that folder's suffix


class ZeroStrategy(pl.strategies.DDPStrategy):
    """`config` and `options` are those of `zeroshard.prepare`. `DDPStrategy`'s ways to start the ranks work too.

    With `sharded_checkpoints`, the optimizer's state is saved by every rank, in a folder beside the checkpoint.
    """

    strategy_name = "zeroshard"

    def __init__(
        self,
        config: _settings.Source | Mapping[str, Any] = None,
        *,
        sharded_checkpoints: bool = False,
        broadcast_buffers: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**_strategies.take_ddp_options(options))
        self.zero = self._stated = _strategies.stated(config, options)
        self._sharded_checkpoints = sharded_checkpoints
        self._broadcast_buffers = broadcast_buffers
        self._settled = False
        self._loaded_from: Any = None

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def setup_environment(self) -> None:
        super().setup_environment()
        if not self._settled:  # once: the scaler outlasts a run, as the precision plugin does
            self._settle(self._module.trainer)
            self._settled = True

    def _settle(self, trainer: pl.Trainer) -> None:
        plugin = self.precision_plugin
        clip = trainer.gradient_clip_val
        arguments = Arguments(
            # In a "true" precision the plugin casts the model, and zeroshard's fp32 leaves its dtypes alone.
            precision=_strategies.PRECISIONS.get(plugin.precision, "fp32"),
            max_grad_norm=0 if clip and trainer.gradient_clip_algorithm == "value" else clip,
            accumulation_steps=trainer.accumulate_grad_batches if trainer.accumulate_grad_batches != 1 else None,
            ranks=self.world_size,
        )
        _strategies.refuse_splitting(self._stated)
        config = _settings.settle(_settings.with_default_clipping(self._stated, 0), arguments)
        self.zero = _scaling.with_scaler(config, _strategies.scaler_settings(plugin))
        if self.zero.precision != "fp32" or self.zero.loss_scale is not None:
            if type(plugin) not in (pl.plugins.Precision, pl.plugins.MixedPrecision):
                raise ZeroshardError(
                    f"zeroshard handles {self.zero.precision} and the loss scale itself, so {type(plugin).__name__} "
                    "would be ignored. Drop it, and pass `precision` to the Trainer."
                )
            self.precision_plugin = MixedPrecision(self.zero, self.root_device)
        self._set_accumulation(self.zero.file and self.zero.file.accumulation_steps)

    def _set_accumulation(self, steps: Any) -> None:
        if not steps or steps == self._module.trainer.accumulate_grad_batches:
            return
        if not self._module.automatic_optimization:
            raise ZeroshardError(
                f"The config file accumulates {steps} batches, but in manual optimization training_step decides when "
                "to step. Remove the file's batch sizes and gradient_accumulation_steps."
            )
        self._module.trainer.accumulate_grad_batches = steps

    def on_train_start(self) -> None:
        if self.zero.file is not None:  # only now is there a loader
            size = getattr(self._module.trainer.train_dataloader, "batch_size", None)
            file = self.zero.file.fill(Arguments(micro_batch_size=size, ranks=self.world_size))
            self._set_accumulation(file.accumulation_steps)

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Around `configure_model`."""
        builds = self.zero.stage == 3 and not frameworks.is_prepared(self._module)
        config = _models.on_device(self.zero, self.root_device)
        with zeroshard.sharded_init(config) if builds else contextlib.nullcontext():
            yield

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module = self._module
        fitting = trainer.state.fn == "fit"
        if not frameworks.is_prepared(module):
            if fitting and self._layer_sync:
                self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
            if self.zero.device is None and not any(param.is_meta for param in module.parameters()):
                self.model_to_device()
        _models.prepare_once(module, None, _models.on_device(self.zero, self.root_device))
        if fitting:
            self.setup_optimizers(trainer)
        elif _strategies.shares_buffers(self.zero, True):  # as DDPStrategy does, whatever `broadcast_buffers` says
            frameworks.share_buffers(module)
        self.setup_precision_plugin()

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        file = self.zero.file
        with warnings.catch_warnings():
            if file is not None and file.has_optimizer:
                warnings.filterwarnings("ignore", message=r".*configure_optimizers` returned `None`")
            super().setup_optimizers(trainer)
        own = [optimizer for optimizer in self.optimizers if _models.parameters_of(optimizer)]
        for optimizer in own:
            frameworks.adopt(optimizer)  # the module may have built it in its constructor
        if file is None:
            return
        if not own and file.has_optimizer:
            self.optimizers = [file.build_optimizer([p for p in self._module.parameters() if p.requires_grad])]
        if "scheduler.total_num_steps" in file.auto and not self.lr_scheduler_configs:
            file = file.suggest(Arguments(total_steps=int(trainer.estimated_stepping_batches)))
        for optimizer in filter(_models.parameters_of, self.optimizers):
            configfile.follow(file, optimizer, compare=bool(own))

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._share_buffers()
        if not self._module.automatic_optimization:  # it steps, so its weights cannot be gathered for the whole call
            return super().training_step(*args, **kwargs)
        return self._as_forward(super().training_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._share_buffers()
        return self._as_forward(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward(super().predict_step, *args, **kwargs)

    def _share_buffers(self) -> None:
        if self._module.trainer.state.fn == "fit" and _strategies.shares_buffers(self.zero, self._broadcast_buffers):
            frameworks.SharedBuffers.of(self._module).before_forward()

    def _as_forward(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a step as the module's forward pass, as DDP does, so that its weights are gathered ahead of time."""
        attributes = vars(self._module)
        earlier = {"forward": attributes["forward"]} if "forward" in attributes else {}

        def restore() -> None:
            attributes.pop("forward", None)
            attributes.update(earlier)

        def forward(*args: Any, **kwargs: Any) -> Any:
            restore()
            return step(*args, **kwargs)

        attributes["forward"] = forward
        try:
            with self.precision_plugin.forward_context():  # or the module would, and then widen the step's result
                return self._module(*args, **kwargs)
        finally:
            restore()

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with frameworks.accumulating(self._module):
            yield

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        def closure_with_zeros() -> Any:
            result = closure()
            frameworks.give_zeros_to_the_unused(optimizer)
            return result

        chosen = closure_with_zeros if _models.follows_deepspeed(self.zero) else closure
        result = super().optimizer_step(optimizer, chosen, *args, **kwargs)
        self._log_reports()
        return result

    def _log_reports(self) -> None:
        trainer: Any = self._module.trainer
        is_due = trainer.log_every_n_steps and (trainer.global_step + 1) % trainer.log_every_n_steps == 0
        if is_due and (numbers := frameworks.breakdown_numbers(self._module)):
            for logger in trainer.loggers:
                logger.log_metrics(numbers, trainer.global_step)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return frameworks.checkpoint_state(self._module, self.is_global_zero)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return super().optimizer_state(optimizer) if self.is_global_zero and not self._sharded_checkpoints else {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._sharded_checkpoints and "optimizer_states" in checkpoint:
            if "://" in str(filepath):
                raise ZeroshardError(f"sharded_checkpoints cannot write to {filepath}. Use a folder, or turn it off.")
            folder = _shards(self.broadcast(str(filepath)))
            folder.parent.mkdir(parents=True, exist_ok=True)
            zeroshard.save(folder, self._module, self.optimizers)
            # Without the key, another strategy refuses to resume, where empty states would confuse it.
            checkpoint = {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
            checkpoint[_SHARDED] = True
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        if self.is_global_zero and self._sharded_checkpoints and _shards(filepath).is_dir():
            shutil.rmtree(_shards(filepath))

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        if checkpoint.get(_SHARDED):
            checkpoint["optimizer_states"] = []
            self._loaded_from = os.path.realpath(checkpoint_path)
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if checkpoint.get(_SHARDED):
            zeroshard.load(_shards(self._loaded_from), self._module, self.optimizers, random_state=False)
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """Lightning would move the model and the optimizer to the CPU. They stay sharded, where they are."""
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            if part is not None:
                part.teardown()


class MixedPrecision(pl.plugins.Precision):
    """Autocast and zeroshard's loss scale. Named as Lightning's, since a checkpoint files the scale by class."""

    def __init__(self, config: Config, device: torch.device) -> None:
        names: dict[str, Any] = {ours or "fp32": name for name, ours in _strategies.PRECISIONS.items()}
        self.precision = names[config.precision]
        self.scaler = _scaling.ScalerView.of(config)
        self._scaled = config.loss_scale is not None
        self._device = device.type
        self._dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(config.precision)

    def forward_context(self) -> Any:
        if self._dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device, self._dtype, cache_enabled=False)

    def backward(self, tensor: torch.Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        if not self._scaled:
            return super().backward(tensor, model, optimizer, *args, **kwargs)
        if pl.utilities.model_helpers.is_overridden("backward", model):
            raise ZeroshardError(
                f"{type(model).__name__}.backward would bypass the loss scale. Remove it, or train in bf16."
            )
        keywords = inspect.signature(tensor.backward).bind(*args, **kwargs).arguments
        return _scaling.backward(model.trainer.optimizers, tensor, **keywords)

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler:
            self.scaler.load_state_dict(state_dict)


def _shards(checkpoint: Any) -> Path:
    return Path(f"{checkpoint}.{_SHARDED}")
