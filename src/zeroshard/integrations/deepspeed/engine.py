"""DeepSpeed's engine: the calls of a training loop, with the meaning that they have there."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from zeroshard import Config, ZeroshardError, _compat, autotp, hardware
from zeroshard.config import fill
from zeroshard.configfile import Arguments, ConfigFile, follow
from zeroshard.engine.engine import engine_of
from zeroshard.engine.param import GradState
from zeroshard.integrations import _models
from zeroshard.integrations.deepspeed import _absent, comm
from zeroshard.integrations.deepspeed._checkpoints import Checkpoints
from zeroshard.optim.params import prepared_params

__all__ = ["DeepSpeedEngine"]


class DeepSpeedEngine(Checkpoints, nn.Module):
    """`initialize` makes it. Attributes that it lacks are looked up on the model."""

    def __init__(
        self, model: nn.Module, config: Config, optimizer: Any, parameters: Any, scheduler: Any, collate_fn: Any
    ) -> None:
        super().__init__()
        self.module = model
        self.config: dict[str, Any] = {}
        self.collate_fn = collate_fn
        self.training_dataloader: DataLoader[Any] | None = None
        self.global_rank = dist.get_rank()
        self.local_rank = comm.get_local_rank()
        self.world_size = dist.get_world_size()
        self.dp_world_size = max(1, self.world_size // autotp.size_in(config))
        self.device = hardware.local_device()
        self.tput_timer = SimpleNamespace(update_epoch_count=lambda: None)  # which only starts a log line anew
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0

        config = fill(config, Arguments(ranks=self.world_size))
        assert config.file is not None
        self.file = config.file
        self._accumulation_steps = self.file.accumulation_steps or 1
        whole_batch = self.file.value("global_batch_size") or self.dp_world_size
        self._micro_batch_size = self.file.micro_batch_size or whole_batch // self.dp_world_size
        self._max_norm = config.max_grad_norm or 0.0
        self._boundary: bool | None = None  # once the script decides it
        self._has_divided = False  # whether `backward` has run since the last update
        self._has_local_grads = False
        self._step_was_applied = False
        self._grad_norm: torch.Tensor | None = None

        self.optimizer = self.basic_optimizer = _optimizer(self.file, model, optimizer, parameters)
        self.zero = dataclasses.replace(_models.on_device(config, self.device), max_grad_norm=None)
        _models.prepare_once(model, self.optimizer, self.zero)
        self.lr_scheduler = _scheduler(self.file, self.optimizer, scheduler)

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        with contextlib.suppress(AttributeError):
            return getattr(super().__getattr__("module"), name)
        return _absent.refuse(f"DeepSpeedEngine.{name}")

    # The loop

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        """Returns the loss, divided by the number of accumulation steps as its gradients are."""
        optimizer = self._require_optimizer("backward")
        self._has_divided = True
        share = loss / self._accumulation_steps if scale_wrt_gas else loss
        is_last = self.is_gradient_accumulation_boundary()
        self._has_local_grads = not is_last and self.zero.stage < 2
        with contextlib.nullcontext() if is_last else _models.accumulating(self.module, self.zero):
            optimizer.backward(share, retain_graph=retain_graph)
        return share

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after each backward pass. At a boundary it clips, updates, clears, and steps the scheduler."""
        optimizer = self._require_optimizer("step")
        self._step_was_applied = False
        if self.is_gradient_accumulation_boundary():
            self._update(optimizer, lr_kwargs or {})
        self.micro_steps += 1

    def _update(self, optimizer: Any, lr_kwargs: dict[str, Any]) -> None:
        if self._has_local_grads:  # the script has set the boundary only after its last backward pass
            engine = engine_of(self.module, "step")
            engine.backward.average_local([engine])
        _give_zeros_to_the_unused(optimizer)
        if not self._has_divided and self._accumulation_steps > 1:  # after plain loss.backward(), as DeepSpeed does
            torch._foreach_div_(
                [p.param.grad for p in prepared_params(optimizer) if p.param.requires_grad], self._accumulation_steps
            )
        self._has_divided = self._has_local_grads = False
        self._grad_norm = optimizer.clip_grad_norm(self._max_norm or math.inf)
        optimizer.step()
        self.zero_grad()
        self._step_was_applied = not optimizer.step_was_skipped
        if not self._step_was_applied:
            self.skipped_steps += 1
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        self._check_saving_once()

    def _require_optimizer(self, call: str) -> Any:
        if self.optimizer is None:
            raise ZeroshardError(
                f"engine.{call}() needs an optimizer. Pass one, or add the config's `optimizer` section."
            )
        return self.optimizer

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.optimizer is not None:
            self.optimizer.zero_grad()
        self.module.zero_grad()

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        return (self.micro_steps + 1) % self._accumulation_steps == 0 if self._boundary is None else self._boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with _models.accumulating(self.module, self.zero):
            yield

    def deepspeed_io(
        self, dataset: Any, batch_size: int | None = None, *, data_sampler: Any = None, collate_fn: Any = None
    ) -> DataLoader[Any]:
        """Each rank's share, shuffled in one order for all epochs."""
        replica = self.global_rank // self.file.autotp_size
        return DataLoader(
            dataset,
            batch_size or self._micro_batch_size,
            sampler=data_sampler or DistributedSampler(dataset, self.dp_world_size, replica),
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=hardware.is_accelerator(self.device),
            drop_last=bool(self.config.get("dataloader_drop_last")),
        )

    # What it can be asked

    def was_step_applied(self) -> bool:
        return self._step_was_applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last update, before clipping."""
        return None if self._grad_norm is None else self._grad_norm.item()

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

    def fp16_enabled(self) -> bool:
        return self.zero.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self.zero.precision == "bf16"

    def destroy(self) -> None:
        """The shards go when the model is dropped."""


def _optimizer(file: ConfigFile, model: nn.Module, given: Any, parameters: Any) -> Optimizer | None:
    """The script's optimizer, or the one that its function makes, comes before the file's."""
    if isinstance(given, Optimizer):
        follow(file, given, schedule=False)
        return given
    parameters = list(model.parameters() if parameters is None else parameters)
    if given is not None:
        return given(parameters)
    return file.build_optimizer(parameters) if file.has_optimizer else None


def _scheduler(file: ConfigFile, optimizer: Optimizer | None, given: Any) -> Any:
    if given is not None:
        return given(optimizer) if callable(given) else given
    return file.build_scheduler(optimizer) if file.has_scheduler and optimizer is not None else None


def _give_zeros_to_the_unused(optimizer: Optimizer) -> None:
    """DeepSpeed updates flat tensors, so a parameter that no rank has used still decays, and its momentum goes on."""
    with _compat.no_torch_function():
        unused = [p for p in prepared_params(optimizer) if p.param.requires_grad and p.grad_state() is GradState.NONE]
        if not unused:
            return
        with unused[0].bucket.context.session.mutation("engine.step()"):
            for p in unused:
                p.bucket.grad_buffer.allocate()
                p.grad_shard.write(torch.zeros(p.grad_shard.numel, dtype=p.bucket.dtype, device=p.param.device))
                p.param.grad = p.new_grad()
