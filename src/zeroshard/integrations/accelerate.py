"""An `Accelerator` that shards where Accelerate's would wrap in DDP, or start DeepSpeed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from zeroshard import Config, ZeroshardError, ZeroshardWarning, _compat, configfile, frameworks
from zeroshard.config import is_left_to_defaults, resolve
from zeroshard.configfile import Arguments, ConfigFile
from zeroshard.integrations import _extras, _models, _pretrained, _scaling, _settings, _wrapping
from zeroshard.integrations._settings import temporarily
from zeroshard.integrations.deepspeed.engine import DeepSpeedEngine
from zeroshard.integrations.deepspeed.runtime.lr_schedules import VALID_LR_SCHEDULES

_OVERRIDDEN = "prepare prepare_model prepare_optimizer backward no_sync unscale_gradients get_state_dict save_state"
_HOOKS = [f"Accelerator.{name}" for name in (*_OVERRIDDEN.split(), "load_state", "register_load_state_pre_hook")]
_extras.require("accelerate", "accelerate", [*_HOOKS, "optimizer.AcceleratedOptimizer.step_was_skipped"])
_extras.require("accelerate.utils.deepspeed", "accelerate", ["DummyOptim", "DummyScheduler"])

from accelerate.optimizer import AcceleratedOptimizer  # noqa: E402
from accelerate.scheduler import AcceleratedScheduler  # noqa: E402
from accelerate.state import AcceleratorState  # noqa: E402
from accelerate.utils import DynamoBackend, GradScalerKwargs, other, recursively_apply  # noqa: E402
from accelerate.utils.deepspeed import DeepSpeedEngineWrapper, DeepSpeedSchedulerWrapper, DummyOptim, DummyScheduler  # noqa: E402

from zeroshard.integrations import _accelerate_optimizers as _optimizers  # noqa: E402
from zeroshard.integrations import _fp8, _plugins  # noqa: E402
from zeroshard.integrations._accelerate_state import WithShardedState  # noqa: E402

# `accelerate.utils` offers the two dummies only where DeepSpeed is installed.
__all__ = ["Accelerator", "DummyOptim", "DummyScheduler"]

_RIVAL_ARGUMENTS = ("megatron_lm_plugin", "torch_tp_plugin", "parallelism_config")
_RIVAL_VARIABLES = ("ACCELERATE_USE_MEGATRON_LM", "ACCELERATE_USE_PARALLELISM_CONFIG")
# Before version 1.8, Accelerate leaves it to DeepSpeed's engine to count the micro-batches.
_SETS_THE_BOUNDARY = "sync_gradients" in inspect.signature(DeepSpeedEngineWrapper.backward).parameters


class Accelerator(WithShardedState):
    """Takes Accelerate's arguments, and `zero`: a `Config`, or the path of a DeepSpeed or Accelerate file.

    Without `zero` it uses a `deepspeed_plugin`'s settings, those of the launcher, or zeroshard's defaults. With a
    DeepSpeed config the loop is DeepSpeed's: `backward` clips, steps and clears.
    """

    _optimizers: list[Any]
    _models_tp_size = 1  # of those that transformers has split
    _is_trainers = False  # whose loop, clipping and accumulation are the Trainer's own

    def __init__(self, *args: Any, zero: _settings.Source = None, **kwargs: Any) -> None:
        given = dict(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        _refuse_rivals(given)
        plugin = _plugin(given, zero)
        config = resolve(zero, {}) if plugin is None else _plugins.read(plugin)
        self._is_unstated = plugin is None and is_left_to_defaults(zero)
        self._is_unchanged_script = zero is None and (plugin is not None or _settings.drop_in is not None)
        self._plugin = plugin or (_plugins.for_file(config) if zero is None else None)
        precision = _precision(given)
        self._fp8_recipe = _fp8.recipe_for(given, config, is_asked_for=precision == "fp8")
        if precision == "fp8":
            precision = "bf16"
        self._arguments = Arguments(precision=precision, accumulation_steps=_accumulation_steps(given))
        handlers = [each for each in given.get("kwargs_handlers") or () if isinstance(each, GradScalerKwargs)]
        self._scaler_settings = handlers[0].to_kwargs() if handlers else None
        self.zero = self._settled(config)

        given["mixed_precision"] = "no" if self.zero.precision == "fp32" else self.zero.precision
        if self._fp8_recipe is not None:
            given["mixed_precision"] = "fp8"  # by which scripts know to pad their batches
        given["cpu"] = given.get("cpu") or _settings.ranks_share_cpus()
        _plugins.stop_starting_deepspeed()
        with _settings.deepspeed_hidden():
            super().__init__(**given)
        if self.num_processes != _settings.launched_ranks():
            raise ZeroshardError(
                f"The job has {_settings.launched_ranks()} ranks, but Accelerate was set up earlier for "
                f"{self.num_processes}. Create this Accelerator first, or pass cpu=True to the earlier PartialState."
            )
        self._engines: dict[Any, DeepSpeedEngine] = {}  # by their models, and by their optimizers
        self._has_checked_saving = False
        self._follow_settings()
        if not self._is_trainers:
            _plugins.show(self._plugin or _plugins.shown())
            _pretrained.expect(plugin and self.zero, self._plugin)

    # Settings

    def _settled(self, config: Config) -> Config:
        if config.file is not None and _models.follows_deepspeed(config) and not self._is_trainers:
            config = _settings.with_file(config, dataclasses.replace(config.file, prevails=self._is_unchanged_script))
            config = _settings.with_default_clipping(config, 1.0)
        if config.file is not None and config.file.value("fp8"):  # this class converts the models
            config = _settings.with_file(config, config.file.only(*config.file.settings.keys() - {"fp8"}))
        return _scaling.with_scaler(_settings.settle(config, self._arguments), self._scaler_settings)

    def _follow_settings(self) -> None:
        self.native_amp = self.zero.precision != "fp32"  # on the CPU, Accelerate would leave fp16 off
        self.scaler = _scaling.ScalerView.of(self.zero)
        self._fill(Arguments(ranks=self.num_processes))
        if self._plugin is not None:
            self._plugin.set_mixed_precision(self.mixed_precision)
            _plugins.mark_as_read(self._plugin)

    def _configure(self, config: Config) -> None:
        self.zero = self._settled(config)
        self._follow_settings()

    def _fill(self, arguments: Arguments) -> ConfigFile | None:
        if self.zero.file is None:
            return None
        file = self.zero.file.fill(arguments)
        if file.accumulation_steps:
            self.gradient_accumulation_steps = file.accumulation_steps
        return file

    @property
    def deepspeed_config(self) -> dict[str, Any]:
        if self.state.deepspeed_plugin is None:
            raise _extras.AbsentError("accelerator.deepspeed_config needs a DeepSpeedPlugin, and this job has none.")
        return self.state.deepspeed_plugin.deepspeed_config

    # Preparing

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        if _plugins.is_unread(self._plugin):  # scripts fill in their plug-in's config, as with the batch size
            self._configure(_plugins.read(self._plugin))
        file = self._fill(Arguments(micro_batch_size=self._micro_batch_size(args), ranks=self.num_processes))
        built = {item: _optimizers.build_optimizer(file, item) for item in args if isinstance(item, DummyOptim)}
        items = [built[item] if isinstance(item, DummyOptim) else _unwrapped(item) for item in args]
        optimizers = [item for item in items if isinstance(item, Optimizer)]
        places = device_placement or [None] * len(items)
        models = {item: place for item, place in zip(items, places, strict=False) if isinstance(item, nn.Module)}

        # Models go first, each with its optimizer, which `zeroshard.prepare` then checks across the ranks.
        for model, place in models.items():
            own = _optimizers.optimizers_of(model, optimizers)
            is_deepspeeds = _models.follows_deepspeed(self.zero) and not self._is_trainers
            if file is not None and is_deepspeeds and len(models) == len(own) == len(optimizers) == 1:
                self._start_engine(model, place, own[0], file)
            else:
                self._shard(model, place, [*optimizers, *self._optimizers])
        schedules: list[Any] = [
            item for item in args if isinstance(item, DummyScheduler) or _is_deepspeeds_schedule(item)
        ]
        for old, item in zip(args, items, strict=True):
            if file and isinstance(item, Optimizer) and not isinstance(item, AcceleratedOptimizer):
                has_schedule = any(schedule.optimizer is old for schedule in schedules)
                configfile.follow(file, item, compare=old is item, schedule=not has_schedule)

        ours = [None if any(item is schedule for schedule in schedules) else item for item in items]
        prepared = super().prepare(*ours, device_placement=device_placement)
        results = list(prepared) if len(items) > 1 else [prepared]
        for at, given in enumerate(args):
            if ours[at] is not items[at]:
                results[at] = self._prepare_schedule(file, given, built.get(given.optimizer, given.optimizer))
        return tuple(results) if len(items) > 1 else results[0]

    def _micro_batch_size(self, items: Sequence[Any]) -> int | None:
        """Of the loaders that come with an optimizer, any may be the one for training."""
        if self.zero.file is None or not any(isinstance(item, Optimizer | DummyOptim) for item in items):
            return None
        parts = self.num_processes if self.split_batches else 1
        sizes = [item.batch_size // parts for item in items if isinstance(item, DataLoader) and item.batch_size]
        return self.zero.file.micro_batch_size if self.zero.file.micro_batch_size in sizes else min(sizes, default=None)

    def _prepare_schedule(self, file: ConfigFile | None, schedule: Any, optimizer: Any) -> AcceleratedScheduler:
        """A dummy's, or one of DeepSpeed's classes. Both count optimizer steps, and an engine steps them itself."""
        optimizer = _optimizers.inner(optimizer)
        wrapper = next((each for each in self._optimizers if _optimizers.inner(each) is optimizer), None)
        if wrapper is None:
            raise ZeroshardError(
                f"A {type(schedule).__name__} needs its optimizer. Pass both in one call of prepare()."
            )
        if isinstance(schedule, DummyScheduler):
            ranks = 1 if self.split_batches else self.num_processes
            schedule = _optimizers.build_scheduler(file, schedule, optimizer, ranks)
        if optimizer in self._engines:
            self._engines[optimizer].lr_scheduler = schedule
            self._schedulers.append(DeepSpeedSchedulerWrapper(schedule, wrapper))
        else:  # without split_batches, Accelerate would step it once for each rank
            self._schedulers.append(AcceleratedScheduler(schedule, wrapper, split_batches=True))
        return self._schedulers[-1]

    def _placed(self, model: nn.Module, device_placement: bool | None) -> Config:
        """The model's options, with the device where it is to train."""
        if self._is_unstated and (built_with := frameworks.config_of_sharded_init(model)) is not None:
            self._is_unstated = False
            self._configure(built_with)
        self._models_tp_size = max(self._models_tp_size, frameworks.tp_size(model, self.zero))
        if self._fp8_recipe is not None:
            _fp8.convert(model, self._fp8_recipe)
        places = self.device_placement if device_placement is None else device_placement
        has_subclasses = any(not _is_ordinary(param) for param in model.parameters())
        if places and self.zero.device is None and has_subclasses:
            model.to(self.device)  # bitsandbytes quantises as it moves. Other models move bucket by bucket
        return _models.on_device(self.zero, self.device if places else None)

    def _shard(
        self, model: nn.Module, device_placement: bool | None, optimizers: Sequence[Optimizer], trains: bool = False
    ) -> None:
        """A model that none of the optimizers trains gets no masters, until one that does is prepared."""
        params = set(model.parameters())
        if not params or model in self._engines:
            return
        own = next(iter(_optimizers.optimizers_of(model, optimizers)), None)
        trains = trains or any(not params.isdisjoint(_models.parameters_of(optimizer)) for optimizer in optimizers)
        _models.prepare_once(model, own, self._placed(model, device_placement), trains)
        for wrapper in self._optimizers:
            frameworks.adopt(_optimizers.inner(wrapper))

    def _start_engine(self, model: nn.Module, place: bool | None, optimizer: Optimizer, file: ConfigFile) -> None:
        steps = self.gradient_accumulation_steps
        config = _settings.with_file(self._placed(model, place), file.with_default("accumulation_steps", steps))
        engine = self._engines[model] = self._engines[optimizer] = DeepSpeedEngine(model, config, optimizer)
        earlier = self.deepspeed_engine_wrapped
        if earlier is None or earlier.engine.held_gradients.is_released or earlier.engine.module is model:
            self.deepspeed_engine_wrapped = DeepSpeedEngineWrapper(engine)
        if self._plugin is not None:
            settled = {
                "gradient_accumulation_steps": steps,
                "gradient_clipping": engine.gradient_clipping(),
                "train_micro_batch_size_per_gpu": file.micro_batch_size,
                "train_batch_size": file.micro_batch_size and engine.train_batch_size(),
            }
            _plugins.fill_in(self._plugin, settled)
            engine.config = self._plugin.deepspeed_config

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        model = _unwrapped(model)
        is_whole = self.zero.stage < 3 and not (self._is_unstated and frameworks.config_of_sharded_init(model))
        if evaluation_mode and is_whole and not frameworks.is_prepared(model):  # there is nothing to shard
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        if not frameworks.is_prepared(model):
            self._shard(model, device_placement, [] if evaluation_mode else self._optimizers)
        wrapper = model if evaluation_mode or not frameworks.is_prepared(model) else self._wrap(model)
        # Accelerate still lists and compiles it. It must add no DDP, and no autocast, which the model now has.
        listed = [] if model in self._models else [model]
        with (
            self._regions_compiled_in_place(model),
            temporarily(self, "native_amp", self.native_amp and not frameworks.is_prepared(model)),
            temporarily(self, "_models", []),
        ):
            prepared = super().prepare_model(wrapper, device_placement and wrapper is model, evaluation_mode=True)
        self._models += listed
        return prepared

    def _regions_compiled_in_place(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Accelerate would compile copies of the blocks, and a copy has none of the hooks that unshard its weights."""
        plugin = self.state.dynamo_plugin
        is_regional = plugin.backend != DynamoBackend.NO and getattr(plugin, "use_regional_compilation", False)
        if not (is_regional and frameworks.is_prepared(model)):
            return contextlib.nullcontext()
        other.compile_regions_deepspeed(model, **plugin.to_kwargs())
        return temporarily(plugin, "backend", DynamoBackend.NO)

    def _wrap(self, model: nn.Module) -> nn.Module:
        """A script that knows nothing of zeroshard expects the wrapper that DDP or DeepSpeed would give it."""
        is_deepspeeds = _models.follows_deepspeed(self.zero)
        trains = any(param.requires_grad for param in model.parameters())
        shares_buffers = trains and not is_deepspeeds and getattr(self.ddp_handler, "broadcast_buffers", True)
        if not (self._is_unchanged_script or self._is_trainers):
            if shares_buffers:
                frameworks.share_buffers_at_each_call(model)
            return model
        if model in self._engines:
            return self._engines[model]
        is_wrapped_by_ddp = self.num_processes > 1 and (trains or self.device.type == "cpu")
        return _wrapping.Replicated(model, shares_buffers) if is_deepspeeds or is_wrapped_by_ddp else model

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return _unwrapped(super().unwrap_model(model, *args, **kwargs))

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> AcceleratedOptimizer:
        own = _optimizers.inner(optimizer)
        for model in self._models:
            if frameworks.lacks_masters(model):
                self._shard(model, None, [own])
        if own in self._engines:
            wrapper = _optimizers.OfEngine(self._engines[own])
        else:
            wrapper = optimizer if type(optimizer) is _optimizers.Stepped else _optimizers.Stepped(own)
            wrapper.updates_the_unused = _models.follows_deepspeed(self.zero)
            wrapper.after_step = self._after_step
        frameworks.adopt(own)
        self._optimizers = [*(each for each in self._optimizers if _optimizers.inner(each) is not own), wrapper]
        return wrapper

    def free_memory(self, *objects: Any) -> Any:
        self._engines = {}
        self._has_checked_saving = False
        return super().free_memory(*objects)

    # The loop

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if self.deepspeed_engine_wrapped is not None:
            boundary = {"sync_gradients": self.sync_gradients} if _SETS_THE_BOUNDARY else {}
            self.deepspeed_engine_wrapped.backward(loss, **boundary, **kwargs)
        else:
            optimizers = map(_optimizers.inner, self._optimizers)
            share = loss / self.gradient_accumulation_steps if kwargs.pop("scale_wrt_gas", True) else loss
            _scaling.backward(optimizers, share, **kwargs)

    def _after_step(self) -> None:
        if not self._has_checked_saving:  # the optimizer's state exists only now
            self._has_checked_saving = True
            self._shardable_pairs()

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """An engine has clipped and stepped by now, as its config says. Then this only returns the norm."""
        if self.deepspeed_engine_wrapped is None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        engine = self.deepspeed_engine_wrapped.engine
        if not math.isclose(max_norm, engine.gradient_clipping() or math.inf) and max_norm != math.inf:
            warnings.warn(
                f"clip_grad_norm_({max_norm}) has no effect, as under DeepSpeed: the config's gradient_clipping "
                f"applies, which is {engine.gradient_clipping()}. Change that, or use `--set stage=3` and no config.",
                ZeroshardWarning,
                stacklevel=2,
            )
        return engine.zero_optimizer._global_grad_norm

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        if self.deepspeed_engine_wrapped is not None:
            raise ZeroshardError(
                "With a DeepSpeed config, backward() has stepped before clip_grad_value_ could clip. Use the config's "
                "gradient_clipping, or replace the config by `--set stage=3`."
            )
        super().clip_grad_value_(parameters, clip_value)

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Our reports go with the script's own values, and so at its steps."""
        super().log(values | frameworks.breakdown_numbers(*self._models), *args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with frameworks.accumulating(self.unwrap_model(model, keep_torch_compile=False)):
            yield

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Gradients are never left scaled."""

    @property
    def _tp_size(self) -> int:
        return max(self._models_tp_size, frameworks.tp_size(None, self.zero))

    def _prepare_device_mesh(self) -> Any:
        """By this, a loader gives tensor-parallel ranks the same batch."""
        if self._tp_size == 1:
            return super()._prepare_device_mesh()
        return frameworks.mesh_for_loaders(self._tp_size, self.device)

    def _prepare_ao(self, *args: Any) -> Any:
        """A model is converted to fp8 before it is sharded, and so before this."""
        return args

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """A batch that tensor-parallel ranks share counts once."""
        if self._tp_size == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        gather = self.gather

        def once(tensor: torch.Tensor) -> torch.Tensor:
            return torch.cat(gather(tensor).chunk(self.num_processes)[:: self._tp_size])

        is_objects = use_gather_object or not all(map(torch.is_tensor, _compat.tree_leaves(input_data)))
        own = [] if is_objects and self.process_index % self._tp_size else input_data
        with temporarily(self, "gather", functools.partial(recursively_apply, once)):
            return super().gather_for_metrics(own, is_objects)

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        raise ZeroshardError(
            "join_uneven_inputs needs DDP: every rank takes part in each sharded step. Give the ranks equally many "
            "batches, as prepared loaders do with even_batches=True."
        )


def _unwrapped(item: Any) -> Any:
    return item.module if isinstance(item, _wrapping.Replicated | DeepSpeedEngine) else item


def _is_ordinary(param: nn.Parameter) -> bool:
    return frameworks.original_class(param) is nn.Parameter


def _is_deepspeeds_schedule(item: Any) -> bool:
    return type(item).__name__ in VALID_LR_SCHEDULES


def _plugin(given: dict[str, Any], zero: _settings.Source) -> Any:
    """Take the script's plug-in out of its arguments. Without one, an earlier Accelerator's or the environment's."""
    plugins = [given.pop(name) for name in ("deepspeed_plugin", "deepspeed_plugins") if name in given]
    plugins = [each for each in plugins if each is not None]
    if len(plugins) > (zero is None) or any(not hasattr(each, "deepspeed_config") for each in plugins):
        raise ZeroshardError(
            "Pass either `zero` or one DeepSpeedPlugin. For a second model with a config of its own, call "
            "deepspeed.initialize()."
        )
    if plugins or zero is not None:
        return next(iter(plugins), None)
    return _plugins.shown() or _plugins.from_the_environment()


def _refuse_rivals(given: dict[str, Any]) -> None:
    if (plugin := given.get("fsdp_plugin")) is not None:
        strategy = getattr(plugin, "sharding_strategy", None) or getattr(plugin, "reshard_after_forward", None)
        _settings.refuse_fsdp("`fsdp_plugin`", strategy)
    _settings.refuse_fsdps_variable()
    for name in _RIVAL_ARGUMENTS:
        if given.get(name) is not None:
            raise ZeroshardError(f"`{name}` cannot be combined with zeroshard. Drop it.")
    for name in filter(_settings.is_set, _RIVAL_VARIABLES):
        raise ZeroshardError(
            f"{name} is set, for a kind of parallelism that zeroshard cannot be combined with. Unset it."
        )


def _precision(given: dict[str, Any]) -> str | None:
    stated = given.get("mixed_precision")
    earlier = AcceleratorState._shared_state.get("_mixed_precision")
    name = str(stated or earlier or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")).lower()
    if name == "no":
        return "fp32" if stated else None  # `accelerate launch` sets the variable whether it was asked to or not
    if name not in ("bf16", "fp16", "fp8"):
        raise ZeroshardError(f"mixed_precision={name!r} is not supported. Choose 'no', 'bf16', 'fp16' or 'fp8'.")
    return name


def _accumulation_steps(given: dict[str, Any]) -> int | None:
    plugin = given.get("gradient_accumulation_plugin")
    return given.get("gradient_accumulation_steps") if plugin is None else plugin.num_steps
