"""Under the drop-in at stage 3, `from_pretrained` and `from_config` shard a model as they build it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import Config, frameworks
from zeroshard.config import is_left_to_defaults, resolve
from zeroshard.integrations import _settings

_scripts_config: Config | None = None
_scripts_plugin: Any = None
_has_connected = False


def expect(config: Config | None, plugin: Any = None) -> None:
    """The script has said how to shard, or with None has left that to the launcher. Every rank calls this.

    The ranks connect now, since one of them alone may be the next to load a model.
    """
    global _scripts_config, _scripts_plugin
    _scripts_config = config or _scripts_config
    _scripts_plugin = plugin or _scripts_plugin
    if dist.is_initialized() and (config := _config()) is not None:
        _connect(config)


def _config() -> Config | None:
    """None unless this process is to shard models as they load."""
    if _settings.drop_in is None or is_left_to_defaults(_scripts_config) or _settings.drop_in.is_a_worker():
        return None
    if _has_connected and not dist.is_initialized():  # the job has ended
        return None
    config = _scripts_config or resolve(None, {})
    is_refused = config.file is not None and config.file.value("sharded_init") is False
    is_refused |= (
        _scripts_plugin is not None and _scripts_plugin.zero_stage == 3 and not _scripts_plugin.zero3_init_flag
    )
    return config if config.stage == 3 and not is_refused else None


def _connect(config: Config) -> None:
    global _has_connected
    if not dist.is_initialized():
        _excuse_next_init()
    _has_connected = True
    frameworks.connect(config)


def _excuse_next_init() -> None:
    """We are about to start the process group, which the script may mean to do later."""
    init = dist.init_process_group

    @functools.wraps(init)
    def init_unless_started(*args: Any, **kwargs: Any) -> None:
        if not dist.is_initialized():
            init(*args, **kwargs)

    dist.init_process_group = init_unless_started


def load(build: Callable[[], Any], identity: str) -> Any:
    """Sharded if all ranks build the same model now. A rank that is alone gets it whole."""
    config = None if frameworks.is_building() or torch.get_default_device().type == "meta" else _config()
    if config is None:
        return build()
    _connect(config)
    return frameworks.build_sharded(config, build, identity)
