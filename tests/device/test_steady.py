"""In a steady pass only streams wait, and a rank may still depart from it without notice. See Note [Running ahead]."""

import contextlib
import random
import time
from unittest import mock

import pytest
import simdevice
import torch
import torch.distributed as dist
from support import sampling
from support.models import adamw, prepared, sgd
from support.oracle import ShardedRun, matches_oracle
from torch import nn

from zeroshard import _compat
from zeroshard.comm.collective import CollectiveTransport
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.launcher import Transfer
from zeroshard.engine import steady
from zeroshard.engine.bucket import Bucket

pytestmark = pytest.mark.ranks(2, seconds=120)

DEPTH = 6
SETTLED = 5  # steps, after which a loop that repeats itself is steady
STAGES = pytest.mark.parametrize("stage", [2, 3])


class Calling(torch.autograd.Function):
    """Passes its input and its gradient through the user's calls."""

    @staticmethod
    def forward(ctx, x, in_forward, in_backward):
        ctx.in_backward = in_backward
        return in_forward(x.clone())

    @staticmethod
    def backward(ctx, grad):
        return ctx.in_backward(grad), None, None


class Stack(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(5, 5) for _ in range(DEPTH))

    def forward(self, x, skipped=(), calls=None):
        """`calls` has the two functions that follow a layer, by its index."""
        x = x.requires_grad_(torch.is_grad_enabled())
        for index, layer in enumerate(self):
            x = x if index in skipped else x + layer(x).tanh()
            if index in (calls or {}):
                x = Calling.apply(x, *calls[index])
        return x


def nothing(x):
    return x


def on_the_stream(x):
    mean = x.mean()
    dist.all_reduce(mean)
    return x - 0.1 * mean


def read_by_the_host(x):
    mean = x.mean()
    dist.all_reduce(mean)
    return x - 0.1 * mean.item()


def step(run, model, optimizer, **options):
    loss = model(run.randn(4, 5), **options).square().mean()
    run.backward(loss)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), norm


def spying(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def polls_in(function):
    """Count how often the host waits until a collective is over."""
    with spying(TreeSession, "poll") as poll:
        function()
    return sum(call.args[3:] != (0,) for call in poll.call_args_list)


def settle(run, model, optimizer, **options):
    """Repeat a step until it is steady."""
    results = [step(run, model, optimizer, **options) for _ in range(SETTLED)]
    assert polls_in(lambda: results.append(step(run, model, optimizer, **options))) == 0
    return results


def let_collectives_cross():
    """Forget which collectives the ranks have launched in different orders, as they may while ranks differ."""
    torch.accelerator.synchronize()
    simdevice.out_of_order()


def departing(run, usual, once, optimizer=sgd):
    """Make one step with the options `once`, between steady ones."""
    model, optimizer = prepared(run, Stack(), optimizer)
    results = settle(run, model, optimizer, **usual)
    results.append(step(run, model, optimizer, **once))
    results += [step(run, model, optimizer, **usual) for _ in range(SETTLED)]
    let_collectives_cross()
    return results + settle(run, model, optimizer, **usual)


@STAGES
@pytest.mark.parametrize("call", [nothing, on_the_stream, read_by_the_host])
def test_a_loop_that_repeats_itself_stops_polling(stage, call):
    calls = dict.fromkeys(range(DEPTH), (call, call))
    matches_oracle(lambda run: settle(run, *prepared(run, Stack(), adamw), calls=calls), stage=stage)


@pytest.mark.parametrize(
    "options",
    [
        {"offload_optimizer": "cpu"},
        {"offload_optimizer": "disk", "offload_params": "disk"},
        {"memory_budget": "1GB"},
        {"recompute": "offload"},
    ],
    ids=str,
)
def test_no_buffer_on_the_host_is_used_again_too_early(options, tmp_path):
    matches_oracle(lambda run: settle(run, *prepared(run, Stack(), adamw)), stage=3, offload_dir=tmp_path, **options)


@STAGES
@pytest.mark.parametrize("syncs_each", [True, False])
def test_accumulating_and_logging_now_and_then_are_steady_too(stage, syncs_each):
    run = ShardedRun(stage=stage)
    model, optimizer = prepared(run, Stack(), adamw)

    def three_steps():
        for _ in range(3):
            for _ in range(2):
                with contextlib.nullcontext() if syncs_each else model.no_sync():
                    model(run.randn(4, 5)).mean().backward()
            loss, _ = step(run, model, optimizer)
        dist.all_reduce(loss)

    for _ in range(4):
        three_steps()
    assert polls_in(three_steps) == 0


def test_ranks_that_always_differ_alike_are_steady_and_keep_no_unused_all_gather():
    def loop(run):
        model, optimizer = prepared(run, Stack(), sgd)
        kept = []
        if run.sharded:
            abandoned = next(iter(model.parameters()))._sharded_storage.context.session.abandoned
            model[-1].register_forward_hook(lambda *_: kept.append(len(abandoned)))
        results = settle(run, model, optimizer, skipped=(1, 3) * run.rank)
        with mock.patch.object(Transfer, "is_over", lambda _: False):  # as on a device that is far behind
            results.append(step(run, model, optimizer, skipped=(1, 3) * run.rank))
        assert not any(kept[-1:])
        return results

    matches_oracle(loop, stage=3)


@STAGES
@pytest.mark.parametrize("place", ["before", "forward", "backward"])
def test_a_late_rank_is_only_waited_for(stage, place):
    def loop(run):
        def late(x):
            time.sleep(1.0 * run.rank * run.sharded)
            return on_the_stream(x)

        model, optimizer = prepared(run, Stack(), sgd)
        results = settle(run, model, optimizer, calls={2: (on_the_stream, on_the_stream)})
        time.sleep(1.0 * run.rank * run.sharded * (place == "before"))
        calls = [late if place == each else on_the_stream for each in ("forward", "backward")]
        assert polls_in(lambda: results.append(step(run, model, optimizer, calls={2: calls}))) == 0
        return results

    with mock.patch.multiple(steady, _TICK=0.05, _SURELY_HELD_UP=0.2), spying(Bucket, "read_alone") as read_alone:
        matches_oracle(loop, stage=stage)
    assert not read_alone.called


@STAGES
@pytest.mark.parametrize("skipped", [(0,), (2, 3), (4, 5)], ids=str)
def test_a_rank_skips_layers_without_notice(stage, skipped):
    with spying(Bucket, "read_alone") as read_alone:
        matches_oracle(lambda run: departing(run, {}, {"skipped": skipped * run.rank}), stage=stage)
    assert not read_alone.called


@STAGES
def test_a_rank_uses_a_layer_that_none_has_used_of_late(stage):
    def loop(run):
        model, optimizer = prepared(run, Stack(), sgd)
        results = settle(run, model, optimizer, skipped=(2,))
        return results, [step(run, model, optimizer, skipped=() if run.rank else (2,)) for _ in range(2)]

    matches_oracle(loop, stage=stage)


@pytest.mark.parametrize("stage, phase", [(2, "backward"), (3, "forward"), (3, "backward")])
@pytest.mark.parametrize("call", [on_the_stream, read_by_the_host])
@pytest.mark.parametrize("is_new", [True, False])
def test_a_rank_is_early_at_a_collective_that_the_others_reach_only_with_its_help(stage, phase, call, is_new):
    """Rank 0's stream waits for collectives that rank 1 has yet to launch, while rank 1's waits for rank 0's."""
    if phase == "forward":
        calls = {4: (call, nothing)}
        once = {"calls": calls, "skipped": (1, 2, 3, 4) * dist.get_rank()}
    else:
        calls = {0: (nothing, call)}
        once = {"calls": {4 * dist.get_rank(): (nothing, call)}}

    def loop(run):
        return departing(run, {} if is_new else {"calls": calls}, once)

    with spying(CollectiveTransport, "apart_from_compute") as standing_by:
        matches_oracle(loop, stage=stage)
    assert standing_by.called == (dist.get_rank() == 1)


@STAGES
@pytest.mark.parametrize("skipped", [(1,), (4,), (2, 3)], ids=str)
def test_the_loop_goes_on_while_the_standby_thread_waits_for_a_peer_that_needs_its_next_call(stage, skipped):
    calls = dict.fromkeys(range(DEPTH), (read_by_the_host, read_by_the_host))
    once = {"calls": calls, "skipped": skipped * dist.get_rank()}
    matches_oracle(lambda run: departing(run, {"calls": calls}, once), stage=stage)


@pytest.mark.ranks(4, seconds=120)
@pytest.mark.parametrize(
    "options",
    [
        {"stage": 3, "shard_size": 2},
        {"stage": 0},
        {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"},
        {"stage": 3, "overlap": False},
    ],
    ids=str,
)
def test_the_standby_thread_works_with_each_placement(options):
    once = {"calls": {4 * (dist.get_rank() == 1): (nothing, read_by_the_host)}}
    with spying(CollectiveTransport, "reduce_scatter_for_others") as standing_by:
        matches_oracle(lambda run: departing(run, {}, once, adamw), 1e-4, **options)
    assert standing_by.called or dist.get_rank() != 1


@pytest.mark.ranks(3, seconds=120)
def test_a_collective_of_two_ranks_is_issued_before_a_pass_on_one_and_after_it_on_the_other():
    pair = dist.new_group([0, 1])

    def loop(run):
        model, optimizer = prepared(run, Stack(), sgd)
        results = settle(run, model, optimizer)
        total = run.randn(1)
        if run.rank == 0:
            dist.all_reduce(total, group=pair)
        results.append(model(run.randn(4, 5)).sum().item())
        if run.rank == 1:
            dist.all_reduce(total, group=pair)
        results += [total, step(run, model, optimizer)]
        let_collectives_cross()
        return results

    matches_oracle(loop, stage=3)


@STAGES
def test_a_rank_skips_ahead_to_a_barrier_over_gloo(stage):
    group = dist.new_group(backend="gloo")

    def barrier(x):
        x.sum().item()
        dist.barrier(group)
        return x

    once = {"calls": {0: (nothing, barrier), 4: (barrier, nothing)}, "skipped": (1, 2, 3, 4) * dist.get_rank()}
    matches_oracle(lambda run: departing(run, {}, once), stage=stage)


@pytest.mark.ranks(2, fresh=True, seconds=60)
def test_a_rank_waits_for_a_file_that_another_writes_later_in_the_pass(tmp_path):
    def loop(run):
        file = tmp_path / str(run.sharded)

        def wait(x):
            while not file.exists():
                time.sleep(0.05)
            return x

        def write(x):
            x.sum().item()
            file.touch()
            return x

        return departing(run, {}, {"calls": {0: (wait, nothing)} if run.rank else {4: (write, nothing)}})

    with mock.patch.object(_compat, "time_limit", lambda _: 3.0):
        matches_oracle(loop, stage=3)


@STAGES
def test_a_rank_evaluates_alone_between_steady_steps(stage):
    def loop(run):
        model, optimizer = prepared(run, Stack(), sgd)
        results = settle(run, model, optimizer)
        if run.rank == 0:
            with torch.no_grad():
                results.append(model(run.randn(4, 5)))
        return results + settle(run, model, optimizer)

    matches_oracle(loop, stage=stage)


def test_a_steady_forward_raises_on_one_rank():
    def fail(x):
        raise ValueError("a bad batch")

    def loop(run):
        model, optimizer = prepared(run, Stack(), sgd)
        results = settle(run, model, optimizer)
        with contextlib.suppress(ValueError):
            model(run.randn(4, 5), calls={1: (fail, nothing)} if run.rank else {}).sum().item()
        return results + settle(run, model, optimizer)

    matches_oracle(loop, stage=3)


@pytest.mark.ranks(2, 3, seconds=180)
@STAGES
def test_ranks_depart_from_steady_steps_at_random(stage):
    chance = random.Random(sampling.seed())

    def some_calls():
        kinds = [nothing, on_the_stream, read_by_the_host]
        return {index: chance.choices(kinds, k=2) for index in chance.sample(range(DEPTH), chance.randrange(3))}

    usual = some_calls()
    departures = [
        (chance.choice([usual, some_calls()]), [chance.sample(range(DEPTH), chance.randrange(5)) for _ in range(3)])
        for _ in range(3)
    ]

    def loop(run):
        model, optimizer = prepared(run, Stack(), sgd)
        results = []
        for calls, skipped in departures:
            results += [step(run, model, optimizer, calls=usual) for _ in range(SETTLED)]
            results += settle(run, model, optimizer, calls=usual)
            results.append(step(run, model, optimizer, calls=calls, skipped=skipped[run.rank]))
        let_collectives_cross()
        return results

    matches_oracle(loop, 1e-4, stage=stage)
