"""A `Trainer` that shards, and `TrainingArguments` whose `deepspeed=` needs no DeepSpeed."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import Config, ZeroshardError, ZeroshardWarning, configfile
from zeroshard.config import resolve
from zeroshard.configfile import Arguments, ConfigFile
from zeroshard.integrations import _extras, _models, _scaling, _settings

_OVERRIDDEN = (
    "create_accelerator_and_postprocess _build_accelerator_args create_optimizer create_scheduler _save "
    "_save_optimizer_and_scheduler _load_optimizer_and_scheduler _load_from_checkpoint"
)
_HOOKS = [*(f"Trainer.{name}" for name in _OVERRIDDEN.split()), "TrainingArguments._setup_devices"]
_extras.require("accelerate", "transformers")
_extras.require("transformers", "transformers", _HOOKS)

import transformers  # noqa: E402
from transformers.trainer import SCHEDULER_NAME  # noqa: E402

from zeroshard.integrations.accelerate import Accelerator  # noqa: E402

__all__ = ["Trainer", "TrainingArguments"]

_SHARDS = "zeroshard"  # within a checkpoint's folder


class TrainingArguments(transformers.TrainingArguments):
    """transformers' arguments, with `deepspeed` left for zeroshard's `Trainer` to read.

    For a subclass: `class Arguments(TrainingArguments, Seq2SeqTrainingArguments)`.
    """

    def __post_init__(self) -> None:
        self.use_cpu: bool = self.use_cpu or _settings.ranks_share_cpus()
        config: Any = self.deepspeed
        self.deepspeed: Any = None
        super().__post_init__()
        self.deepspeed = config


class Trainer(transformers.Trainer):
    """Takes Trainer's arguments, and `zero`: a `Config`, or the path of a DeepSpeed or Accelerate file.

    Without `zero` it uses `args.deepspeed`, the file of `zeroshard launch`, or zeroshard's defaults.
    For a subclass of transformers' Trainer, put this one first: `class Sharded(Trainer, Seq2SeqTrainer)`.
    """

    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *args: Any, zero: _settings.Source = None, **kwargs: Any) -> None:
        self._zero_source = zero
        super().__init__(*args, **kwargs)
        if self.zero.file is not None and self.optimizer is not None:
            configfile.follow(self.zero.file, self.optimizer, schedule=False)
            if self.lr_scheduler is not None and self.zero.file.has_scheduler:
                message = f"{self.zero.file.path}: Its scheduler is not run, because `optimizers` has one. Remove one."
                warnings.warn(message, ZeroshardWarning, stacklevel=2)

    def create_accelerator_and_postprocess(self) -> None:
        _check(self.args)
        if _settings.ranks_share_cpus() and not self.args.use_cpu:
            self.args.use_cpu = True
            vars(self.args).pop("_setup_devices", None)  # cached, with this rank as the only one
            _ = self.args.device
        # Trainer names Accelerate's class outright, so ours is built from the same arguments and takes its place.
        super().create_accelerator_and_postprocess()
        self.accelerator = Accelerator(**self._accelerator_args, zero=dataclasses.replace(self.zero, file=None))
        keywords = getattr(self.gather_function, "keywords", {})  # type: ignore[has-type]
        self.gather_function = functools.partial(self.accelerator.gather_for_metrics, **keywords)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        args = self.args
        config = _settings.settle(
            _source(self._zero_source, args),
            Arguments(
                precision=None if args.mixed_precision == "no" else args.mixed_precision,
                max_grad_norm=args.max_grad_norm or 0,
                accumulation_steps=args.gradient_accumulation_steps,
                micro_batch_size=args.per_device_train_batch_size,
                ranks=args.world_size,
            ),
        )
        self.zero = _scaling.with_scaler(config)
        if config.precision != "fp32":
            args.mixed_precision = config.precision
        self._accelerator_args = super()._build_accelerator_args(**kwargs)
        return self._accelerator_args

    def _filled(self, **more: Any) -> ConfigFile:
        """The arguments may change between runs, as in a search, so each run fills the file afresh."""
        assert self.zero.file is not None
        args = self.args
        betas = args.adam_beta1, args.adam_beta2
        return self.zero.file.fill(
            Arguments(lr=args.learning_rate, betas=betas, eps=args.adam_epsilon, weight_decay=args.weight_decay, **more)
        )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        file = self.zero.file
        if file is None or not file.has_optimizer or self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        if self.optimizer_cls_and_kwargs is not None:
            configfile.follow(file, super().create_optimizer(*args, **kwargs), schedule=False)
        else:
            self.optimizer = self._filled().build_optimizer([p for p in self._model.parameters() if p.requires_grad])
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        if self.zero.file is None or not self.zero.file.has_scheduler or self.lr_scheduler is not None:
            return super().create_scheduler(num_training_steps, optimizer)
        file = self._filled(warmup_steps=self.args.get_warmup_steps(num_training_steps), total_steps=num_training_steps)
        self.lr_scheduler = file.build_scheduler(optimizer or self.optimizer)
        self._created_lr_scheduler = True
        return self.lr_scheduler

    @property
    def _model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict is None and self.args.should_save:
            state_dict = _models.host_state(self._model, _adapter_filter(self._model))
        super()._save(output_dir, state_dict=state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # An adapter's optimizer is small, and a sharded checkpoint would repeat the whole frozen model.
        if self.args.save_on_each_node or _adapter_filter(self._model) is not None:
            return super()._save_optimizer_and_scheduler(output_dir)
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        zeroshard.save(Path(output_dir, _SHARDS), self._model, self.optimizer.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        return None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not (self.is_in_train and _has_shards(resume_from_checkpoint)):  # else the weights come with the optimizer
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _has_shards(checkpoint):
            return super()._load_optimizer_and_scheduler(checkpoint)
        zeroshard.load(Path(checkpoint, _SHARDS), self._model, self.optimizer.optimizer, random_state=False)
        return self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))


def _has_shards(checkpoint: str) -> bool:
    return Path(checkpoint, _SHARDS).is_dir() and Path(checkpoint, SCHEDULER_NAME).is_file()


def _adapter_filter(model: Any) -> Any:
    """For a PEFT model, which parameters it may save: the frozen rest is not worth gathering."""
    adapters = set(getattr(model, "peft_config", None) or ())
    if not adapters:
        return None
    ends = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    embeddings = {param for end in ends if end is not None for param in end.parameters()}
    return lambda key, param: param.requires_grad or param in embeddings or not adapters.isdisjoint(key.split("."))


def _source(zero: _settings.Source, args: Any) -> Config:
    if not args.deepspeed:
        return resolve(zero, {})
    if zero is not None:
        raise ZeroshardError("The Trainer is given `zero`, and its arguments have `deepspeed`. Drop one.")
    return _settings.from_deepspeed(args.deepspeed, "deepspeed")


def _check(args: Any) -> None:
    if args.deepspeed_plugin is not None:
        raise ZeroshardError(
            "These TrainingArguments have started DeepSpeed. Import them from zeroshard.integrations.transformers, "
            "and start the job with `zeroshard launch` or torchrun."
        )
    if args.fsdp:
        raise ZeroshardError("`fsdp` cannot be combined with zeroshard. Drop it, and pass zero=Config(stage=3).")
    if args.n_gpu > 1:
        raise ZeroshardError(
            f"This process would drive {args.n_gpu} GPUs through DataParallel. Start one for each: "
            "zeroshard launch script.py"
        )
    if args.fp16_full_eval or args.bf16_full_eval:
        raise ZeroshardError(
            "fp16_full_eval and bf16_full_eval cast the model, whose master weights must stay as they are. "
            "Use fp16=True or bf16=True, which evaluate in 16 bits too."
        )
