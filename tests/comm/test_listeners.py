"""The threads that hear other ranks outlive whatever happens in a handler."""

import gc
import os
import threading
import time
import types
from unittest import mock

import pytest
from support.models import mlp, prepared, train
from support.oracle import ShardedRun, matches_oracle

import zeroshard
from zeroshard.comm.health import stack
from zeroshard.engine.engine import engine_of


def listeners():
    return {thread for thread in threading.enumerate() if thread.name in ("zeroshard-listener", "zeroshard-pipes-in")}


def count_in_python(seconds):
    """Its loop ends in an `if`. The jump back then belongs to no line, and that is where other threads get to run."""
    end, count = time.monotonic() + seconds, 0
    while time.monotonic() < end:
        for value in range(100_000):
            if value < 0:
                count += 1


def with_a_busy_rank(run):
    model, optimizer = prepared(run, mlp(), timeout=1)
    count_in_python(2 * (run.sharded and run.rank == 1))
    return train(run, model, optimizer)


@pytest.mark.ranks(2)
def test_a_plain_python_loop_on_one_rank_is_no_fault():
    matches_oracle(with_a_busy_rank, stage=2)


def test_a_frame_between_two_lines_is_placed_at_its_function():
    frame = types.SimpleNamespace(f_code=count_in_python.__code__, f_lineno=None, f_globals={}, f_back=None)

    assert stack.line_of(frame) == f"test_listeners.py:{count_in_python.__code__.co_firstlineno}"


@pytest.mark.ranks(2, fresh=True, seconds=30)
def test_a_rank_says_where_it_is_just_when_a_dropped_model_is_due_to_be_collected():
    for allocations in range(1, 6):
        gc.disable()
        prepared(ShardedRun(stage=3), mlp())
        gc.set_threshold(gc.get_count()[0] + allocations)
        gc.enable()
        line = stack.line_of_thread(threading.get_ident())
        assert line.startswith("test_listeners.py:") and gc.isenabled()


@pytest.mark.ranks(2)
def test_a_rank_that_cannot_say_where_it_is_still_answers():
    with mock.patch.object(stack, "line_of_thread", side_effect=TypeError("no line")):
        matches_oracle(with_a_busy_rank, stage=2)


@pytest.mark.ranks(3, fresh=True)
@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_an_exception_in_a_handler_ends_no_listener_and_is_named_on_every_rank(shared_memory):
    os.environ["ZEROSHARD_SHARED_MEMORY"] = shared_memory
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp())
    mailbox, before = engine_of(model, "").context.session.watchdog.mailbox, listeners()
    heard = threading.Event()
    mailbox.on("after", lambda _: heard.set())
    if run.rank == 0:
        mailbox.on("up", lambda *_: 1 / 0)
    engine_of(model, "").context.session.store.add("handlers are set", 1)
    while engine_of(model, "").context.session.store.add("handlers are set", 0) < run.size:
        time.sleep(0.01)

    with pytest.raises(zeroshard.ZeroshardError, match=r"rank 0 could not handle a message .* ZeroDivisionError"):
        train(run, model, optimizer)

    mailbox.send((run.rank + 1) % run.size, "after")
    assert heard.wait(10)
    assert listeners() == before
