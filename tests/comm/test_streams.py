"""What a GPU needs of the collective transport, checked on the CPU: one order, and no wait for a busy rank."""

import contextlib
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.late import late
from support.models import loss_of, mlp, prepared, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import cpu_only

from zeroshard import _compat
from zeroshard.comm.collective import CollectiveTransport
from zeroshard.comm.control.tree import TreeSession
from zeroshard.engine.engine import engine_of


@pytest.mark.ranks(3)
def test_collectives_launch_in_one_order_and_no_reduction_before_the_last_rank_is_ready():
    launches, run = [], ShardedRun(stage=3)

    def recorded(name):
        launch = getattr(_compat, name)

        def record(backend, output, values, *sizes):
            launches.append((name, output.numel(), time.monotonic()))
            return launch(backend, output, values, *sizes)

        return mock.patch.object(_compat, name, record)

    with late(CollectiveTransport), recorded("all_gather"), recorded("reduce_scatter"), recorded("all_to_all"):
        model, optimizer = prepared(run, mlp())
        launches.clear()
        if run.rank == 1:
            time.sleep(0.8)  # the others wait to begin forward
            with torch.no_grad():
                loss_of(run, model)
        ready = time.monotonic()
        train(run, model, optimizer, steps=2)
    everyone = [None] * run.size
    dist.all_gather_object(everyone, ([launch[:2] for launch in launches], ready))
    assert all(order == everyone[0][0] for order, _ in everyone)
    assert min(when for name, _, when in launches if name != "all_gather") > everyone[1][1]


@cpu_only("it puts a mock in place of the stream that serves reads")
@pytest.mark.ranks(2)
def test_a_read_is_served_after_the_last_change_and_waits_for_nothing_later():
    run, awaited = ShardedRun(stage=3), []
    model, optimizer = prepared(run, mlp())
    session = engine_of(model, "").context.session
    stream = mock.Mock(
        mark_current=lambda: session.version, after=lambda event: contextlib.nullcontext(awaited.append(event))
    )
    with mock.patch.object(session, "serving", stream), mock.patch.object(session, "written", None):
        train(run, model, optimizer, steps=1)
        awaited.clear()
        dist.barrier()
        model.state_dict()
        dist.barrier()
    assert set(awaited) == {session.version - 1}


@pytest.mark.ranks(2)
def test_a_rank_that_is_slow_to_leave_an_agreement_is_not_stopped_by_a_gather_for_the_next_version():
    agree = TreeSession.agree

    def dawdle(session, operation, *args):
        merged = agree(session, operation, *args)
        time.sleep(0.5 * (session.rank == 1 and "in-place" in operation))
        return merged

    def loop(run):
        model, _ = prepared(run, mlp())
        model[0].bias.data.add_(1)
        with torch.no_grad():
            return loss_of(run, model)

    with late(CollectiveTransport), mock.patch.object(TreeSession, "agree", dawdle):
        matches_oracle(loop, stage=3)
