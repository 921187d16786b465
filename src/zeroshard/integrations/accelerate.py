"""An `Accelerator` that shards where Accelerate's would wrap in DDP."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import zeroshard
from zeroshard import Config, ZeroshardError, ZeroshardWarning, _compat, autotp, configfile
from zeroshard.config import resolve
from zeroshard.configfile import Arguments, ConfigFile
from zeroshard.engine.engine import engines_in
from zeroshard.engine.staging import staging_of
from zeroshard.integrations import _extras, _models, _pretrained, _scaling, _settings
from zeroshard.optim.adoption import adopt

_OVERRIDDEN = "prepare prepare_model prepare_optimizer backward no_sync unscale_gradients get_state_dict save_state"
_HOOKS = [f"Accelerator.{name}" for name in (*_OVERRIDDEN.split(), "load_state", "register_load_state_pre_hook")]
_extras.require("accelerate", "accelerate", [*_HOOKS, "optimizer.AcceleratedOptimizer.step_was_skipped"])
_extras.require("accelerate.utils.deepspeed", "accelerate", ["DummyOptim", "DummyScheduler"])

import accelerate  # noqa: E402
from accelerate.optimizer import AcceleratedOptimizer  # noqa: E402
from accelerate.scheduler import AcceleratedScheduler  # noqa: E402
from accelerate.state import AcceleratorState  # noqa: E402
from accelerate.utils import GradScalerKwargs, recursively_apply  # noqa: E402
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler  # noqa: E402

# `accelerate.utils` offers the two dummies only where DeepSpeed is installed.
__all__ = ["Accelerator", "DummyOptim", "DummyScheduler"]

_RIVAL_ARGUMENTS = ("deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "torch_tp_plugin", "parallelism_config")
_RIVAL_VARIABLES = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")
_SCHEDULER = "scheduler.bin"
_WORTH_A_WARNING = 1 << 28  # bytes of weights


class Accelerator(accelerate.Accelerator):
    """Takes Accelerate's arguments, and `zero`: a `Config`, or the path of a DeepSpeed or Accelerate file.

    Without `zero` it uses a `deepspeed_plugin`'s settings, the file of `zeroshard launch`, or zeroshard's defaults.
    """

    def __init__(self, *args: Any, zero: _settings.Source = None, **kwargs: Any) -> None:
        given = dict(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        plugin = given.pop("deepspeed_plugin", None)
        config = _source(zero, plugin)
        _refuse_rivals(given)
        self._is_unstated = plugin is None and _settings.is_unstated(zero)
        self._arguments = Arguments(precision=_precision(given), accumulation_steps=_accumulation_steps(given))
        handler = next(
            (each for each in given.get("kwargs_handlers") or () if isinstance(each, GradScalerKwargs)), None
        )
        self._scaler_settings = handler and handler.to_kwargs()
        config = _settings.settle(config, self._arguments)

        given["mixed_precision"] = "no" if config.precision == "fp32" else config.precision
        given["cpu"] = given.get("cpu") or _settings.ranks_share_cpus()
        super().__init__(**given)
        if self.num_processes != _settings.launched_ranks():
            raise ZeroshardError(
                f"The job has {_settings.launched_ranks()} ranks, but Accelerate was set up earlier for "
                f"{self.num_processes}. Create this Accelerator first, or pass cpu=True to the earlier PartialState."
            )
        self._saving: _Saving | None = None
        self._trained: list[nn.Module] = []  # the models that DDP would wrap
        self._has_checked_saving = False
        self._plugins_config = plugin and copy.deepcopy(plugin.deepspeed_config)
        if plugin is not None:
            self.state.__class__ = _StateWithPlugin
            self.state.scripts_plugin = plugin
        self._configure(config)
        _pretrained.expect(plugin and config)

    def _configure(self, config: Config) -> None:
        self.zero = _scaling.with_scaler(_settings.settle(config, self._arguments), self._scaler_settings)
        self.native_amp = self.zero.precision != "fp32"  # on the CPU, Accelerate would leave fp16 off
        self.scaler = _scaling.ScalerView.of(self.zero)
        self._fill(Arguments(ranks=self.num_processes))

    def _follow_plugin(self) -> None:
        """Scripts fill in their plug-in's config, as with the batch size, before they prepare."""
        if self._plugins_config is not None and self.state.scripts_plugin.deepspeed_config != self._plugins_config:
            self._plugins_config = copy.deepcopy(self.state.scripts_plugin.deepspeed_config)
            self._configure(_source(None, self.state.scripts_plugin))

    def _fill(self, arguments: Arguments) -> ConfigFile | None:
        if self.zero.file is None:
            return None
        file = self.zero.file.fill(arguments)
        if file.accumulation_steps:
            self.gradient_accumulation_steps = file.accumulation_steps
        return file

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        self._follow_plugin()
        file = self._fill(Arguments(micro_batch_size=self._micro_batch_size(args), ranks=self.num_processes))
        built = {id(item): _build_optimizer(file, item) for item in args if isinstance(item, DummyOptim)}
        items = [built.get(id(item), item) for item in args]
        optimizers = [item for item in items if isinstance(item, Optimizer)]
        # Models go first, each with its optimizer, which `zeroshard.prepare` then checks across the ranks.
        for item, place in zip(items, device_placement or [None] * len(items), strict=False):
            if isinstance(item, nn.Module):
                self._shard(item, place, next(iter(_optimizers_of(item, optimizers)), None))
        scheduled = {id(item.optimizer) for item in args if isinstance(item, DummyScheduler)}
        for old, item in zip(args, items, strict=True):
            if file and isinstance(item, Optimizer) and not isinstance(item, AcceleratedOptimizer):
                configfile.follow(file, item, compare=old is item, schedule=id(old) not in scheduled)

        prepared = super().prepare(*items, device_placement=device_placement)
        results = list(prepared) if len(items) > 1 else [prepared]
        wrappers = {id(old): new for old, new in zip(args, results, strict=True)}
        for at, item in enumerate(results):
            if isinstance(item, DummyScheduler):
                results[at] = self._build_scheduler(file, item, wrappers.get(id(item.optimizer)))
        return tuple(results) if len(items) > 1 else results[0]

    def _micro_batch_size(self, items: Sequence[Any]) -> int | None:
        """Of the loaders that come with an optimizer, any may be the one for training."""
        if self.zero.file is None or not any(isinstance(item, Optimizer | DummyOptim) for item in items):
            return None
        parts = self.num_processes if self.split_batches else 1
        sizes = [item.batch_size // parts for item in items if isinstance(item, DataLoader) and item.batch_size]
        return self.zero.file.micro_batch_size if self.zero.file.micro_batch_size in sizes else min(sizes, default=None)

    def _build_scheduler(self, file: ConfigFile | None, dummy: DummyScheduler, optimizer: Any) -> AcceleratedScheduler:
        if not isinstance(optimizer, AcceleratedOptimizer):
            raise ZeroshardError("A DummyScheduler needs its optimizer. Pass both in one call of prepare().")
        if file is not None and file.has_scheduler:
            known = Arguments(warmup_steps=dummy.warmup_num_steps or None, total_steps=dummy.total_num_steps)
            rest = Arguments(lr=optimizer.param_groups[0]["lr"], warmup_steps=dummy.warmup_num_steps)
            scheduler = file.fill(known).suggest(rest).build_scheduler(optimizer.optimizer)
        elif dummy.lr_scheduler_callable is not None:
            scheduler = dummy.lr_scheduler_callable(optimizer.optimizer)
        else:
            raise ZeroshardError(
                "A DummyScheduler stands for a config file's `scheduler` section, and there is none. "
                "Pass such a file as `zero=`, or use a real scheduler."
            )
        # Its counts are in optimizer steps. Without split_batches, Accelerate would step it once for each rank.
        self._schedulers.append(AcceleratedScheduler(scheduler, optimizer, split_batches=True))
        return self._schedulers[-1]

    def _shard(self, model: nn.Module, device_placement: bool | None, optimizer: Optimizer | None) -> None:
        params = list(model.parameters())
        if not params:
            return
        self._follow_stagings_options(model)
        places = self.device_placement if device_placement is None else device_placement
        if places and self.zero.device is None and any(type(param) is not nn.Parameter for param in params):
            model.to(self.device)  # bitsandbytes quantises as it moves. Other models move bucket by bucket
        _models.prepare_once(model, optimizer, _models.on_device(self.zero, self.device if places else None))
        for wrapper in self._optimizers:
            adopt(wrapper.optimizer)

    def _follow_stagings_options(self, model: nn.Module) -> None:
        if self._is_unstated and (staging := staging_of(model)) is not None:
            self._is_unstated = False
            self._configure(staging.config)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self._follow_stagings_options(model)
        if evaluation_mode and self.zero.stage < 3 and not _models.is_prepared(model):  # there is nothing to shard
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        self._shard(model, device_placement, None)
        if not (evaluation_mode or model in self._trained) and any(p.requires_grad for p in model.parameters()):
            self._trained.append(model)
        # Accelerate still lists and compiles it. It must add no DDP, and no autocast, which the model now has.
        with _set(self, "native_amp", self.native_amp and not _models.is_prepared(model)):
            return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> AcceleratedOptimizer:
        wrapper = optimizer if isinstance(optimizer, _Optimizer) else _Optimizer(_inner(optimizer))
        wrapper.after_step = self._after_step
        adopt(wrapper.optimizer)
        if wrapper not in self._optimizers:
            self._optimizers.append(wrapper)
        return wrapper

    def _after_step(self) -> None:
        if not self._has_checked_saving:  # the optimizer's state exists only now
            self._has_checked_saving = True
            self._shardable_pairs()
        if self.ddp_handler is None or self.ddp_handler.broadcast_buffers:
            for model in self._trained:
                _models.share_buffers(model)

    def free_memory(self, *objects: Any) -> Any:
        self._trained = []
        self._has_checked_saving = False
        return super().free_memory(*objects)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        _scaling.backward(map(_inner, self._optimizers), loss / self.gradient_accumulation_steps, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with _models.accumulating(model, self.zero):
            yield

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Gradients are never left scaled."""

    @property
    def _tp_size(self) -> int:
        return autotp.size_in(self.zero)

    def _prepare_device_mesh(self) -> Any:
        """By this, a loader gives tensor-parallel ranks the same batch."""
        return autotp.mesh_for_loaders(self.zero, self.device) if self._tp_size > 1 else super()._prepare_device_mesh()

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """A batch that tensor-parallel ranks share counts once."""
        if self._tp_size == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        gather = self.gather

        def once(tensor: torch.Tensor) -> torch.Tensor:
            return torch.cat(gather(tensor).chunk(self.num_processes)[:: self._tp_size])

        is_objects = use_gather_object or not all(map(torch.is_tensor, _compat.tree_leaves(input_data)))
        own = [] if is_objects and self.process_index % self._tp_size else input_data
        with _set(self, "gather", functools.partial(recursively_apply, once)):
            return super().gather_for_metrics(own, is_objects)

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        raise ZeroshardError(
            "join_uneven_inputs needs DDP: every rank takes part in each sharded step. Give the ranks equally many "
            "batches, as prepared loaders do with even_batches=True."
        )

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole weights in host memory. One rank may call this alone, unless the config has `autotp_size`."""
        exact = self._saving is _Saving.WHOLE  # training will go on from these very weights
        if self._tp_size > 1 and _models.is_prepared(model):
            return _models.joined_state(self.unwrap_model(model), self._writes, exact)
        if self._saving is not None and not self._writes:  # save_state asks on every rank
            return {}
        return _models.host_state(self.unwrap_model(model) if unwrap else model, exact=exact)

    @property
    def _writes(self) -> bool:
        return self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process

    def save_state(
        self, output_dir: str | None = None, safe_serialization: bool = True, *, sharded: bool = True, **kwargs: Any
    ) -> Path:
        """Accelerate's folder, with a sharded checkpoint of each model in place of `optimizer.bin`.

        With `sharded=False`, or if the main process calls this alone, the folder is Accelerate's own.
        """
        may_shard = sharded and not self.project_configuration.save_on_each_node
        pairs = self._shardable_pairs() if may_shard and self._all_are_saving() else {}
        whole = self._optimizers if self._writes and not pairs else []
        with _set(self, "_optimizers", whole), _set(self, "_saving", _Saving.SHARDED if pairs else _Saving.WHOLE):
            folder = Path(super().save_state(output_dir, safe_serialization, **kwargs))
        for index in range(len(self._models)):
            if index in pairs:
                zeroshard.save(_shards(folder, index), *pairs[index])
            elif self._writes and _shards(folder, index).is_dir():  # left by an earlier save, and would be preferred
                shutil.rmtree(_shards(folder, index))
        return folder

    def _all_are_saving(self) -> bool:
        """Scripts for DDP save on the main process alone, and those for DeepSpeed on all."""
        engines = [engine for model in self._models for engine in engines_in(model)]
        if not engines or _models.all_have_come(engines[0].context.sessions[-1], "save_state()"):
            return True
        if self._writes and sum(engine.nbytes for engine in engines) > _WORTH_A_WARNING:
            warnings.warn(
                "save_state() was called on the main process alone, which therefore gathers the optimizer's whole "
                "state in its host's memory. Call it on every rank, and each writes only its shards.",
                ZeroshardWarning,
                stacklevel=3,
            )
        return False

    def _shardable_pairs(self) -> dict[int, tuple[nn.Module, list[Optimizer]]]:
        """As `_pairs`, and empty too if a sharded checkpoint cannot hold them. Every rank calls this."""
        pairs = self._pairs()
        otherwise = "Checkpoints will be pickles, for which the main process gathers the optimizer's whole state."
        return pairs if all(_models.can_save_sharded(*pair, otherwise) for pair in pairs.values()) else {}

    def load_state(self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        """Load a folder of this class's `save_state`, or of Accelerate's own under DDP or DeepSpeed."""
        pairs = self._pairs()
        optimizers = list(self._optimizers)
        schedulers = list(self._schedulers)

        def load_shards(models: list[nn.Module], folder: str) -> None:
            found = {index: shards for index in pairs if (shards := _saved_shards(Path(folder), index))}
            if pairs and len(found) == len(pairs):
                for index, pair in pairs.items():
                    extra = zeroshard.load(found[index], *pair, random_state=False)
                    # DeepSpeed keeps a scheduler of its own in its checkpoint.
                    if extra and extra.get("lr_scheduler") and not Path(folder, _SCHEDULER).exists() and schedulers:
                        schedulers.pop(0).load_state_dict(extra["lr_scheduler"])
                # Accelerate loads whatever is left in these lists.
                paired = [self._models[index] for index in pairs]
                models[:] = [model for model in models if model not in paired]
                optimizers.clear()

        self.wait_for_everyone()  # the main process may still be writing
        with (
            self.register_load_state_pre_hook(load_shards),
            _set(self, "_optimizers", optimizers),
            _set(self, "_schedulers", schedulers),
        ):
            super().load_state(input_dir, load_kwargs, **kwargs)

    def _pairs(self) -> dict[int, tuple[nn.Module, list[Optimizer]]]:
        """Each trained model, by its index, with its optimizers. Empty if an optimizer spans several models."""
        models = [self.unwrap_model(model, keep_torch_compile=False) for model in self._models]
        found = {index: (model, _optimizers_of(model, self._optimizers)) for index, model in enumerate(models)}
        placed = sum(len(own) for _, own in found.values()) == len(self._optimizers)
        return {index: pair for index, pair in found.items() if pair[1] and placed}


class _Saving(enum.Enum):
    """What `save_state` is writing."""

    SHARDED = enum.auto()
    WHOLE = enum.auto()


class _StateWithPlugin(AcceleratorState):
    """Scripts read their DeepSpeedPlugin back from `accelerator.state`. Accelerate goes by `distributed_type`."""

    @property
    def deepspeed_plugin(self) -> Any:
        return self.scripts_plugin


class _Optimizer(AcceleratedOptimizer):
    """Accelerate's wrapper, without its scaler and its round trip of the whole state through `state_dict`."""

    after_step: Callable[[], None] | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        super().step(closure)
        if self.gradient_state.sync_gradients and self.after_step is not None:
            self.after_step()

    @property
    def step_was_skipped(self) -> bool:
        return getattr(self.optimizer, "step_was_skipped", False)

    @property
    def loss_scale(self) -> float:
        return getattr(self.optimizer, "loss_scale", 1.0)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"after_step": None}


def _inner(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def _optimizers_of(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    own = set(model.parameters())
    return [_inner(optimizer) for optimizer in optimizers if _models.parameters_of(optimizer) <= own]


def _shards(folder: Path, index: int) -> Path:
    return folder / ("zeroshard" if index == 0 else f"zeroshard_{index}")


def _saved_shards(folder: Path, index: int) -> Path | None:
    """Those of `save_state`, or DeepSpeed's."""
    candidates = _shards(folder, index), folder / ("pytorch_model" if index == 0 else f"pytorch_model_{index}")
    return next((each for each in candidates if each.is_dir()), None)


@contextlib.contextmanager
def _set(owner: object, name: str, value: Any) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


def _build_optimizer(file: ConfigFile | None, dummy: DummyOptim) -> Optimizer:
    if file is None:
        raise ZeroshardError(
            "A DummyOptim stands for a config file's `optimizer` section, and there is no file. "
            "Pass one as `zero=`, or use a real optimizer."
        )
    values = Arguments(lr=dummy.lr, weight_decay=dummy.weight_decay, **_only(dummy.kwargs, "betas", "eps"))
    # The dummy's own defaults fill an "auto", but contradict nothing.
    blank = DummyOptim(())
    unstated: dict[str, Any] = {key: None for key in ("lr", "weight_decay") if vars(dummy)[key] == vars(blank)[key]}
    return file.fill(dataclasses.replace(values, **unstated)).suggest(values).build_optimizer(dummy.params)


def _only(values: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _source(zero: _settings.Source, plugin: Any) -> Config:
    if plugin is None:
        return resolve(zero, {})
    if zero is not None or not hasattr(plugin, "deepspeed_config"):
        raise ZeroshardError("Pass either `zero` or one DeepSpeedPlugin as `deepspeed_plugin`.")
    return _settings.from_deepspeed(plugin.deepspeed_config, "deepspeed_plugin")


def _refuse_rivals(given: dict[str, Any]) -> None:
    for name in _RIVAL_ARGUMENTS:
        if given.get(name) is not None:
            raise ZeroshardError(f"`{name}` cannot be combined with zeroshard. Drop it, and pass zero=Config(stage=3).")
    for name in _RIVAL_VARIABLES:
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
            raise ZeroshardError(
                f"ACCELERATE_USE_{name} is set, as `accelerate launch` does for such a file, so two libraries would "
                "shard one model. Start the job with: zeroshard launch --drop-in --config FILE script.py"
            )


def _precision(given: dict[str, Any]) -> str | None:
    stated = given.get("mixed_precision")
    name = str(stated or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")).lower()
    if name == "no":
        return "fp32" if stated else None  # `accelerate launch` sets the variable whether it was asked to or not
    if name not in ("bf16", "fp16"):
        raise ZeroshardError(f"mixed_precision={name!r} is not supported. Choose 'no', 'bf16' or 'fp16'.")
    return name


def _accumulation_steps(given: dict[str, Any]) -> int | None:
    plugin = given.get("gradient_accumulation_plugin")
    return given.get("gradient_accumulation_steps") if plugin is None else plugin.num_steps
