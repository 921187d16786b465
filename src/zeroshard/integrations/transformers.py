"""A `Trainer` that shards, and `TrainingArguments` whose `deepspeed=` needs no DeepSpeed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import Config, ZeroshardError, ZeroshardWarning, configfile, frameworks
from zeroshard.config import is_left_to_defaults, resolve
from zeroshard.configfile import Arguments, ConfigFile
from zeroshard.integrations import _extras, _models, _scaling, _settings, _wrapping

_OVERRIDDEN = (
    "create_accelerator_and_postprocess _inner_training_loop create_optimizer create_scheduler _save "
    "_save_optimizer_and_scheduler _load_optimizer_and_scheduler _load_from_checkpoint _load_best_model "
    "_save_checkpoint"
)
_HOOKS = [*(f"Trainer.{name}" for name in _OVERRIDDEN.split()), "TrainingArguments._setup_devices"]
_extras.require("accelerate", "transformers")
_extras.require("transformers", "transformers", _HOOKS)

import transformers  # noqa: E402
from transformers.trainer import SCHEDULER_NAME  # noqa: E402

from zeroshard.integrations import _plugins, _training_arguments  # noqa: E402
from zeroshard.integrations._trainers_engine import TrainersEngine  # noqa: E402
from zeroshard.integrations.accelerate import Accelerator  # noqa: E402

__all__ = ["Trainer", "TrainingArguments"]

# What the Accelerator must still know of the config file. The Trainer has taken charge of the rest.
_ACCELERATORS_SETTINGS = (
    "kind",
    "autotp_size",
    "autoep_size",
    "fp8",
    "fp8.pad_inner_dim",
    "stage",
    "max_grad_norm",
    "scaling.power",
    *frameworks.BREAKDOWN_SETTINGS,
)


class _TrainersAccelerator(Accelerator):
    _is_trainers = True
    trainer: Any = None  # while it trains

    def _wrap(self, model: nn.Module) -> nn.Module:
        if self.trainer is None or model is not self.trainer._model or not _models.follows_deepspeed(self.zero):
            return super()._wrap(model)
        self.trainer.deepspeed = TrainersEngine(model, self.trainer)
        return self.trainer.deepspeed


class TrainingArguments(transformers.TrainingArguments):
    """transformers' arguments, with `deepspeed` left for zeroshard's `Trainer` to read.

    For a subclass: `class Arguments(TrainingArguments, Seq2SeqTrainingArguments)`.
    """

    def __post_init__(self) -> None:
        _training_arguments.post_init(self, super().__post_init__)


class Trainer(transformers.Trainer):
    """Takes Trainer's arguments, and `zero`: a `Config`, or the path of a DeepSpeed or Accelerate file.

    Without `zero` it uses `args.deepspeed`, the file of `zeroshard launch`, or zeroshard's defaults.
    For a subclass of transformers' Trainer, inherit from both: `class Sharded(Seq2SeqTrainer, Trainer)`.
    """

    optimizer: Any
    lr_scheduler: Any
    model_wrapped: Any
    _zero_source: _settings.Source = None
    _saves_together = False  # while every rank is within `_save`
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
        _plugins.stop_starting_deepspeed()
        if _settings.ranks_share_cpus() and not self.args.use_cpu:
            self.args.use_cpu = True
            vars(self.args).pop("_setup_devices", None)  # cached, with this rank as the only one
            _ = self.args.device
        # Trainer names Accelerate's class outright, and must not find a plug-in, by which it would start DeepSpeed.
        _plugins.show(None)
        with _settings.temporarily(transformers.trainer, "Accelerator", self._new_accelerator):
            super().create_accelerator_and_postprocess()
        if (
            _settings.drop_in is not None and self._zero_source is None
        ):  # then libraries that see it can import deepspeed
            _plugins.show(self.args.deepspeed_plugin)

    def _new_accelerator(self, **arguments: Any) -> Accelerator:
        is_fp8 = _training_arguments.stated_precision(self.args) == "fp8"
        config = self._settle()
        precision = "no" if config.precision == "fp32" else config.precision
        arguments |= {"deepspeed_plugin": None, "mixed_precision": "fp8" if is_fp8 else precision}
        tp_size = frameworks.tp_size(self.model, config)
        if tp_size > 1:  # transformers has split the model, as it loaded or for an earlier Trainer
            arguments.pop("parallelism_config", None)
        accelerator = _TrainersAccelerator(**arguments, zero=config)
        accelerator._models_tp_size = tp_size
        return accelerator

    @property
    def is_distributed_loading_by_transformers(self) -> bool:
        """A model that transformers has split is prepared as any other. Only its save needs every rank."""
        return self._saves_together

    @is_distributed_loading_by_transformers.setter
    def is_distributed_loading_by_transformers(self, value: bool) -> None:
        pass

    def _settle(self) -> Config:
        """Set `zero`, and return the Accelerator's part of it."""
        args = self.args
        config = _source(self._zero_source, args, self.model)
        _follow_default_clipping(args, config)
        known = Arguments(
            precision=_training_arguments.precision(args),
            max_grad_norm=args.max_grad_norm or 0,
            accumulation_steps=args.gradient_accumulation_steps,
            micro_batch_size=args.per_device_train_batch_size,
            ranks=_settings.launched_ranks(),
        )
        self.zero = _scaling.with_scaler(_settings.settle(config, known))
        if self.zero.precision != "fp32" and getattr(args, "mixed_precision", "fp8") != "fp8":
            args.mixed_precision = self.zero.precision
        configfile.note_use(self.zero.file)
        file = config.file and dataclasses.replace(config.file.only(*_ACCELERATORS_SETTINGS), filled=True)
        return dataclasses.replace(self.zero, file=file)

    def get_tp_size(self) -> int:
        return max(frameworks.tp_size(None, self.zero), super().get_tp_size())

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        if _plugins.is_unread(self.args.deepspeed_plugin):
            self.accelerator._configure(self._settle())
        if any(isinstance(module, _wrapping.Replicated) for module in self.model_wrapped.modules()):
            self.model_wrapped = self.model  # so that it is prepared again, in case it has changed
        with self._files_sections_first(), _settings.temporarily(self.accelerator, "trainer", self):
            return super()._inner_training_loop(*args, **kwargs)

    @contextlib.contextmanager
    def _files_sections_first(self) -> Iterator[None]:
        """Under DeepSpeed, a subclass's own way to make the optimizer or the scheduler gives way to the config's."""
        file = self.zero.file
        with contextlib.ExitStack() as undo:
            for kind, is_stated in (
                ("optimizer", file and file.has_optimizer),
                ("scheduler", file and file.has_scheduler),
            ):
                name = f"create_{kind}"
                if file and is_stated and getattr(type(self), name) is not getattr(Trainer, name):
                    message = (
                        f"{file.path}: Its {kind} is used, as under DeepSpeed, and not {type(self).__name__}.{name}'s."
                    )
                    warnings.warn(message, ZeroshardWarning, stacklevel=2)
                    vars(self)[name] = functools.partial(getattr(Trainer, name), self)
                    undo.callback(vars(self).pop, name)
            yield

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

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:  # of training, and not of an evaluation
            logs.update(frameworks.breakdown_numbers(self._model))
        super().log(logs, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict is None and frameworks.is_divided(self._model, _adapter_filter(self._model)):
            state_dict = frameworks.joined_state(self._model, self.args.should_save, exact=self._saves_masters)
            with _settings.temporarily(self, "_saves_together", True):  # every rank must then call save_pretrained
                return super()._save(output_dir, state_dict=state_dict)
        if state_dict is None and self.args.should_save:
            state_dict = frameworks.host_state(self._model, _adapter_filter(self._model), exact=self._saves_masters)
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
        zeroshard.save(Path(output_dir, frameworks.SHARDS), self._model, self.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        return None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        shards = _shards_in(resume_from_checkpoint) if self.is_in_train else None
        if shards is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif getattr(self._load_optimizer_and_scheduler, "__func__", None) is not Trainer._load_optimizer_and_scheduler:
            # The weights would come with the optimizer, which this subclass may not load.
            self.accelerator._shard(self._model, None, [], trains=True)
            zeroshard.load(shards, self._model, random_state=False)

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
            # It would read the whole state onto `args.device`.
            with _settings.temporarily(self.args, "_setup_devices", torch.device("cpu")):
                return super()._load_optimizer_and_scheduler(checkpoint)
        extra = zeroshard.load(shards, self._model, self.optimizer, random_state=False)
        own_file = Path(checkpoint, SCHEDULER_NAME)
        state = torch.load(own_file, weights_only=True) if own_file.is_file() else extra["lr_scheduler"]
        return _models.load_schedule(self.lr_scheduler, state, self.optimizer)


def _shards_in(checkpoint: str) -> Path | None:
    """Ours, or DeepSpeed's."""
    if Path(checkpoint, frameworks.SHARDS).is_dir() and Path(checkpoint, SCHEDULER_NAME).is_file():
        return Path(checkpoint, frameworks.SHARDS)
    return Path(checkpoint) if Path(checkpoint, frameworks.LATEST).is_file() else None


def _adapter_filter(model: Any) -> Any:
    """For a PEFT model, which parameters it may save: the frozen rest is not worth gathering."""
    adapters = set(getattr(model, "peft_config", None) or ())
    if not adapters:
        return None
    ends = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    embeddings = {param for end in ends if end is not None for param in end.parameters()}
    return lambda key, param: param.requires_grad or param in embeddings or not adapters.isdisjoint(key.split("."))


def _source(zero: _settings.Source, args: Any, model: nn.Module | None) -> Config:
    if zero is not None and args.deepspeed:
        raise ZeroshardError("The Trainer is given `zero`, and its arguments have `deepspeed`. Drop one.")
    if zero is None and (stated := _training_arguments.stated(args)) is not None:
        return stated
    built_with = None
    if isinstance(model, nn.Module) and is_left_to_defaults(zero):
        built_with = frameworks.config_of_sharded_init(model)
    return built_with or resolve(zero, {})


def _follow_default_clipping(args: Any, config: Config) -> None:
    """Without the key, DeepSpeed clips at its own default, whatever the arguments say."""
    if config.file is None or not config.file.is_default("max_grad_norm"):
        return
    default = config.file.value("max_grad_norm")
    if config.max_grad_norm == (default or None) and (args.max_grad_norm or 0) != default:
        warnings.warn(
            f"The DeepSpeed config states no gradient_clipping, so it is {default}, as under DeepSpeed, and not "
            f'max_grad_norm={args.max_grad_norm}. For that, write "gradient_clipping": "auto".',
            ZeroshardWarning,
            stacklevel=2,
        )
        args.max_grad_norm = default


def _check(args: Any) -> None:
    if transformers.integrations.deepspeed.deepspeed_config() is not None and args.deepspeed_plugin is not None:
        raise ZeroshardError(
            "These TrainingArguments have started DeepSpeed. Import them from zeroshard.integrations.transformers, "
            "or start the job with `zeroshard run`."
        )
    if args.fsdp:
        _settings.refuse_fsdp("`fsdp`", args.fsdp)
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
