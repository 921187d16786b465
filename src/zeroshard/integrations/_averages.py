"""Under `--drop-in`, diffusers' moving average may be copied into the model on the main process alone.

Its examples do that to validate and to save. Under DDP it changes only that rank's weights, and so it does here: the
rank has whole, plain parameters of its own until `restore`, and the shards stay as they are.
"""

from __future__ import annotations

import atexit
import contextlib
from collections.abc import Callable, Iterable

import torch

from zeroshard import unsharding
from zeroshard.engine.param import state_of
from zeroshard.integrations import _models

Edit = Callable[[list[torch.Tensor]], None]
_own_weights = contextlib.ExitStack()
atexit.register(_own_weights.close)


def copy_to(edit: Edit, parameters: Iterable[torch.Tensor]) -> None:
    params = list(parameters)
    prepared = list(filter(None, map(state_of, params)))
    if prepared and not _models.all_have_come(prepared[0].bucket.context.session, "copy_to()"):
        for p in prepared:
            _own_weights.enter_context(unsharding.plain(p, keeps_edits=False))
    edit(params)


def restore(edit: Edit, parameters: Iterable[torch.Tensor]) -> None:
    edit(list(parameters))
    _own_weights.close()
