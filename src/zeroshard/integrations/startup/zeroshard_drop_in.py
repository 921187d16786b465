"""The drop-in: what a process does so that an unchanged script is sharded, or is told that it is not.

It runs as Python starts, in every process of a command, so it imports next to nothing. Nor is torch imported ahead of
the script, which may set its environment first. Each library is taken over once the script has imported it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

DEEPSPEED_VERSION = "0.20.4"  # whose behaviour the stand-in has
EXPECTED = "ZEROSHARD_EXPECTED_CONFIG"  # the path of a file that the job is expected to shard by
_RANKS_PROCESS = "ZEROSHARD_RANKS_PROCESS"
_PACKAGE = "zeroshard.integrations"
_is_in_force = False
_has_parents_group = False
_has_checked_use = False


def _ours(name: str) -> Any:
    """Only what takes over calls this."""
    try:
        settings: Any = importlib.import_module(f"{_PACKAGE}._settings")
    except ModuleNotFoundError as error:
        if error.name != "zeroshard":
            raise
        raise ImportError(
            f"`zeroshard run` has started {sys.executable}, which lacks zeroshard. Install it there."
        ) from None
    settings.drop_in = sys.modules[__name__]
    return importlib.import_module(f"{_PACKAGE}.{name}")


def environment() -> dict[str, str]:
    """The variables that put the drop-in in force in a process, and in those that it starts."""
    folder = os.path.dirname(os.path.abspath(__file__))
    firsts = {"PYTHONPATH": folder, "PATH": os.path.join(folder, "bin")}
    paths = {name: os.pathsep.join(filter(None, (first, os.environ.get(name)))) for name, first in firsts.items()}
    return paths | {"ZEROSHARD_PYTHON": sys.executable}


def take_over() -> None:
    global _is_in_force
    _is_in_force = True
    is_a_worker()
    os.register_at_fork(after_in_child=_note_fork)
    sys.meta_path.insert(0, _Finder(_TAKE_OVER | _WATCH_STEPS, is_deepspeed=True))


def watch() -> None:
    """Without the drop-in: only say so if the launcher's settings are not used."""
    sys.meta_path.insert(0, _Finder(_WATCH_STEPS, is_deepspeed=False))


def is_a_worker() -> bool:
    """Whether this is a process that a rank has started, such as a loader's worker. It has that rank's variables."""
    if _has_parents_group:
        return True
    rank = " ".join(os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"))
    process, _, its_rank = os.environ.get(_RANKS_PROCESS, "").partition(":")
    if its_rank == rank and process != str(os.getpid()) and "RANK" in os.environ:
        return not _has_a_group()
    os.environ[_RANKS_PROCESS] = f"{os.getpid()}:{rank}"
    return False


def _has_a_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_initialized()


def _note_fork() -> None:
    global _has_parents_group
    _has_parents_group = _has_a_group()


class _Finder:
    """Calls a function on each of some modules once it has been imported, and may stand in for DeepSpeed's package."""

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

    def find_distributions(self, context: Any) -> Iterator[Any]:
        if self._is_deepspeed and (context.name or "deepspeed").lower() == "deepspeed" and context.path is sys.path:
            yield _distribution()

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _ours("deepspeed._standing_in").fill(module)


def _distribution() -> Any:
    """What `importlib.metadata` tells of DeepSpeed, which the frameworks ask before they import it."""
    from importlib import metadata

    class DeepSpeed(metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            fields = f"Name: deepspeed\nVersion: {DEEPSPEED_VERSION}\nSummary: zeroshard's stand-in for DeepSpeed\n"
            return {"METADATA": f"Metadata-Version: 2.1\n{fields}", "top_level.txt": "deepspeed\n"}.get(filename)

        def locate_file(self, path: Any) -> Any:
            return importlib.import_module("pathlib").Path(__file__).with_name(str(path) or "deepspeed")

    return DeepSpeed()


def warn_if_unused(*_: object) -> None:
    """At the first optimizer step, or else at the end."""
    global _has_checked_use
    if _has_checked_use or os.environ.get("RANK", "0") != "0":
        return
    _has_checked_use = True
    config = os.environ.get(EXPECTED)
    engine = sys.modules.get("zeroshard.engine.engine")
    has_sharded = engine is not None and engine.Engine.made
    reader = sys.modules.get("zeroshard.configfile")
    if config and not (reader and reader.is_used(config)):
        problem = f"{config} has not been used"
    elif os.environ.get("ZEROSHARD_OPTIONS") and not (reader and has_sharded and reader.options_are_used()):
        problem = "--set has not been used"
    elif _is_in_force and not has_sharded:
        problem = "the drop-in has found nothing to take over"
    else:
        return
    if has_sharded:
        fix = "The script has settings of its own, and those apply. Remove them, or drop the launcher's."
    elif _is_in_force:
        fix = (
            "It has sharded nothing. Without Trainer, Accelerate or DeepSpeed, a script must call zeroshard.prepare(), "
            "in place of any DDP, FSDP or fully_shard."
        )
    else:
        fix = "It has sharded nothing. Add --drop-in for a script that uses Trainer, Accelerate or DeepSpeed."
    print(f"zeroshard: warning: {problem}. {fix}", file=sys.stderr, flush=True)


def give_local_rank() -> None:
    """DeepSpeed's launcher passes --local_rank. Only a script that declares the option can take it."""
    import argparse

    parse = argparse.ArgumentParser.parse_known_args

    @functools.wraps(parse)
    def parse_with_local_rank(self: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        if "deepspeed" in sys.modules:
            for action in (action for action in self._actions if action.dest == "local_rank"):
                action.default = int(os.environ.get("LOCAL_RANK", 0))
                action.required = False
        return parse(self, *args, **kwargs)

    argparse.ArgumentParser.parse_known_args = parse_with_local_rank  # type: ignore[method-assign]


def _instantiate_ours(stock: type, module: str) -> None:
    """Instances of `stock` and of its subclasses get zeroshard's class of that name as a base, just before `stock`."""

    @functools.cache
    def sharding(cls: type) -> type:
        ours = getattr(_ours(module), stock.__name__)
        if issubclass(ours, cls) or issubclass(cls, ours):
            return ours if cls is stock else cls
        return type(cls)(cls.__name__, (cls, ours), {"__module__": cls.__module__})

    stock.__new__ = staticmethod(lambda cls, *_, **__: object.__new__(sharding(cls)))  # type: ignore


def _partial_state(module: Any) -> None:
    """Without `cpu`, each rank on a machine with no accelerator would believe that it is alone."""
    init = module.PartialState.__init__

    @functools.wraps(init)
    def without_deepspeed(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        if module.PartialState._shared_state:
            return init(self, cpu, **kwargs)
        settings = _ours("_settings")
        with settings.deepspeed_hidden():
            return init(self, cpu or settings.ranks_share_cpus(), **kwargs)

    module.PartialState.__init__ = without_deepspeed


def _training_arguments(module: Any) -> None:
    post_init = module.TrainingArguments.__post_init__

    @functools.wraps(post_init)
    def without_deepspeed(self: Any) -> None:
        _ours("transformers")  # which refuses a version that is not supported
        _ours("_training_arguments").post_init(self, functools.partial(post_init, self))

    module.TrainingArguments.__post_init__ = without_deepspeed


def _pretrained_model(module: Any) -> None:
    def take_over(name: str) -> None:
        method = getattr(module.PreTrainedModel, name).__func__

        @functools.wraps(method)
        def sharding(cls: type, *args: Any, **kwargs: Any) -> Any:
            simple = [each for each in (*args, *sorted(kwargs.items())) if _is_the_same_on_all_ranks(each)]
            with _without_zero_3(module):
                return _ours("_pretrained").load(lambda: method(cls, *args, **kwargs), f"{cls.__name__} {simple}")

        setattr(module.PreTrainedModel, name, classmethod(sharding))

    take_over("from_pretrained")
    take_over("_from_config")


def _is_the_same_on_all_ranks(argument: Any) -> bool:
    """Of an argument, or a keyword with its value: whether its text tells one model from another."""
    keyword, value = argument if isinstance(argument, tuple) else ("", argument)
    return keyword != "device_map" and isinstance(value, (str, int, os.PathLike, sys.modules["torch"].dtype))


@contextlib.contextmanager
def _without_zero_3(module: Any) -> Iterator[None]:
    """A script may have replaced the function by which transformers decides to load a model by DeepSpeed's means."""
    with contextlib.ExitStack() as undo:
        for owner in (module, sys.modules["transformers.integrations.deepspeed"]):
            undo.enter_context(_ours("_settings").temporarily(owner, "is_deepspeed_zero3_enabled", lambda: False))
        yield


def _deepspeed_config(module: Any) -> None:
    """A script makes an HfDeepSpeedConfig to have models sharded as they load. transformers need not hear of it."""

    def init(self: Any, config_file_or_dict: Any) -> None:
        settings = _ours("_settings")
        reading = importlib.import_module("accelerate.utils.deepspeed").HfDeepSpeedConfig
        vars(self).update(vars(reading(dict(settings.as_dict(config_file_or_dict)))))
        _ours("_pretrained").expect(settings.from_deepspeed(config_file_or_dict, "HfDeepSpeedConfig"))

    module.HfDeepSpeedConfig.__init__ = init


_TAKE_OVER: dict[str, Callable[[Any], None]] = {
    "accelerate.state": _partial_state,
    "accelerate.accelerator": lambda module: _instantiate_ours(module.Accelerator, "accelerate"),
    "transformers.trainer": lambda module: _instantiate_ours(module.Trainer, "transformers"),
    "transformers.training_args": _training_arguments,
    "transformers.modeling_utils": _pretrained_model,
    "transformers.integrations.deepspeed": _deepspeed_config,
}
_WATCH_STEPS: dict[str, Callable[[Any], None]] = {
    "torch.optim.optimizer": lambda module: module.register_optimizer_step_pre_hook(warn_if_unused)
}
