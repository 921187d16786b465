"""A rank that dies, leaves or can never match gets every other a named error within seconds."""

import contextlib
import datetime
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import LanguageModel, loss_of, prepared, train
from support.oracle import ShardedRun
from support.paths import DEVICE, ON_DEVICE, PATH, cpu_only
from support.ranks import DIED, Job
from torch.distributed import _functional_collectives

import zeroshard
from zeroshard import _compat
from zeroshard.comm import shm
from zeroshard.comm.health import watchdog
from zeroshard.comm.network import store
from zeroshard.engine import engine

PROMISED_SECONDS = 10


def with_a_fault(fault, stage, between_hosts=False, **options):
    """Rank 1 meets its fault after one step. Returns the error that this rank got, and how soon."""
    if between_hosts:
        os.environ["ZEROSHARD_SHARED_MEMORY"] = "0"
    run = ShardedRun(stage=stage, **options)
    model, optimizer = prepared(run, LanguageModel())
    train(run, model, optimizer, steps=1)
    dist.barrier()
    start = time.monotonic()
    try:
        if run.rank == 1:
            fault(run, model, optimizer)
        train(run, model, optimizer, steps=2)
    except zeroshard.ZeroshardError as error:
        return str(error), time.monotonic() - start
    return "no error", 0


def die(*_):
    time.sleep(0.1)  # the others finish the collective that this rank has just left
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_backward(run, model, optimizer):
    model.blocks[1].register_forward_hook(lambda _, __, output: output.register_hook(die) and None)
    run.backward(loss_of(run, model))


def assert_named(outcomes, *phrases):
    for _, (message, seconds) in (outcome for outcome in outcomes if outcome != (False, DIED)):
        assert all(phrase in message for phrase in phrases), message
        assert seconds < PROMISED_SECONDS


@pytest.mark.parametrize(
    ("fault", "stage", "between_hosts"),
    [(die, 3, False), (die, 0, True), (die_in_backward, 2, False), (die_in_backward, 3, True)],
)
def test_a_rank_dies(fault, stage, between_hosts):
    with Job(3) as job:
        outcomes = job.outcomes(with_a_fault, fault, stage, between_hosts)
    assert [ok for ok, _ in outcomes] == [True, False, True], outcomes
    assert_named(outcomes, "rank 1 has died")


@pytest.mark.parametrize(
    ("fault", "operation"),
    [
        (lambda run, model, optimizer: zeroshard.release(model), "zeroshard.release()"),
        (lambda run, model, optimizer: model.load_state_dict(model.state_dict()), "model.load_state_dict()"),
        (lambda run, model, optimizer: model.head.weight.data.mul_(2), "mul_() of head.weight"),
        (lambda *_: dist.barrier(), "a collective on its device" if ON_DEVICE else "torch.distributed.barrier() at "),
    ],
    ids=["release", "load", "edit", "barrier"],
)
def test_a_rank_waits_where_it_can_never_match(fault, operation):
    if operation == "a collective on its device" and "gloo" in PATH.backend:
        pytest.skip("this group's barrier is gloo's, which only its own time limit ends")
    with Job(3) as job:
        outcomes = job.outcomes(with_a_fault, fault, 3)
    if operation == "a collective on its device":  # which is aborted, and raises the backend's error
        assert "RuntimeError" in outcomes.pop(1)[1]
    assert all(ok for ok, _ in outcomes), outcomes
    assert_named(outcomes, "rank 1 is in", operation, "backward")


CALLS_ALONE = {
    "torch.distributed.all_reduce()": lambda *_: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "torch.distributed.recv()": lambda *_: dist.recv(torch.ones(1), 0),
    "torch.distributed.recv() from any rank": lambda *_: dist.recv(torch.ones(1)),
    "torch.distributed.new_group()": lambda *_: dist.new_group(),
    "a functional collective": lambda *_: (
        _functional_collectives.all_reduce(torch.ones(1), "sum", dist.group.WORLD) + 1
    ),
}


@cpu_only("the simulated device has no sends")
@pytest.mark.parametrize("is_dropped", [False, True], ids=["held", "dropped, as after Ctrl-C"])
def test_a_send_is_named_though_a_receive_from_any_rank_is_posted_that_another_has_served(is_dropped):
    def job():
        run = ShardedRun(stage=2)
        model, optimizer = prepared(run, LanguageModel())
        posted = dist.irecv(torch.ones(1)) if run.rank == 0 else None
        if is_dropped:
            del posted
        time.sleep(0.5 * (run.rank == 2))
        with mock.patch.object(watchdog, "_SURELY_STUCK", 0.3), pytest.raises(zeroshard.ZeroshardError) as raised:
            if run.rank != 0:
                dist.send(torch.ones(1), 0)
            train(run, model, optimizer, steps=1)
        return str(raised.value)

    with Job(3) as ranks:
        assert all("rank 2 is in torch.distributed.send()" in error for error in ranks.run(job, seconds=20))


def with_a_call_alone(call):
    with mock.patch.object(watchdog, "_SURELY_STUCK", 0.3):
        return with_a_fault(CALLS_ALONE[call], 3)


@cpu_only("on a device these hold up the stream and not the host")
@pytest.mark.parametrize("call", CALLS_ALONE)
def test_a_rank_in_a_call_that_no_other_will_make_is_named_and_freed(call):
    with Job(2) as job:
        outcomes = job.outcomes(with_a_call_alone, call)
    assert all(ok for ok, _ in outcomes), outcomes
    assert_named(outcomes, f"rank 1 is in {call} at test_faults.py:")


@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_stops_answering(stage):
    def freeze(*_):
        time.sleep(0.1)
        if os.fork() == 0:
            time.sleep(4)
            os.kill(os.getppid(), signal.SIGKILL)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGSTOP)

    with Job(2) as job:
        outcomes = job.outcomes(with_a_fault, freeze, stage, timeout=1.5)
    assert outcomes[0][0], outcomes
    assert_named(outcomes, "rank 1 is unreachable", "1.5 seconds")


@cpu_only("on a device these hold up the stream and not the host")
@pytest.mark.parametrize(
    ("number", "call", "message"),
    [
        (signal.SIGKILL, "torch.distributed.recv() from any rank", "rank 1 has died"),
        (signal.SIGSTOP, "torch.distributed.all_reduce()", "rank 1 is unreachable"),
    ],
)
def test_a_rank_is_lost_while_the_other_is_in_a_call_of_the_users(number, call, message):
    def job():
        prepared(ShardedRun(stage=2, timeout=1.5), LanguageModel())
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        time.sleep(60 if dist.get_rank() else 0.1)
        os.kill(pids[1], number)
        try:
            CALLS_ALONE[call]()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pids[1], signal.SIGKILL)

    with Job(2) as ranks:
        (_, error), _ = ranks.outcomes(job, seconds=PROMISED_SECONDS + 5)
    assert f"ZeroshardError: {message}" in error


def test_a_rank_dies_before_prepare():
    def prepare():
        dist.barrier()
        if dist.get_rank() == 1:
            die()
        if PATH.backend == "nccl":  # there is no connection to close, so the group's time limit decides
            dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(seconds=2))
        zeroshard.prepare(LanguageModel(), device=DEVICE)

    with Job(2) as job:
        (_, error), _ = job.outcomes(prepare, seconds=PROMISED_SECONDS + 5)
    assert f"ZeroshardError: rank 1 {'did not call' if PATH.backend == 'nccl' else 'has died'}" in error


@pytest.mark.parametrize(("owner", "name"), [(_compat, "new_gloo"), (shm, "connect"), (engine.Engine, "__init__")])
def test_a_rank_dies_within_prepare(owner, name):
    def prepare(owner):
        dist.barrier()
        if dist.get_rank() == 1:
            setattr(owner, name, lambda *_, **__: die())
        zeroshard.prepare(LanguageModel(), device=DEVICE, timeout=2)

    with Job(3) as job:
        outcomes = job.outcomes(prepare, owner, seconds=PROMISED_SECONDS + 5)
    for rank in (0, 2):
        assert "ZeroshardError: rank 1 has died" in outcomes[rank][1]


@pytest.mark.parametrize("moment", ["before prepare", "within prepare", "before export"])
def test_the_rank_that_serves_the_store_is_stopped(moment, tmp_path):
    def job():
        rank, served = dist.get_rank(), store.serve("127.0.0.1", 0)
        first = [os.getpid(), served.port]
        dist.broadcast_object_list(first)
        dist.destroy_process_group()
        dist.init_process_group(PATH.backend, store=dist.TCPStore("127.0.0.1", first[1]), rank=rank, world_size=2)
        dist.all_reduce(ones := torch.ones(1, device=DEVICE))
        ones.item()

        def stop_at(now):
            if now == moment:
                time.sleep(0.2 if rank else 60)
                os.kill(first[0], signal.SIGSTOP)

        try:
            stop_at("before prepare")
            new_gloo = _compat.new_gloo
            _compat.new_gloo = lambda *args: stop_at("within prepare") or new_gloo(*args)
            model, _ = prepared(ShardedRun(stage=2, timeout=1.5), LanguageModel())
            stop_at("before export")
            zeroshard.export(tmp_path / "weights.safetensors", model)
        finally:
            os.kill(first[0], signal.SIGKILL)

    with Job(2) as ranks:
        _, (_, error) = ranks.outcomes(job, seconds=PROMISED_SECONDS + 5)
    assert "ZeroshardError: The job's store has not answered for 1.5 seconds" in error


@pytest.mark.ranks(2)
def test_learning_rates_that_drift_apart_are_refused_before_the_update():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, LanguageModel())
    before = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer.param_groups[0]["lr"] *= 1 + run.rank
    with pytest.raises(zeroshard.ZeroshardError, match="learning rates"):
        train(run, model, optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@cpu_only("an accelerator's ranks all-gather together")
def test_a_reader_that_dies_before_it_is_answered_is_named():
    def job():
        os.environ["ZEROSHARD_SHARED_MEMORY"] = "0"
        run = ShardedRun(stage=3)
        model, optimizer = prepared(run, LanguageModel())
        p2p = engine.engine_of(model, "").context.transport.connection.p2p
        isend, has_sent = p2p.isend, threading.Event()

        def after_the_death(*args):
            time.sleep(1)
            try:
                return isend(*args)
            finally:
                has_sent.set()

        with mock.patch.object(p2p, "isend", after_the_death):
            dist.barrier()
            if run.rank == 1:
                threading.Timer(0.2, die).start()
                loss_of(run, model)
            assert has_sent.wait(10)
        time.sleep(0.5)
        with pytest.raises(zeroshard.ZeroshardError, match="rank 1 has died"):
            train(run, model, optimizer)

    with Job(2) as ranks:
        assert ranks.outcomes(job) == [(True, None), (False, DIED)]
