"""Under the drop-in at stage 3, `from_pretrained` and `from_config` shard a model as they build it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from zeroshard import Config, _patches
from zeroshard.api import startup
from zeroshard.comm.connect import Connection
from zeroshard.config import is_left_to_defaults, resolve
from zeroshard.engine import attachments
from zeroshard.engine.setup import staging
from zeroshard.integrations import _own_weights, _settings, _together
from zeroshard.process import hardware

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


def _connect(config: Config) -> Connection:
    global _has_connected
    if not dist.is_initialized():
        _excuse_next_init()
    _has_connected = True
    return startup.join(config, {}, hardware.local_device())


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
    config = None if staging.is_building() or torch.get_default_device().type == "meta" else _config()
    if config is None or not _together.all_have_come(_connect(config).session, "from_pretrained()", identity):
        return build()
    with zeroshard.sharded_init(config):
        built = build()
    model = built[0] if isinstance(built, tuple) else built
    if (found := staging.staging_of(model)) is not None:
        found.context.lone_edits = _own_weights.LoadedWeights(found.context)
        _patches.wrap_ddp_constructor(_whole_for_ddp)
        undo = contextlib.ExitStack()
        hook = attachments.hook(torch.compiler.disable(functools.partial(_before_call, undo)))
        undo.enter_context(model.register_forward_pre_hook(hook, prepend=True))
    return built


def _make_whole(model: nn.Module) -> None:
    for param in model.parameters():
        if isinstance(param, staging.StagedParameter) and param._staging.context.lone_edits is not None:
            staging.unstage(param)


def _whole_for_ddp(
    construct: Callable[..., None], wrapper: Any, module: nn.Module, /, *args: Any, **kwargs: Any
) -> None:
    """The script trains this model in a DDP of its own, which must hook the parameters that forward will use."""
    _make_whole(module)
    construct(wrapper, module, *args, **kwargs)


def _before_call(undo: contextlib.ExitStack, model: nn.Module, args: object) -> None:
    """A model that is still not prepared once training is under way, such as a frozen text encoder, never will be.

    Each use of its weights would fetch them anew, so it becomes whole, as the script expects it to be.
    """
    found = staging.staging_of(model)
    if found is None or found.context.session.steps:
        undo.close()
        _make_whole(model)
