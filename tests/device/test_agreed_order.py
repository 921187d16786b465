"""Ranks agree on their collectives once a pass, and still may differ. See Note [The agreed order]."""

import collections
import contextlib
import gc
import random
import threading
import time
from unittest import mock

import pytest
import simdevice
import torch
import torch.distributed as dist
from support import sampling
from support.models import adamw, prepared, sgd, train
from support.on_device import ones
from support.oracle import ShardedRun, matches_oracle
from torch import nn

from zeroshard import _compat
from zeroshard.comm.collective import CollectiveTransport
from zeroshard.comm.control import meetings
from zeroshard.comm.launcher import Launcher
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.engine import engine_of
from zeroshard.memory.buffer import Tiers

pytestmark = pytest.mark.ranks(2)


class SharedMean(torch.autograd.Function):
    """As SyncBatchNorm: a collective in forward and one in backward, and the host reads each result."""

    @staticmethod
    def forward(ctx, x):
        return SharedMean.centred(x)

    @staticmethod
    def backward(ctx, grad):
        return SharedMean.centred(grad)

    @staticmethod
    def centred(x):
        mean = x.mean()
        dist.all_reduce(mean)
        return x - 0.1 * mean.item()


class Stack(nn.ModuleList):
    def __init__(self, depth=6, shares=False):
        super().__init__(nn.Linear(5, 5) for _ in range(depth))
        self.shares = shares

    def forward(self, x, skipped=()):
        x = x.requires_grad_(torch.is_grad_enabled())
        for index, layer in enumerate(self):
            x = x if index in skipped else x + layer(x).tanh()
            x = SharedMean.apply(x) if self.shares else x
        return x


def loss(run, model, **options):
    return model(run.randn(4, 5), **options).square().mean()


def crossed():
    """The collectives that ranks have launched in different orders, since the last call."""
    torch.accelerator.synchronize()
    return simdevice.out_of_order()


def train_and_check_the_order(run, skipped_by_step):
    """Train while each rank skips its own layers, and assert just what docs/reference/ranks.md says may cross.

    That is the model's all-reduces with our all-gathers and reductions, in a step in which some rank skips layers, or
    in the next, for which the ranks then expect different things. The norms and the update never cross.
    """
    model, optimizer = prepared(run, Stack(shares=True), sgd)
    earlier = False
    for skipped in skipped_by_step:
        run.backward(loss(run, model, skipped=skipped.get(run.rank, ())))
        labels = crossed()
        assert not labels or earlier or any(skipped.values()), labels
        assert all("test_agreed_order.py" in label for label in labels if label.startswith("all_reduce")), labels
        optimizer.step()
        optimizer.zero_grad()
        assert not crossed()
        earlier = any(skipped.values())


def keeping_nothing():
    """As for a model that is too large to stay on the device between passes."""
    return mock.patch.object(Tiers, "free_bytes", lambda *_: 0)


@contextlib.contextmanager
def lone_reads():
    with mock.patch.object(Bucket, "read_alone", autospec=True, side_effect=Bucket.read_alone) as read:
        yield read


@pytest.mark.parametrize("stage", [2, 3])
def test_no_thread_of_ours_launches_a_collective(stage):
    run, threads, launch = ShardedRun(stage=stage), set(), Launcher.launch

    def noting(*args):
        threads.add(threading.current_thread().name)
        return launch(*args)

    model, optimizer = prepared(run, Stack(), adamw)  # which connects from a thread of its own
    with mock.patch.object(Launcher, "launch", noting):
        for _ in range(3):
            train(run, model, optimizer, loss, steps=1)
            if run.rank == 0:
                with torch.no_grad():
                    loss(run, model)
    assert threads and not any(name.startswith("zeroshard") for name in threads)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [2, 3])
def test_control_messages_do_not_grow_with_the_buckets(stage):
    sent = {}
    for depth in (3, 12):
        run = ShardedRun(stage=stage)
        model, optimizer = prepared(run, Stack(depth), adamw)
        session = engine_of(model, "").context.session
        gc.collect()  # ranks tell each other of a model that they have dropped
        train(run, model, optimizer, loss, steps=3)
        with mock.patch.object(session.mailbox, "send", wraps=session.mailbox.send) as send:
            session.agree("a count")
            for _ in range(2):
                run.backward(loss(run, model))
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                model.zero_grad()
            session.agree("the end of a count")
        kinds = collections.Counter(call.args[1] for call in send.call_args_list)
        # Probes go by the clock, and a tally's answer may be passed on at either side of the count's start.
        # An "answer" may be to a rank whose own count has not begun, or is over. Within one, its request is counted.
        uncounted = ("probe", "status", "answered", "tallied", "answer")
        sent[depth] = {kind: n for kind, n in kinds.items() if kind not in uncounted}
    assert sent[3] == sent[12], sent
    neighbours = len(session.children) + (session.parent is not None)
    met = 2 if stage == 3 else 1
    assert sum(sent[12].values()) == neighbours * (2 * (3 + met) + 2)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("skipped", [{1: (2, 3)}, {0: (0,), 1: (5,)}], ids=["middle", "ends"])
@pytest.mark.parametrize("overlap", [True, False])
def test_a_rank_skips_layers_between_the_users_collectives(stage, skipped, overlap):
    steps = [skipped if step in (0, 3, 4) else {} for step in range(7)]
    matches_oracle(lambda run: train_and_check_the_order(run, steps), stage=stage, overlap=overlap)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_that_reads_alone_in_backward_crosses_no_collective(stage):
    def loop(run):
        model, optimizer = prepared(run, Stack(shares=True), adamw)
        seen = []

        def look(_):
            if run.rank == 0:
                with torch.no_grad():
                    seen.append(model[0].weight.abs().sum())

        model[3].register_forward_hook(lambda _, __, output: output.register_hook(look) and None)
        return train(run, model, optimizer, loss, steps=4), seen

    matches_oracle(loop, stage=stage)


def test_ranks_that_evaluate_together_use_collectives_and_one_with_more_batches_reads_alone():
    def loop(run):
        model, optimizer = prepared(run, Stack())
        train(run, model, optimizer, loss, steps=1)
        with torch.no_grad(), keeping_nothing(), lone_reads() as read:
            dist.barrier()
            seen = [loss(run, model) for _ in range(3)]
            assert not read.called
            seen += [loss(run, model) for _ in range(2 * run.rank)]
            assert read.called == (run.sharded and run.rank == 1)
        dist.all_reduce(ones(1))
        return seen, train(run, model, optimizer, loss, steps=2)

    matches_oracle(loop, stage=3)


def test_a_lone_forward_does_not_wait_for_ranks_that_wait_for_a_file(tmp_path):
    run = ShardedRun(stage=3)
    model, _ = prepared(run, Stack())
    if run.rank == 0:
        with torch.no_grad():
            assert loss(run, model).isfinite()
        (tmp_path / "done").touch()
    while not (tmp_path / "done").exists():
        time.sleep(0.05)


def test_a_rank_whose_forward_raises_leaves_nobody_waiting():
    def loop(run):
        model, optimizer = prepared(run, Stack(), adamw)
        train(run, model, optimizer, loss, steps=3)
        with model[2].register_forward_hook(lambda *_: [1 / run.rank, None][1]), contextlib.suppress(ZeroDivisionError):
            loss(run, model).item()
        dist.all_reduce(ones(1))
        return train(run, model, optimizer, loss, steps=2)

    matches_oracle(loop, stage=3)


def test_passes_that_alternate_each_get_their_own_order():
    run = ShardedRun(stage=3)
    (generator, first), (critic, second) = prepared(run, Stack(), adamw), prepared(run, Stack(), adamw)

    def step():
        critic(generator(run.randn(4, 5)).detach()).mean().backward()
        second.step()
        critic(generator(run.randn(4, 5))).mean().backward()
        first.step()
        first.zero_grad(), second.zero_grad()

    for _ in range(10):
        step()
    with lone_reads() as read, mock.patch.object(CollectiveTransport, "all_gather_for_others") as wasted:
        step()
    assert not read.called and not wasted.called, (read.call_count, wasted.call_count)


@pytest.mark.parametrize("reentrant", [False, True])
def test_accumulating_and_checkpointing_passes_stay_in_the_agreed_order(reentrant):
    def loop(run):
        model, optimizer = prepared(run, Stack(), sgd)

        def checkpointed():
            x = run.randn(4, 5).requires_grad_()
            return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant).square().mean()

        with lone_reads() as read:
            for _ in range(3):
                with model.no_sync():
                    checkpointed().backward()
                run.backward(checkpointed())
                optimizer.step()
                optimizer.zero_grad()
        assert not read.called

    matches_oracle(loop, stage=3)


def test_ranks_wait_out_a_long_evaluation_on_one_of_them():
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, Stack())
    train(run, model, optimizer, loss, steps=2)
    with mock.patch.object(meetings, "LONG_WAIT", 1.0), keeping_nothing():
        for _ in range(10 * (run.rank == 0)):
            with torch.no_grad():
                loss(run, model)
            time.sleep(0.2)
        with lone_reads() as read:
            train(run, model, optimizer, loss, steps=1)
    assert not read.called


@pytest.mark.ranks(2, 3, seconds=120)
@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_skip_layers_at_random_between_the_users_collectives(stage):
    chance = random.Random(sampling.seed())
    ranks = range(dist.get_world_size())
    steps = [{rank: chance.sample(range(6), chance.choice([0, 0, 1, 3])) for rank in ranks} for _ in range(10)]
    matches_oracle(lambda run: train_and_check_the_order(run, [*steps, {}, {}, {}]), 1e-4, stage=stage)


def test_a_backward_pass_that_raised_is_ended_though_one_ranks_autograd_still_holds_it():
    def fail(grad):
        raise ValueError("before any gradient")

    def holding(callback):
        held.append(callback)
        after_backward(callback)

    def loop(run):
        model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5).requires_grad_(False))
        model, optimizer = prepared(run, model)
        train(run, model, optimizer, loss, steps=3)
        run.backward(loss(run, model))
        with model[1].register_forward_hook(lambda module, args, output: (output.register_hook(fail), None)[1]):
            doomed = loss(run, model)
        hold = mock.patch.object(_compat, "after_backward", holding if run.rank else after_backward)
        with hold, pytest.raises(ValueError, match="before any gradient"):
            doomed.backward()
        optimizer.zero_grad(set_to_none=False)
        return train(run, model, optimizer, loss, steps=2)

    held, after_backward = [], _compat.after_backward
    matches_oracle(loop, stage=3)
