"""A failure on a background thread reaches every rank that waits for its work, and names its cause."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import refused
from support.models import mlp, prepared, train
from support.oracle import ShardedRun
from support.paths import ON_DEVICE, cpu_only
from torch import nn

from zeroshard.comm.channels import worker
from zeroshard.comm.health.watchdog import Watchdog
from zeroshard.engine.engine import engine_of

on_two_ranks = pytest.mark.ranks(2, fresh=True, seconds=40)
either_way = pytest.mark.parametrize("shared_memory", ["0", "1"])


def raising(error):
    def fail(*_):
        raise error

    return fail


def connection_of(model):
    return engine_of(model, "").context.transport.connection


def meet(store, key):
    """A barrier that needs none of the threads that a test breaks."""
    store.add(key, 1)
    while store.add(key, 0) < dist.get_world_size():
        time.sleep(0.01)


def wait_for_the_failure(session):
    deadline = time.monotonic() + 20
    while session.usable:
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.ranks(3, fresh=True, seconds=40)
@either_way
@pytest.mark.parametrize("error", [OSError("no room"), RuntimeError("no room")], ids=["OSError", "RuntimeError"])
def test_an_answer_that_cannot_be_sent_is_named_and_the_other_ranks_can_still_be_read(shared_memory, error):
    os.environ["ZEROSHARD_SHARED_MEMORY"] = shared_memory
    run = ShardedRun(stage=3)
    model = nn.Linear(256, 384, bias=False)
    last_rows = model.weight[-100:].detach().clone()
    model, _ = prepared(run, model)
    connection = connection_of(model)
    if run.rank == 1:
        connection.p2p.isend = lambda *_: raising(error)
    meet(connection.session.store, "broken")
    if run.rank == 0:
        with refused("rank 1 could not serve a read: no room"):
            model.weight.data.clone()
        assert torch.equal(model.weight.data[-100:].cpu(), last_rows)
    meet(connection.session.store, "read")


@on_two_ranks
@either_way
@cpu_only("an accelerator's transport has no thread")
@pytest.mark.parametrize("error", [MemoryError("no room"), SystemExit("no room")], ids=["Exception", "BaseException"])
def test_a_transfer_that_fails_on_a_rank_that_is_not_waiting_for_it_is_named_to_the_one_that_is(shared_memory, error):
    os.environ["ZEROSHARD_SHARED_MEMORY"] = shared_memory
    run = ShardedRun(stage=2)
    model, _ = prepared(run, mlp())
    context = engine_of(model, "").context
    if run.rank == 0:
        context.transport.connection.p2p.isend = lambda *_: raising(error)
    work = context.transport.broadcast(torch.ones(100))
    if run.rank == 1:
        with refused(f"rank 0 failed on its `transport` thread: {type(error).__name__}: no room"):
            work.wait("a broadcast")
    meet(context.session.store, "heard")


@on_two_ranks
@pytest.mark.parametrize("thread", ["listener", "pipes-in", "outbox"])
def test_a_rank_that_loses_messages_says_so_to_all_and_leaves_no_read_waiting(thread):
    os.environ["ZEROSHARD_SHARED_MEMORY"] = str(int(thread == "pipes-in"))
    run = ShardedRun(stage=3)
    model, _ = prepared(run, nn.Linear(256, 256, bias=False))
    session = connection_of(model).session
    meet(session.store, "prepared")
    if run.rank == 1:
        broken = {"listener": "_dispatch", "pipes-in": "_on_message", "outbox": "_confirm"}[thread]
        owner = session.mailbox._pipes if thread == "pipes-in" else session.mailbox
        work = getattr(owner, broken)

        def fail_once(*_):
            setattr(owner, broken, work)
            raise MemoryError("no room")

        setattr(owner, broken, fail_once)
    meet(session.store, "broken")
    session.mailbox.send(1 - run.rank, "knock")
    wait_for_the_failure(session)
    with refused(f"rank 1 failed on its `{thread}` thread: MemoryError: no room"):
        for _ in range(1000):  # the first may still get through
            model.weight.data.clone()
    meet(session.store, "read")


@on_two_ranks
@cpu_only("on an accelerator the user's calls are not seen")
def test_the_thread_that_watches_blocked_calls_fails_the_job_and_still_frees_them():
    run = ShardedRun(stage=2)
    prepared(run, mlp())
    look, errors = Watchdog.look_after_users_call, [ValueError("no look")] * (run.rank == 0)

    def fail_once(*args):
        if errors:
            raise errors.pop()
        return look(*args)

    group = dist.new_group(backend="gloo")
    with (
        mock.patch.object(Watchdog, "look_after_users_call", fail_once),
        refused("rank 0 failed on its `calls` thread: ValueError: no look"),
    ):
        dist.recv(torch.zeros(1), 1 - run.rank, group)


@on_two_ranks
@pytest.mark.skipif(not ON_DEVICE, reason="only an accelerator has a monitor")
def test_a_failure_of_the_monitor_is_named_on_every_rank():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp())
    session = connection_of(model).session
    if run.rank == 1:
        session.launches.oldest_unfinished = mock.Mock(side_effect=[ValueError("no look"), *[None] * 1000])
    wait_for_the_failure(session)
    with refused("rank 1 failed on its `monitor` thread: ValueError: no look"):
        train(run, model, optimizer)


@on_two_ranks
def test_a_reader_does_not_wait_for_a_change_that_a_failed_rank_will_never_make():
    run = ShardedRun(stage=3)
    model, _ = prepared(run, nn.Linear(256, 256, bias=False))
    session = connection_of(model).session
    meet(session.store, "prepared")
    if run.rank == 0:
        session.version += 1  # as if it alone had seen the last agreement end
        session.fail("The job has failed.")
        with refused("The job has failed"):
            model.weight.data.clone()
    meet(session.store, "read")


def test_a_call_apart_ends_its_future_however_it_ends():
    assert isinstance(worker.run_apart("test", raising(SystemExit())).exception(10), SystemExit)
