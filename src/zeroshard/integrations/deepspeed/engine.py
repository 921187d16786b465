"""DeepSpeed's engine: the calls of a training loop, with the meaning that they have there."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Container
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from zeroshard import Config, ZeroshardError, _compat, frameworks, scaler
from zeroshard.config import COMPUTE_DTYPES, fill
from zeroshard.configfile import Arguments
from zeroshard.integrations import _models, _scaling
from zeroshard.integrations.deepspeed import _absent, comm
from zeroshard.integrations.deepspeed._checkpoints import Checkpoints
from zeroshard.integrations.deepspeed.optimizer import ZeroOptimizer
from zeroshard.process import hardware

__all__ = ["DeepSpeedEngine"]
_ENGINES_PASS = -1
_divided_pass: int | None = None  # the backward pass whose loss is divided by the accumulation steps already


class DeepSpeedEngine(Checkpoints, nn.Module):
    """`initialize` makes it. Attributes that it lacks are looked up on the model."""

    def __init__(self, model: nn.Module, config: Config, optimizer: Optimizer | None) -> None:
        super().__init__()
        comm.init_distributed()
        self.module = model
        self.config: dict[str, Any] = {}
        self.collate_fn: Any = None
        self.lr_scheduler = None
        self.training_dataloader: DataLoader[Any] | None = None
        self.mpu = None
        self.global_rank = dist.get_rank()
        self.local_rank = comm.get_local_rank()
        self.world_size = dist.get_world_size()
        tp_size = frameworks.tp_size(model, config)
        self.dp_world_size = max(1, self.world_size // tp_size)
        self.device = hardware.local_device()
        self.tput_timer = SimpleNamespace(update_epoch_count=lambda: None)  # which only starts a log line anew
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0

        if config.file is not None and tp_size > 1:  # transformers may have split the model
            config = dataclasses.replace(config, file=config.file.with_default("autotp_size", tp_size))
        config = fill(config, Arguments(ranks=self.world_size))
        assert config.file is not None
        self.file = config.file
        self._accumulation_steps = self.file.accumulation_steps or 1
        whole_batch = self.file.value("global_batch_size") or self.dp_world_size
        self._micro_batch_size = self.file.micro_batch_size or whole_batch // self.dp_world_size
        self._max_norm = config.max_grad_norm or 0.0
        self._counts_steps = self.file.value("engine_counts_steps") is not False
        self._boundary: bool | None = None  # once the script decides it
        self._passes = 0  # of `backward`, since the last update
        self._step_was_applied = False

        self.zero = dataclasses.replace(config, max_grad_norm=None)
        _models.prepare_once(model, optimizer, self.zero, trains=optimizer is not None)
        self.data_parallel_group = frameworks.process_group_of(model)
        self.basic_optimizer = optimizer
        self.optimizer = self.zero_optimizer = None
        if optimizer is not None:
            frameworks.adopt(optimizer)
            self.held_gradients = frameworks.HeldGradients(model, self._has_reduced)
            self.zero_optimizer = ZeroOptimizer(optimizer, self.held_gradients, self._max_norm, self.zero.stage)
            vars(self.zero_optimizer).update(offload_states=self.offload_states, reload_states=self.reload_states)
            is_plain = self.zero.stage == 0 and self.zero.precision == "fp32"  # then DeepSpeed wraps it in nothing
            self.optimizer = optimizer if is_plain else self.zero_optimizer

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        with contextlib.suppress(AttributeError):
            return getattr(super().__getattr__("module"), name)
        return _absent.refuse(f"DeepSpeedEngine.{name}")

    # The loop

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """In 16 bits, the outputs keep the dtype that they were computed in."""
        dtype = COMPUTE_DTYPES[self.zero.precision]
        with torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext():
            outputs = self.module(*args, **kwargs)
        if self._accumulation_steps > 1 and self.optimizer is not None:
            self._divide_a_plain_backward(outputs)
        return outputs

    @torch.compiler.disable
    def _divide_a_plain_backward(self, outputs: Any) -> None:
        """`loss.backward()` is divided by the accumulation steps too: once, whichever outputs it comes through."""

        def divide(grad: torch.Tensor) -> None:
            global _divided_pass
            if _divided_pass not in (_ENGINES_PASS, _compat.graph_task()):
                _divided_pass = _compat.graph_task()
                scaler.scale_this_pass(self._accumulation_steps)

        for output in _compat.tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                output.register_hook(divide)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True, **kwargs: Any
    ) -> torch.Tensor:
        """Returns the loss, divided by the number of accumulation steps as its gradients are."""
        global _divided_pass
        optimizer = self._require_optimizer("backward")
        share = loss / self._accumulation_steps if scale_wrt_gas else loss
        self._passes += 1
        _divided_pass = _ENGINES_PASS
        try:
            with contextlib.nullcontext() if self.is_gradient_accumulation_boundary() else self.no_sync():
                _scaling.backward([optimizer], share, retain_graph=retain_graph or None, **kwargs)
        finally:
            _divided_pass = None
        return share

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the loss scale, for a script that calls its `backward` itself."""
        optimizer = self._require_optimizer("scale")
        factor = optimizer.loss_scale
        if factor == 1:
            return loss
        optimizer.optimizer._has_scaled_a_loss = True
        scaled = loss.float() * factor
        scaled.register_hook(lambda grad: scaler.scale_this_pass(factor))
        return scaled

    def _has_reduced(self) -> bool:
        """Whether DeepSpeed would have reduced the gradients in the pass that has just ended."""
        return self.zero.stage >= 2 or (self.zero.stage == 1 and self.is_gradient_accumulation_boundary())

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after each backward pass. At a boundary it clips, updates, clears, and steps the scheduler."""
        optimizer = self._require_optimizer("step")
        self._step_was_applied = False
        if self.is_gradient_accumulation_boundary() or not self._counts_steps:
            self._update(optimizer, lr_kwargs or {})
        self.micro_steps += 1

    def _update(self, optimizer: ZeroOptimizer, lr_kwargs: dict[str, Any]) -> None:
        optimizer.step()
        self.zero_grad()
        self._step_was_applied = not optimizer.overflow
        if not self._step_was_applied:
            self.skipped_steps += 1
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self.global_steps += 1
        passes = self._accumulation_steps if self._counts_steps else self._passes
        self.global_samples += passes * self._micro_batch_size * self.dp_world_size
        self._passes = 0
        self._check_saving_once()

    def _require_optimizer(self, call: str) -> ZeroOptimizer:
        if self.zero_optimizer is None:
            raise ZeroshardError(
                f"engine.{call}() needs an optimizer. Pass one, or add the config's `optimizer` section."
            )
        return self.zero_optimizer

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Gradients that have been reduced stay, until the step."""
        self.module.zero_grad()

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        if self._boundary is not None:
            return self._boundary
        return self._counts_steps and (self.micro_steps + 1) % self._accumulation_steps == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return frameworks.accumulating(self.module)

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """Each rank's share. For training it is shuffled, in one order until `data_sampler.set_epoch`."""
        if data_sampler is None:
            replica = self.global_rank // self.file.autotp_size
            shuffles = route not in ("eval", "predict")
            data_sampler = DistributedSampler(dataset, self.dp_world_size, replica, shuffle=shuffles)
        loader: Any = DataLoader(
            dataset,
            batch_size or self._micro_batch_size,
            sampler=data_sampler,
            num_workers=num_local_io_workers or 0,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and hardware.is_accelerator(self.device),
            drop_last=bool(self.config.get("dataloader_drop_last")),
        )
        loader.data_sampler = data_sampler
        return loader

    def compile(self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None) -> None:  # type: ignore[override]
        self.module.compile(backend=backend, **compile_kwargs or {})

    def offload_states(
        self,
        include: Container[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """As `zeroshard.offloaded`. Of `include`, it only matters whether the weights are in it, below stage 3."""
        if device == "nvme":
            _absent.refuse("offload_states(device='nvme')")
        if device != "none":
            frameworks.offload_states(self.module, keeps_resident=include is not None and "lp_params" not in include)

    def reload_states(self, non_blocking: bool = False) -> None:
        frameworks.reload_states(self.module)

    def empty_partition_cache(self) -> None:
        """Free the weights that stayed unsharded after a pass without gradients, and the allocator's spare memory."""
        frameworks.release_cached_weights(self.module)
        if hardware.is_accelerator(self.device):
            torch.accelerator.empty_cache()

    # What it can be asked

    def was_step_applied(self) -> bool:
        return self._step_was_applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last update, before clipping."""
        norm = self.zero_optimizer and self.zero_optimizer._global_grad_norm
        return None if norm is None else norm.item()

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._require_optimizer("get_lr").param_groups]

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation_steps

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch_size

    def train_batch_size(self) -> int:
        return self._micro_batch_size * self._accumulation_steps * self.dp_world_size

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """It changes the number of accumulation steps."""
        steps, rest = divmod(train_batch_size, self._micro_batch_size * self.dp_world_size)
        if rest or steps < 1:
            raise ZeroshardError(f"A batch of {train_batch_size} is no whole number of micro-batches on each rank.")
        self._accumulation_steps = steps

    def managed_gradient_accumulation(self) -> bool:
        return self._counts_steps

    def gradient_clipping(self) -> float:
        return self._max_norm

    def steps_per_print(self) -> int | None:
        return self.config.get("steps_per_print")

    def zero_optimization_stage(self) -> int:
        return self.zero.stage

    def zero_optimization(self) -> bool:
        return self.zero.stage > 0

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero.stage == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def fp16_enabled(self) -> bool:
        return self.zero.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self.zero.precision == "bf16"

    def destroy(self) -> None:
        """The shards go when the model is dropped."""
