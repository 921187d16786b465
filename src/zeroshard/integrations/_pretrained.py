"""Under `--drop-in` at stage 3, `from_pretrained` shards a model as it loads it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from zeroshard import Config, configfile, hardware, startup
from zeroshard.comm.connect import Connection
from zeroshard.config import resolve
from zeroshard.engine import attachments, staging
from zeroshard.integrations import _models

is_active = False  # whether `from_pretrained` has been taken over, or will be
_loads = itertools.count()
_scripts_config: Config | None = None


def expect(config: Config | None) -> None:
    """The script has said how to shard, or with None has left that to the launcher. Every rank calls this.

    The ranks connect now, since one of them alone may be the next to load a model.
    """
    global _scripts_config
    _scripts_config = config or _scripts_config
    if is_active and dist.is_initialized() and (config := _config()) is not None:
        _connect(config)


def _config() -> Config | None:
    """None unless models are to be sharded as they load."""
    if _scripts_config is None and configfile.handed_on() is None:
        return None
    config = _scripts_config or resolve(None, {})
    is_refused = config.file is not None and config.file.value("sharded_init") is False
    return config if config.stage == 3 and not is_refused else None


def _connect(config: Config) -> Connection:
    if not dist.is_initialized():
        _excuse_next_init()
    return startup.join(config, {}, hardware.local_device())


def _excuse_next_init() -> None:
    """We are about to start the process group, which the script may mean to do later."""
    init = dist.init_process_group

    @functools.wraps(init)
    def init_unless_started(*args: Any, **kwargs: Any) -> None:
        if not dist.is_initialized():
            init(*args, **kwargs)

    dist.init_process_group = init_unless_started


def load(from_pretrained: Callable[[], Any], name: object) -> Any:
    """Sharded if all ranks load the same model now. A rank that is alone gets it whole."""
    config = None if staging.is_building() else _config()
    if config is None:
        return from_pretrained()
    session = _connect(config).session
    if not _models.all_have_come(session, "from_pretrained()", [next(_loads), str(name)]):
        return from_pretrained()
    with zeroshard.sharded_init(config):
        loaded = from_pretrained()
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    undo = contextlib.ExitStack()
    hook = attachments.hook(torch.compiler.disable(functools.partial(_before_call, undo)))
    undo.enter_context(model.register_forward_pre_hook(hook, prepend=True))
    return loaded


def _before_call(undo: contextlib.ExitStack, model: nn.Module, args: object) -> None:
    """A model that is still not prepared once training is under way, such as a frozen text encoder, never will be.

    Each use of its weights would fetch them anew, so it becomes whole, as the script expects it to be.
    """
    found = staging.staging_of(model)
    if found is None or found.context.session.steps:
        undo.close()
        for param in model.parameters():
            staging.unstage(param)
