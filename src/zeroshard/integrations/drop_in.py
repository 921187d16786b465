"""What `zeroshard launch` does on a rank so that an unchanged script is sharded, or is told that it is not.

Nothing is imported ahead of the script, which may set its environment first. Each library is taken over once the script
has imported it. So this file runs by its path, and imports zeroshard only within functions.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "zeroshard.integrations"


def _ours(name: str) -> Any:
    """Only what takes over calls this."""
    importlib.import_module(f"{_PACKAGE}._pretrained").is_active = True  # type: ignore[attr-defined]
    return importlib.import_module(f"{_PACKAGE}.{name}")


class _Finder:
    """Calls a function on each of some modules once it has been imported, and may stand in for DeepSpeed."""

    def __init__(self, patches: dict[str, Callable[[Any], None]], is_deepspeed: bool) -> None:
        self._patches = patches
        self._is_deepspeed = is_deepspeed

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if self._is_deepspeed and name.partition(".")[0] == "deepspeed":
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if name not in self._patches:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patches[name](module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _ours("deepspeed._standing_in").fill(module)


def install(takes_over: bool, config: str) -> Callable[[], None]:
    """`config` is the path of a file that asks for sharding, or empty. Returns what to call at the script's end."""
    warn = functools.partial(_warn_if_unused, takes_over, config, said=[])
    patches: dict[str, Callable[[Any], None]] = {
        "torch.optim.optimizer": lambda module: module.register_optimizer_step_pre_hook(lambda *_: warn())
    }
    if takes_over:
        patches |= _TAKE_OVER
        _give_local_rank()
    sys.meta_path.insert(0, _Finder(patches, is_deepspeed=takes_over))
    return warn


def _warn_if_unused(takes_over: bool, config: str, said: list[bool]) -> None:
    """At the first optimizer step, or else at the end."""
    if said or os.environ.get("RANK", "0") != "0":
        return
    said.append(True)
    is_loaded = "zeroshard" in sys.modules
    if config and not (is_loaded and sys.modules["zeroshard.configfile"].is_used(config)):
        problem = f"{config} has not been used"
    elif takes_over and not (is_loaded and sys.modules["zeroshard.engine.engine"].Engine.made):
        problem = "--drop-in has found nothing to take over"
    else:
        return
    if is_loaded and sys.modules["zeroshard.engine.engine"].Engine.made:
        fix = "The script has settings of its own, and those apply. Remove them, or drop --config."
    elif takes_over:
        fix = "Nothing is sharded. Without Trainer, Accelerate or DeepSpeed, a script must call zeroshard.prepare()."
    else:
        fix = "Nothing is sharded. Add --drop-in for a script that uses Trainer, Accelerate or DeepSpeed."
    print(f"zeroshard: warning: {problem}. {fix}", file=sys.stderr, flush=True)


def _give_local_rank() -> None:
    """DeepSpeed's launcher passes --local_rank. Only a script that declares the option can take it."""
    parse = argparse.ArgumentParser.parse_known_args

    @functools.wraps(parse)
    def parse_with_local_rank(self: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        if "deepspeed" in sys.modules and self.get_default("local_rank") is not None:
            self.set_defaults(local_rank=int(os.environ.get("LOCAL_RANK", 0)))
        return parse(self, *args, **kwargs)

    argparse.ArgumentParser.parse_known_args = parse_with_local_rank  # type: ignore[method-assign]


def _instantiate_ours(stock: type, module: str, is_wanted: Callable[[], bool] = lambda: True) -> None:
    """Instances of `stock` and of its subclasses get zeroshard's class of that name as a base, just before `stock`."""

    @functools.cache
    def sharding(cls: type) -> type:
        ours = getattr(_ours(module), stock.__name__)
        if issubclass(ours, cls) or issubclass(cls, ours):
            return ours if cls is stock else cls
        return type(cls)(cls.__name__, (cls, ours), {"__module__": cls.__module__})

    stock.__new__ = staticmethod(lambda cls, *_, **__: object.__new__(sharding(cls) if is_wanted() else cls))  # type: ignore


def _accelerator(module: Any) -> None:
    _instantiate_ours(module.Accelerator, "accelerate", lambda: not _ours("_settings").wants_stock_accelerator.get())
    utils = sys.modules["accelerate.utils"]
    dummies = importlib.import_module("accelerate.utils.deepspeed")
    vars(utils).update(DummyOptim=dummies.DummyOptim, DummyScheduler=dummies.DummyScheduler)


def _training_arguments(module: Any) -> None:
    post_init = module.TrainingArguments.__post_init__

    @functools.wraps(post_init)
    def without_deepspeed(self: Any) -> None:
        settings = _ours("_settings")
        settings.init_without_deepspeed(self, functools.partial(post_init, self))
        _ours("_pretrained").expect(settings.from_deepspeed(self.deepspeed, "deepspeed") if self.deepspeed else None)

    module.TrainingArguments.__post_init__ = without_deepspeed


def _from_pretrained(module: Any) -> None:
    load = module.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(load)
    def sharding(cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        return _ours("_pretrained").load(functools.partial(load, cls, name, *args, **kwargs), name)

    module.PreTrainedModel.from_pretrained = classmethod(sharding)


def _deepspeed_config(module: Any) -> None:
    """A script makes an HfDeepSpeedConfig to have models sharded as they load. transformers need not hear of it."""

    def init(self: Any, config_file_or_dict: Any) -> None:
        reading = importlib.import_module("accelerate.utils.deepspeed").HfDeepSpeedConfig(config_file_or_dict)
        vars(self).update(vars(reading))
        _ours("_pretrained").expect(_ours("_settings").from_deepspeed(config_file_or_dict, "HfDeepSpeedConfig"))

    module.HfDeepSpeedConfig.__init__ = init


def _moving_average(module: Any) -> None:
    def take_over(name: str) -> None:
        method = getattr(module.EMAModel, name)

        @functools.wraps(method)
        def on_any_ranks(self: Any, parameters: Any) -> None:
            getattr(_ours("_averages"), name)(functools.partial(method, self), parameters)

        setattr(module.EMAModel, name, on_any_ranks)

    take_over("copy_to")
    take_over("restore")


_TAKE_OVER: dict[str, Callable[[Any], None]] = {
    "accelerate.accelerator": _accelerator,
    "transformers.trainer": lambda module: _instantiate_ours(module.Trainer, "transformers"),
    "transformers.training_args": _training_arguments,
    "transformers.modeling_utils": _from_pretrained,
    "transformers.integrations.deepspeed": _deepspeed_config,
    "diffusers.training_utils": _moving_average,
}
