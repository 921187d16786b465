"""Plain parameters again: for a while with `gathered`, or for good with `release`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.comm import connect
from zeroshard.comm.control.votes import AnyRank
from zeroshard.engine.engine import Engine, engine_for, engine_of
from zeroshard.engine.interop import ddp
from zeroshard.engine.param import ParamState, state_of
from zeroshard.errors import ZeroshardError
from zeroshard.memory import pinned, raw
from zeroshard.optim import state
from zeroshard.optim.adoption import disown
from zeroshard.tensor import aliases
from zeroshard.tensor.sharded import ShardedTensor, covers, flatten_like, whole
from zeroshard.tensor.storage import editing

_RELEASING = "zeroshard.release(), having left its loop"


@contextlib.contextmanager
def gathered(module_or_parameters: nn.Module | torch.Tensor | Iterable[torch.Tensor]) -> Iterator[None]:
    """Make parameters plain, whole tensors within the block, and keep any edits of them.

    One rank alone may read this way. An edit must be made alike on every rank.

    Args:
        module_or_parameters: A prepared model or a part of it, one parameter, or several.
    """
    source = module_or_parameters
    params = source.parameters() if isinstance(source, nn.Module) else [source] if torch.is_tensor(source) else source
    with contextlib.ExitStack() as undo:
        for p in dict.fromkeys(filter(None, map(state_of, params))):  # type: ignore[arg-type]
            undo.enter_context(_plain(p))
        yield


@contextlib.contextmanager
def _plain(p: ParamState) -> Iterator[None]:
    """Make one parameter plain and whole within the block."""
    param = p.param
    engine_for(p).forward.invalidate(param)
    with _compat.no_torch_function(), torch.inference_mode(False):
        other = param._unsharded()
        other.grad = param.grad
        before = raw.checksum(other)
    _compat.swap(param, other)
    guard = _compat.accumulation_node(param)
    guard.register_prehook(functools.partial(_refuse_backward, p.name))
    try:
        yield
    finally:
        _compat.swap(param, other)
        engine_for(p).forward.invalidate(param)
        with _compat.no_torch_function(), torch.no_grad():
            param.requires_grad_(other.requires_grad)
            param.grad = other.grad if other.shape == param.shape else param.grad
            if (other.shape, other.dtype) != (param.shape, param.dtype):
                param.data = other.data  # raises, with the fix
            if raw.checksum(other) != before:
                values = flatten_like(other.detach().to(param.device), p.like)
                with editing([param._sharded_storage], "edit within zeroshard.gathered()", [values]):
                    param._sharded_storage.scatter(0, values)


def _refuse_backward(name: str, grads: object) -> None:
    raise ZeroshardError(f"This graph uses {name} from within zeroshard.gathered(). Train outside it.")


def release(model: nn.Module) -> None:
    """Undo `prepare`: the model and its optimizers are plain and whole again. Every rank calls this, and it blocks.

    Args:
        model: The prepared model, or a wrapper that holds no other.
    """
    release_engine(engine_of(model, "release()"))


def release_engine(engine: Engine, reshard: Callable[[ParamState], None] | None = None) -> None:
    """Release a model. With `reshard` it is about to be prepared again, and must not be whole in between.

    That is called with each parameter as that becomes whole. The optimizers' state then keeps its shards until their
    next step, and the ranks stay connected.
    """
    if not all(state_of(p.param) or p.is_own for p in engine.param_states):
        raise ZeroshardError("release() cannot run within zeroshard.gathered(). Call it afterwards.")
    engine.before_any_edit()
    session = engine.context.session
    with session.uninterrupted(_RELEASING), session.naming_deaths(_RELEASING):
        _release(engine, reshard)


def _release(engine: Engine, reshard: Callable[[ParamState], None] | None) -> None:
    context = engine.context
    session = context.session
    context.shared.copies.settle()
    with session.mutation(_RELEASING):
        pass
    held = aliases.sharded_tensors_in(engine.contexts.values())
    engine.undo.close()
    with _compat.no_torch_function(), torch.no_grad():
        optimizers = list(engine.optimizers)
        for p in engine.param_states:
            for optimizer in optimizers if reshard is None else ():
                state.make_whole(optimizer.state.get(p.outer))
            if state_of(p.param):
                _make_plain(p)
            p.accumulation_node = None
            p.materialize_aliases()
            if p.dtensor is not None:
                p.dtensor.give_back()
            if reshard is not None:
                reshard(p)
        while held:
            aliases.make_plain(*held.popitem())
    for optimizer in optimizers:
        disown(optimizer, engine)
        if reshard is not None:
            state.shard_anew_at_next_step(optimizer)
    for wrapper in engine.wrappers:
        ddp.rearm(wrapper)
    engine.leave_group()
    with session.mutation(_RELEASING, AnyRank(bool(engine.group.engines))) as other_models_remain:
        session.unpublish([bucket.serial for bucket in engine.buckets])
    for each in engine.contexts.values():
        each.transport.close()
    if not other_models_remain.value and reshard is None:
        connect.leave(context.transport.connection)
    engine.dissolve()
    pinned.release_dropped()
    raw.trim()


def _make_plain(p: ParamState) -> None:
    grad = p.param.grad
    unsharded = p.param._unsharded()
    if isinstance(grad, ShardedTensor):
        sharded, grad = grad, whole(grad)
        if covers(sharded):
            sharded._sharded_storage.materialize(grad)
    p.become(unsharded)
    p.param.grad = grad
