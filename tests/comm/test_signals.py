"""A signal ends in a checkpoint or a clear error, and StopSignal stops all ranks after the same step."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import refused
from support.models import LanguageModel, mlp, prepared, train
from support.oracle import ShardedRun, matches_oracle
from support.ranks import Job, on_ranks

import zeroshard
from zeroshard.comm import connect
from zeroshard.process import signals


def signal_soon(number, seconds):
    threading.Timer(seconds, os.kill, [os.getpid(), number]).start()


def session():
    return connect._connections[dist.group.WORLD].session


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_one_rank_is_seen_by_all_after_the_same_step(number):
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp())
    earlier, seen = signal.getsignal(signal.SIGINT), []
    with zeroshard.StopSignal() as stop:
        for step in range(4):
            if (step, run.rank) == (2, run.size - 1):
                signal.raise_signal(number)
            train(run, model, optimizer, steps=1)
            seen.append(stop.requested)
    assert seen == [False, False, True, True]
    assert signal.getsignal(signal.SIGINT) is earlier


@pytest.mark.ranks(2)
def test_a_stop_signal_costs_no_agreement_and_hears_only_its_own_signals():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp())

    def agreements_of_a_step():
        before = session().agreements
        train(run, model, optimizer, steps=1)
        return session().agreements - before

    train(run, model, optimizer, steps=2)
    without = agreements_of_a_step()
    with zeroshard.StopSignal(signal.SIGUSR2) as notice, zeroshard.StopSignal(signal.SIGTERM) as stop:
        if run.rank == 0:
            signal.raise_signal(signal.SIGUSR2)
        assert not notice.requested
        assert agreements_of_a_step() == without
        assert (notice.requested, stop.requested) == (True, False)


def test_a_second_ctrl_c_gets_through_a_stop_signal():
    with zeroshard.StopSignal() as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop.requested
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("number", [signal.SIGKILL, "SIGTERM", 1000])
def test_what_cannot_be_caught_is_refused(number):
    with refused("signals that can be caught"):
        zeroshard.StopSignal(number)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_signal_within_a_step_is_raised_at_its_end_and_the_job_saves_and_goes_on(tmp_path, stage):
    class Interrupted(torch.optim.SGD):
        def step(self):
            if interrupt:
                signal.raise_signal(interrupt.pop())
            super().step()

    interrupt = []

    def loop(run):
        model, optimizer = prepared(run, LanguageModel(), lambda params: Interrupted(params, lr=0.1))
        train(run, model, optimizer, steps=1)
        if run.sharded:
            interrupt.append(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                train(run, model, optimizer, steps=1)
            optimizer.zero_grad()
            zeroshard.save(tmp_path, model, optimizer)
            zeroshard.load(tmp_path, model, optimizer)
        else:
            train(run, model, optimizer, steps=1)
        return train(run, model, optimizer, steps=1)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    matches_oracle(loop, stage=stage)


@pytest.mark.ranks(2)
def test_a_handler_that_returns_runs_while_its_rank_waits_and_harms_nothing(tmp_path):
    def loop(run):
        model, optimizer = prepared(run, mlp())
        if run.sharded and run.rank == 0:
            signal_soon(signal.SIGUSR2, 0.2)
        while run.sharded and run.rank == 1 and not (tmp_path / "heard").exists():
            time.sleep(0.01)
        optimizer.step()
        return train(run, model, optimizer, steps=1)

    earlier = signal.signal(signal.SIGUSR2, lambda *_: (tmp_path / "heard").touch())
    with mock.patch.dict(signals._LONGEST_HOLD, {signal.SIGUSR2: 0.05}):
        matches_oracle(loop, stage=2)
    signal.signal(signal.SIGUSR2, earlier)


@pytest.mark.ranks(2, fresh=True)
def test_a_handlers_error_within_a_send_is_not_taken_for_a_closed_connection():
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp())
    train(run, model, optimizer, steps=1)
    if run.rank == 1:
        while session().usable:
            time.sleep(0.05)
        with pytest.raises(zeroshard.ZeroshardError, match="rank 0 was interrupted by RuntimeError"):
            optimizer.step()
        return

    def handler(*_):
        raise RuntimeError("the user's")

    def send(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)  # the second is not held

    signal.signal(signal.SIGINT, handler)
    mailbox = session().watchdog.mailbox
    failing = mock.patch.object(mailbox, "_backend", mock.Mock(rank=lambda: 0, send=send))
    with pytest.raises(RuntimeError, match=r"^the user's$"), session().uninterrupted("a send"), failing:
        mailbox._post(1, b"[]")


@pytest.mark.parametrize("saves_in", ["except", "handler"])
def test_a_signal_gets_through_a_wait_for_a_rank_that_never_comes(tmp_path, saves_in):
    def job():
        run = ShardedRun(stage=3)
        model, optimizer = prepared(run, mlp())
        train(run, model, optimizer, steps=1)
        zeroshard.save(tmp_path, model, extra="earlier")
        if run.rank == 1:
            while session().usable:
                time.sleep(0.05)
            train(run, model, optimizer, steps=1)

        def save(*_):
            zeroshard.save(tmp_path, model, extra="later")

        signal.signal(signal.SIGINT, save if saves_in == "handler" else signal.default_int_handler)
        signal_soon(signal.SIGINT, 0.3)
        try:
            optimizer.step()
        except KeyboardInterrupt:
            save()

    with Job(2) as ranks:
        outcomes = ranks.outcomes(job, seconds=20)
    for ok, error in outcomes:
        assert not ok and "ZeroshardError" in error and "zeroshard.StopSignal" in error, error
    assert "rank 0 was interrupted" in outcomes[1][1]
    assert on_ranks(1, lambda: zeroshard.load(tmp_path, prepared(ShardedRun(), mlp())[0])) == ["earlier"]
