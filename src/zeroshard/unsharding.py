"""Plain parameters again: for a while with `gathered`, or for good with `release`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.comm import joining
from zeroshard.engine import ddp
from zeroshard.engine.engine import engine_of
from zeroshard.engine.slot import Slot, slot_of
from zeroshard.errors import ZeroshardError
from zeroshard.memory import raw
from zeroshard.optim import state
from zeroshard.optim.optimizer import disown
from zeroshard.tensor.backing import editing
from zeroshard.tensor.sharded import ShardedTensor, flatten_like, whole

_RELEASING = "zeroshard.release(), having left its loop"


@contextlib.contextmanager
def gathered(module_or_parameters: nn.Module | torch.Tensor | Iterable[torch.Tensor]) -> Iterator[None]:
    """Within it, these parameters are plain, whole tensors. Edits are kept.

    One rank alone may read this way. An edit must be made alike on every rank.
    """
    source = module_or_parameters
    params = source.parameters() if isinstance(source, nn.Module) else [source] if torch.is_tensor(source) else source
    with contextlib.ExitStack() as undo:
        for slot in dict.fromkeys(filter(None, map(slot_of, params))):  # type: ignore[arg-type]
            undo.enter_context(_plain(slot))
        yield


@contextlib.contextmanager
def _plain(slot: Slot) -> Iterator[None]:
    param = slot.param
    slot.engine.lender.recall(param)
    with _compat.no_torch_function(), torch.inference_mode(False):
        other = param._unsharded()
        other.grad, before = param.grad, raw.checksum(other)
    _compat.swap(param, other)
    guard = _compat.accumulation_node(param)
    guard.register_prehook(functools.partial(_refuse_backward, slot.name))
    try:
        yield
    finally:
        _compat.swap(param, other)
        slot.engine.lender.recall(param)
        with _compat.no_torch_function(), torch.no_grad():
            param.requires_grad_(other.requires_grad)
            param.grad = other.grad if other.shape == param.shape else param.grad
            if (other.shape, other.dtype) != (param.shape, param.dtype):
                param.data = other.data  # raises, with the fix
            if raw.checksum(other) != before:
                values = flatten_like(other.detach().to(param.device), slot.like)
                with editing([param._backing], "edit within zeroshard.gathered()", [values]):
                    param._backing.scatter(0, values)


def _refuse_backward(name: str, grads: object) -> None:
    raise ZeroshardError(f"This graph uses {name} from within zeroshard.gathered(). Train outside it.")


def release(model: nn.Module) -> None:
    """Undo `prepare`: the model and its optimizers are plain and whole again. Every rank calls this."""
    engine = engine_of(model, "release()")
    home, session = engine.home, engine.home.session
    if not all(slot_of(slot.param) for slot in engine.slots):
        raise ZeroshardError("release() cannot run within zeroshard.gathered(). Call it afterwards.")
    with session.writing(_RELEASING):
        pass
    engine.undo.close()
    with _compat.no_torch_function(), torch.no_grad():
        optimizers = list(engine.optimizers)
        for slot in engine.slots:
            for optimizer in optimizers:
                state.make_whole(optimizer.state.get(slot.param))
            grad, plain = slot.param.grad, slot.param._unsharded()
            grad = whole(grad) if isinstance(grad, ShardedTensor) else grad
            slot.become(plain)
            slot.param.grad = grad
            del plain
            slot.node = None
            slot.cut_aliases_loose()
    for optimizer in optimizers:
        disown(optimizer, engine)
    for wrapper in engine.wrappers:
        ddp.rearm(wrapper)
    del engine.backward.models[engine.serial]
    with session.writing(_RELEASING, bool(engine.backward.models), max) as others_remain:
        home.server.clear([bucket.master.key[0] for bucket in engine.buckets])
    home.transport.close()
    if not others_remain:
        joining.leave(home.transport.link)
    engine.dissolve()
    raw.trim()
