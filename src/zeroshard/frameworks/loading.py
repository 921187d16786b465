"""Models that a framework builds or loads sharded, and that nobody may ever prepare."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from zeroshard import _patches
from zeroshard.api import startup
from zeroshard.api.building import sharded_init
from zeroshard.api.unsharding import gathered
from zeroshard.config import Config
from zeroshard.engine import attachments
from zeroshard.engine.engine import engine_for
from zeroshard.engine.param import state_of
from zeroshard.engine.setup import staging
from zeroshard.frameworks import lending, own_weights, together
from zeroshard.process import hardware
from zeroshard.tensor.sharded import ShardedParameter, with_addresses


def connect(config: Config) -> None:
    """Start the process group if need be, and reach the other ranks. Every rank calls this, and it blocks."""
    startup.join(config, {}, hardware.local_device())


def build_sharded(config: Config, build: Callable[[], Any], identity: str) -> Any:
    """Return what `build` gives: sharded if all ranks build the same model now, and whole for a rank that is alone."""
    session = startup.join(config, {}, hardware.local_device()).session
    if not together.are_all_here(session, "from_pretrained()", identity):
        return build()
    with sharded_init(config):
        built = build()
    model = built[0] if isinstance(built, tuple) else built
    if (found := staging.staging_of(model)) is not None:
        found.context.lone_edits = own_weights.LoadedWeights(found.context)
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
    """Make a model whole for a DDP of the script's own, which must hook the parameters that forward will use."""
    _make_whole(module)
    construct(wrapper, module, *args, **kwargs)


def _before_call(undo: contextlib.ExitStack, model: nn.Module, args: object) -> None:
    """Make a model whole if it is still not prepared once training is under way, as a frozen text encoder is.

    It never will be, and each use of its weights would fetch them anew.
    """
    found = staging.staging_of(model)
    if found is None or found.context.session.steps:
        undo.close()
        _make_whole(model)


def config_of_sharded_init(model: nn.Module) -> Config | None:
    """Return the options with which a model was built sharded, if it was, and is not prepared yet."""
    found = staging.staging_of(model)
    return None if found is None else found.config


@contextlib.contextmanager
def whole_for_an_edit(params: list[Any], is_wanted: bool) -> Iterator[bool]:
    """Make the parameters plain and whole within the block, if an edit `is_wanted` and every rank has come to make it.

    It gives whether that is so. Otherwise they only get addresses, since they read as whole ones anywhere.
    """
    if not is_wanted or not (staging.is_building() or _all_have_come_to_edit(params)):
        with with_addresses(params), lending.at_hand(params):
            yield False
        return
    staged = {param: param._staging for param in params if isinstance(param, staging.StagedParameter)}
    for param in staged:
        staging.unstage(param)
    with gathered(params):
        yield True
    for param, its_staging in staged.items():
        its_staging.shard(param)


def _all_have_come_to_edit(params: list[torch.Tensor]) -> bool:
    """Below stage 3 DeepSpeed's `GatheredParameters` does nothing, so one rank alone may enter it."""
    sharded = next((param for param in params if isinstance(param, ShardedParameter)), None)
    if sharded is None:
        return False
    p = state_of(sharded)
    if p is None or engine_for(p).config.stage == 3:
        return True
    return together.are_all_here(p.bucket.context.session, "GatheredParameters", len(params))
