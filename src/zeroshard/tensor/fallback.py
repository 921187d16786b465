"""What any operation can fall back on: gather, run, and write back what changed."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.comm.health.stack import users_frame
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.tensor import collectives
from zeroshard.tensor.call import Call, flatten
from zeroshard.tensor.sharded import ShardedTensor, extent, view_of
from zeroshard.tensor.storage import ShardedStorage, editing

_EVERY_STEP = 3  # steps in a row


def read(tensor: ShardedTensor) -> torch.Tensor:
    """The tensor's values, which the caller must not change."""
    start, stop = extent(tensor)
    return view_of(tensor, _gather(tensor._sharded_storage, start, stop, tensor.device, copy=False), start)


def run_gathered(call: Call) -> Any:
    """Run the call on whole values. It blocks. If it writes to a sharded tensor, every rank must make it."""
    written = list(dict.fromkeys(call.storages_written))
    spans: dict[ShardedStorage, tuple[int, int]] = {}
    for tensor in call.sharded:
        start, stop = extent(tensor)
        low, high = spans.get(tensor._sharded_storage, (start, stop))
        spans[tensor._sharded_storage] = min(low, start), max(high, stop)
    devices = {tensor._sharded_storage: tensor.device for tensor in call.sharded}
    # A backend may send long after the call has returned, and gloo's reduce overwrites what it sends.
    communicates = call.op.namespace in collectives.NAMESPACES
    flats = {
        storage: _gather(storage, *span, devices[storage], copy=communicates or storage in written)
        for storage, span in spans.items()
    }
    originals: dict[int, torch.Tensor] = {}

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        view = view_of(tensor, flats[tensor._sharded_storage], spans[tensor._sharded_storage][0])
        originals[id(view)] = tensor
        return view

    args, kwargs = call.map(plain)
    if communicates:
        result, written = _communicate(call, args, kwargs, flats)
    else:
        result = call.op(*args, **kwargs)
    if not call.storages_written:
        return result
    _refuse_resizing(call, flatten([*args, *kwargs.values()]), originals)
    if written:
        places = [f"{storage.name} {spans[storage]}" for storage in written]
        with editing(written, call.name, [*places, *(flats[storage] for storage in written)]):
            for storage in written:
                storage.scatter(spans[storage][0], flats[storage])
    return _compat.tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _communicate(
    call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], flats: dict[ShardedStorage, torch.Tensor]
) -> tuple[Any, list[ShardedStorage]]:
    """Return a collective's result, and the storages that it has edited. See Note [Sources and receivers]."""
    session = call.sharded[0]._sharded_storage.context.session
    written = list(dict.fromkeys(call.storages_written))
    before = {storage: flats[storage].clone() for storage in written if collectives.is_rooted(call.op)}
    result = call.op(*args, **kwargs)
    if not written:  # the caller waits, as for any other tensor
        collectives.keep_until_launched(session, flats.values())
        return result, []
    with session.naming_deaths(call.name):
        collectives.wait_until_received(call.op, flatten([result]))
    if before and all(collectives.same_bits(values, flats[storage]) for storage, values in before.items()):
        return result, []
    return result, written


def _refuse_resizing(call: Call, leaves: list[Any], originals: dict[int, torch.Tensor]) -> None:
    for leaf in leaves:
        original: Any = originals.get(id(leaf))
        if original is not None and original.shape != leaf.shape:
            raise ZeroshardError(
                f"{call.name} would resize {original._sharded_storage.name}, which is sharded. Drop `out=`."
            )


def _gather(storage: ShardedStorage, start: int, stop: int, device: torch.device, copy: bool) -> torch.Tensor:
    if stop - start == storage.numel > 1 and storage.context.region is None and not _compat.in_backward():
        _note_gather(storage)
    return storage.gather(start, stop, copy, device)


def _note_gather(storage: ShardedStorage) -> None:
    """Warn, once, of a line that gathers a whole tensor on every step."""
    if storage.context.mesh.shard_size == 1 or storage.at_hand() is not None:
        return
    frame = users_frame(sys._getframe())
    if frame is None:
        return
    session = storage.context.session
    streaks = storage.context.shared.gathering_lines
    file = frame.f_code.co_filename
    line = frame.f_lineno
    last_step, length = streaks.get((file, line), (session.steps - 1, 0))
    if last_step == session.steps or length >= _EVERY_STEP:
        return
    length = length + 1 if last_step == session.steps - 1 else 1
    streaks[file, line] = session.steps, length
    if length == _EVERY_STEP:
        warnings.warn_explicit(
            f"{file}:{line} gathers the whole of {storage.name} on every step. The result is right, but it is "
            "faster to use the weight inside the model's forward, where it is gathered anyway; or to use norms and "
            "in-place operations between sharded tensors, such as `p.add_(p.grad, alpha=x)`, which gather nothing. "
            "For a moving average, prepare() the copy too. If forward needs it in fp32, name it in `keep_fp32`.",
            ZeroshardWarning,
            file,
            line,
        )
