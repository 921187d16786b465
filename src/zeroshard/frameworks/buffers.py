"""What DDP's wrapper does besides averaging: it shares rank 0's buffers, and has `no_sync`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zeroshard import _compat
from zeroshard.engine import attachments
from zeroshard.engine.engine import engine_of, engines_in
from zeroshard.frameworks import together

_shared: weakref.WeakKeyDictionary[nn.Module, SharedBuffers] = weakref.WeakKeyDictionary()


class SharedBuffers:
    """DDP's rule: a forward pass begins with rank 0's buffers, if the one before it had gradients and averaged them.

    A rank that evaluates alone keeps its own, until it trains with the others again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._is_due = True
        self._was_missed = False
        self.is_accumulating = False
        self.is_hooked = False

    @classmethod
    def of(cls, model: nn.Module) -> SharedBuffers:
        if model not in _shared:
            _shared[model] = cls(model)
        return _shared[model]

    @torch.compiler.disable
    def before_forward(self, *_: object) -> None:
        model = self._model()
        assert model is not None
        engines = engines_in(model)
        if len(engines) != 1 or _compat.in_backward() or not engines[0].context.session.on_the_loops_thread():
            return
        engine = engines[0]
        is_due, self._is_due = (
            self._is_due,
            torch.is_grad_enabled() and engine.reducer.is_syncing and not self.is_accumulating,
        )
        if is_due or (self._was_missed and model.training):
            manner = {"seconds": together.WHILE_TRAINING, "insists": True} if model.training else {}
            self._was_missed = not share_buffers(model, **manner) and not model.training


def share_buffers(model: nn.Module, **manner: Any) -> bool:
    """Give every rank rank 0's buffers. Returns False if some rank does not come."""
    engine = engine_of(model, "the broadcast of buffers")
    session = engine.context.session
    left_alone = _compat.ddp_ignore_list(model)
    buffers = [
        buffer.data  # since the graph of another loss may still hold the buffer
        for name, buffer in model.named_buffers()
        if buffer.numel() and buffer.layout == torch.strided and name not in left_alone and buffer not in engine.ignored
    ]
    if not buffers or session.size == 1:
        return True
    sizes = [[buffer.numel(), buffer.itemsize] for buffer in buffers]
    if not together.are_all_here(session, "the broadcast of buffers", sizes, **manner):
        return False
    _broadcast(buffers, session.group, is_source=session.rank == 0)
    return True


def _broadcast(buffers: list[torch.Tensor], group: dist.ProcessGroup, is_source: bool) -> None:
    kinds: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for buffer in buffers:
        kinds.setdefault((buffer.dtype, buffer.device), []).append(buffer)
    for alike in kinds.values():
        flat = torch.cat([buffer.reshape(-1) for buffer in alike])
        dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)
        if not is_source:
            for buffer, values in zip(alike, flat.split([buffer.numel() for buffer in alike]), strict=True):
                buffer.copy_(values.view(buffer.shape))


def share_buffers_at_each_call(model: nn.Module) -> None:
    """Share the buffers of a model that is called without a wrapper, until the model is released."""
    shared = SharedBuffers.of(model)
    if not shared.is_hooked:
        shared.is_hooked = True
        undo = engine_of(model, "prepare").undo
        hook = attachments.hook(shared.before_forward)
        undo.enter_context(model.register_forward_pre_hook(hook, prepend=True))
        undo.callback(_shared.pop, model, None)


@contextlib.contextmanager
def accumulating(model: nn.Module) -> Iterator[None]:
    """Run a pass that no step follows. `no_sync` keeps whole gradients, so only stages 0 and 1 use it.

    The others reduce over the shard ranks, and leave the replicas to a later pass. See Note [Partial averages].
    """
    with contextlib.ExitStack() as stack:
        for engine in engines_in(model):
            if engine.config.stage < 2:
                stack.enter_context(engine.no_sync())
            elif not engine.is_split:
                stack.callback(setattr, engine.reducer, "is_accumulating", engine.reducer.is_accumulating)
                engine.reducer.is_accumulating = True
            shared = SharedBuffers.of(model)
            stack.callback(setattr, shared, "is_accumulating", shared.is_accumulating)
            shared.is_accumulating = True
        yield
