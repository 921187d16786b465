"""transformers' `TrainingArguments` with a DeepSpeed config, and without DeepSpeed."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from accelerate.utils.deepspeed import HfDeepSpeedConfig
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from zeroshard import Config
from zeroshard.config import resolve
from zeroshard.integrations import _plugins, _pretrained, _settings


def post_init(args: Any, stock_post_init: Callable[[], None]) -> None:
    """Finish the arguments as for DDP. Then give them the config's objects, which scripts read and edit."""
    if args.fsdp:
        _settings.refuse_fsdp("`fsdp`", args.fsdp)
    _settings.refuse_fsdps_variable()
    args.use_cpu = args.use_cpu or _settings.ranks_share_cpus()
    _plugins.stop_starting_deepspeed()
    with _settings.temporarily(args, "deepspeed", None), _settings.deepspeed_hidden():
        stock_post_init()

    scripts_own = stated(args)
    if args.deepspeed:
        plugin = _plugins.of(_holder(_settings.as_dict(args.deepspeed)))
    elif (from_the_environment := _plugins.from_the_environment()) is not None:
        plugin = _plugins.of(_holder(from_the_environment.deepspeed_config))
    else:
        plugin = _plugins.for_file(resolve(None, {}), _holder)
    if plugin is not None:
        plugin.set_mixed_precision(precision(args) or "no")
        if isinstance(plugin.hf_ds_config, HfTrainerDeepSpeedConfig):
            plugin.hf_ds_config.trainer_config_process(args)
        if scripts_own is None:  # the launcher's file is for all the job's loops
            _plugins.note_trainers_values(plugin)
        _plugins.mark_as_read(plugin)
        args.deepspeed_plugin = plugin
        args.hf_deepspeed_config = plugin.hf_ds_config
    _pretrained.expect(scripts_own, plugin)


def stated(args: Any) -> Config | None:
    """The DeepSpeed config that the script or `accelerate launch` has given, as the script has left it."""
    if _plugins.is_unread(args.deepspeed_plugin):
        return _plugins.read(args.deepspeed_plugin, batch=False)
    if args.deepspeed:
        return _settings.from_deepspeed(args.deepspeed, "deepspeed")
    plugin = _plugins.from_the_environment()
    return plugin and _plugins.read(plugin, batch=False)


def precision(args: Any) -> str | None:
    """That of the weights and of autocast, which under fp8 is bf16."""
    name = stated_precision(args)
    return {"no": None, "fp8": "bf16"}.get(name, name)


def stated_precision(args: Any) -> str:
    """Before version 5, transformers keeps that of `accelerate launch` in the environment alone."""
    name = getattr(args, "mixed_precision", None) or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    return "fp16" if args.fp16 else "bf16" if args.bf16 else name


def _holder(content: dict[str, Any]) -> HfDeepSpeedConfig:
    """Its own constructor would ask for DeepSpeed, and have transformers load models by DeepSpeed's means."""
    if not issubclass(HfTrainerDeepSpeedConfig, HfDeepSpeedConfig):  # as where neither DeepSpeed nor the drop-in is
        return HfDeepSpeedConfig(dict(content))
    holder = object.__new__(HfTrainerDeepSpeedConfig)
    HfDeepSpeedConfig.__init__(holder, dict(content))
    holder._dtype = None
    holder.mismatches = []
    return holder
