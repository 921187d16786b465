"""A `Trainer` that shards, and `TrainingArguments` whose `deepspeed=` needs no DeepSpeed."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import Config, ZeroshardError, ZeroshardWarning, autotp, configfile
from zeroshard.checkpoint import opening
from zeroshard.config import resolve
from zeroshard.configfile import Arguments, ConfigFile
from zeroshard.engine.staging import staging_of
from zeroshard.integrations import _extras, _models, _scaling, _settings

_OVERRIDDEN = (
    "create_accelerator_and_postprocess _build_accelerator_args create_optimizer create_scheduler _save "
    "_save_optimizer_and_scheduler _load_optimizer_and_scheduler _load_from_checkpoint _load_best_model "
    "_save_checkpoint"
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
        _settings.init_without_deepspeed(self, super().__post_init__)


class Trainer(transformers.Trainer):
    """Takes Trainer's arguments, and `zero`: a `Config`, or the path of a DeepSpeed or Accelerate file.

    Without `zero` it uses `args.deepspeed`, the file of `zeroshard launch`, or zeroshard's defaults.
    For a subclass of transformers' Trainer, inherit from both: `class Sharded(Seq2SeqTrainer, Trainer)`.
    """

    optimizer: Any
    lr_scheduler: Any
    is_distributed_loading_by_transformers: bool
    _zero_source: _settings.Source = None
    _saves_masters = False  # while it writes a checkpoint that has no shards

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A library's constructor that comes before ours, and that names all its arguments, learns `zero` too."""
        super().__init_subclass__(**kwargs)
        init = cls.__init__
        known = inspect.signature(init).parameters
        if "zero" not in known and not any(each.kind is each.VAR_KEYWORD for each in known.values()):

            @functools.wraps(init)
            def init_with_zero(self: Trainer, *args: Any, zero: _settings.Source = None, **kwargs: Any) -> None:
                self._zero_source = zero or self._zero_source
                init(self, *args, **kwargs)

            cls.__init__ = init_with_zero  # type: ignore[method-assign]

    def __init__(self, *args: Any, zero: _settings.Source = None, **kwargs: Any) -> None:
        self._zero_source = zero or self._zero_source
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
        token = _settings.wants_stock_accelerator.set(True)
        try:
            super().create_accelerator_and_postprocess()
        finally:
            _settings.wants_stock_accelerator.reset(token)
        configfile.note_use(self.zero.file)
        file = self.zero.file.only_autotp() if self.zero.file and self.zero.file.autotp_size > 1 else None
        self.accelerator = Accelerator(**self._accelerator_args, zero=dataclasses.replace(self.zero, file=file))
        keywords = getattr(self.gather_function, "keywords", {})  # type: ignore[has-type]
        self.gather_function = functools.partial(self.accelerator.gather_for_metrics, **keywords)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        args = self.args
        config = _settings.settle(
            _source(self._zero_source, args, self.model),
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
        if autotp.size_in(config) > 1:  # an earlier Trainer may have split the model
            self._accelerator_args.pop("parallelism_config", None)
        return self._accelerator_args

    def get_tp_size(self) -> int:
        return max(autotp.size_in(self.zero), super().get_tp_size())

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
        if state_dict is None and autotp.size_in(self.zero) > 1 and _models.is_prepared(self._model):
            state_dict = _models.joined_state(self._model, self.args.should_save, exact=self._saves_masters)
            earlier, self.is_distributed_loading_by_transformers = self.is_distributed_loading_by_transformers, True
            try:  # every rank must then call save_pretrained
                return super()._save(output_dir, state_dict=state_dict)
            finally:
                self.is_distributed_loading_by_transformers = earlier
        if state_dict is None and self.args.should_save:
            state_dict = _models.host_state(self._model, _adapter_filter(self._model), exact=self._saves_masters)
        return super()._save(output_dir, state_dict=state_dict)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._saves_masters = not (self.args.save_only_model or self._saves_shards())
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self._saves_masters = False

    def _saves_shards(self) -> bool:
        """An adapter's optimizer is small, and a sharded checkpoint would repeat the whole frozen model."""
        is_wanted = not self.args.save_on_each_node and _adapter_filter(self._model) is None
        return is_wanted and bool(self.accelerator._shardable_pairs())

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._saves_shards():
            return super()._save_optimizer_and_scheduler(output_dir)
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        zeroshard.save(Path(output_dir, _SHARDS), self._model, self.optimizer.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        return None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not (self.is_in_train and _shards_in(resume_from_checkpoint)):  # else the weights come with the optimizer
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        """The weights in transformers' own files may be rounded, or have other names than the model's."""
        shards = _shards_in(str(self.state.best_model_checkpoint))
        if shards is None:
            super()._load_best_model()
        else:
            zeroshard.load(shards, self._model, random_state=False)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        shards = checkpoint and _shards_in(checkpoint)
        if not checkpoint or not shards:
            return super()._load_optimizer_and_scheduler(checkpoint)
        extra = zeroshard.load(shards, self._model, self.optimizer.optimizer, random_state=False)
        own_file = Path(checkpoint, SCHEDULER_NAME)
        state = torch.load(own_file, weights_only=True) if own_file.is_file() else extra["lr_scheduler"]
        return self.lr_scheduler.load_state_dict(state)


def _shards_in(checkpoint: str) -> Path | None:
    """Ours, or DeepSpeed's."""
    if Path(checkpoint, _SHARDS).is_dir() and Path(checkpoint, SCHEDULER_NAME).is_file():
        return Path(checkpoint, _SHARDS)
    return Path(checkpoint) if Path(checkpoint, opening.LATEST).is_file() else None


def _adapter_filter(model: Any) -> Any:
    """For a PEFT model, which parameters it may save: the frozen rest is not worth gathering."""
    adapters = set(getattr(model, "peft_config", None) or ())
    if not adapters:
        return None
    ends = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    embeddings = {param for end in ends if end is not None for param in end.parameters()}
    return lambda key, param: param.requires_grad or param in embeddings or not adapters.isdisjoint(key.split("."))


def _source(zero: _settings.Source, args: Any, model: nn.Module | None) -> Config:
    if not args.deepspeed:
        staging = staging_of(model) if isinstance(model, nn.Module) and _settings.is_unstated(zero) else None
        return resolve(zero, {}) if staging is None else staging.config
    if zero is not None:
        raise ZeroshardError("The Trainer is given `zero`, and its arguments have `deepspeed`. Drop one.")
    return _settings.from_deepspeed(args.deepspeed, "deepspeed")


def _check(args: Any) -> None:
    if args.deepspeed_plugin is not None:
        raise ZeroshardError(
            "These TrainingArguments have started DeepSpeed. Import them from zeroshard.integrations.transformers, "
            "or start the job with `zeroshard launch --drop-in`."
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
