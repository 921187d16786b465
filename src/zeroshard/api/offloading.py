"""`offloaded`: gives an accelerator's memory back for a while, as to an inference engine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from zeroshard.comm.control.votes import AnyRank
from zeroshard.engine.bucket import holds_gradients
from zeroshard.engine.engine import Engine, engine_of
from zeroshard.engine.options.away import Away
from zeroshard.errors import ZeroshardError
from zeroshard.layout.sizes import format_bytes
from zeroshard.memory import meter, pinned

_LEAVING = "zeroshard.offloaded()"
_RETURNING = "the end of zeroshard.offloaded()"


@contextlib.contextmanager
def offloaded(*models: nn.Module) -> Iterator[None]:
    """Hold the models' shards, gradients and optimizer state on the host within the block. Every rank enters it.

    The device's memory goes back to the driver. Reads, `save` and `stream_weights` go on working, and training raises.

    Args:
        models: Prepared models, or wrappers that each hold one.
    """
    if not models:
        raise ZeroshardError("offloaded() takes one or more prepared models.")
    engines = list(dict.fromkeys(engine_of(model, "offloaded()") for model in models))
    put_away(engines)
    for engine in engines:
        Away.of(engine).depth += 1
    try:
        yield
    finally:
        for engine in engines:
            Away.of(engine).depth -= 1
        bring_back([engine for engine in engines if not Away.of(engine).depth and engine.context.session.usable])


def put_away(engines: Sequence[Engine], keeps_resident: bool = False) -> None:
    """Offload the models that are not yet. Every rank calls this. If any rank's host lacks the room, nothing moves."""
    engines = [engine for engine in engines if not Away.of(engine).is_away]
    frees = {}
    for engine in engines:
        if engine.forward.running:
            raise ZeroshardError("offloaded() cannot begin within a forward pass of its model. Enter it afterwards.")
        engine.context.shared.copies.settle()
        frees[engine] = not engine.context.session.vote(_LEAVING, AnyRank(holds_gradients(engine.buckets))).value

    with contextlib.ExitStack() as together:
        for session in dict.fromkeys(engine.context.session for engine in engines):
            together.enter_context(session.all_or_none(_LEAVING))
        _refuse_if_the_host_is_full(sum(Away.of(each).host_bytes_wanted(frees[each], keeps_resident) for each in frees))
        for engine in engines:
            Away.of(engine).allocate_twins(frees[engine], keeps_resident)

    for engine in engines:
        session = engine.context.session
        with session.mutation(_LEAVING), session.failing_together(_LEAVING):
            Away.of(engine).leave(frees[engine], keeps_resident)
            pinned.release_dropped()
    if not all(engine.context.on_host for engine in engines):
        torch.accelerator.synchronize()  # the allocator keeps what a side stream may still be using
        torch.accelerator.empty_cache()


def _refuse_if_the_host_is_full(nbytes: int) -> None:
    if nbytes > max(0, room := meter.host_room()):
        raise ZeroshardError(
            f"offloaded() needs {format_bytes(nbytes)} more of the host's memory for each of its "
            f"{meter.local_ranks()} ranks, and {format_bytes(int(max(0, room)))} is free for each. Nothing has moved. "
            "Offload fewer models, clear the gradients first, or use compact_state."
        )


def bring_back(engines: Sequence[Engine]) -> None:
    """Undo `put_away`. Every rank calls this. If any rank's device lacks the room, the model stays offloaded."""
    for engine in engines:
        away = Away.of(engine)
        session = engine.context.session
        if not away.is_away:
            continue
        engine.context.shared.copies.settle()
        with contextlib.ExitStack() as mutation, contextlib.ExitStack() as coming_back:
            with session.all_or_none(_RETURNING):
                coming_back.enter_context(_explaining_a_full_device(away))
            mutation.enter_context(session.mutation(_RETURNING))
            mutation.enter_context(session.failing_together(_RETURNING))


@contextlib.contextmanager
def _explaining_a_full_device(away: Away) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(away.coming_back())
        except torch.OutOfMemoryError as error:
            raise ZeroshardError(
                "The device has no room for the state to come back, so it stays on the host. Free what the block has "
                "allocated, or put the inference engine to sleep, and then enter and leave offloaded() again."
            ) from error
        yield
