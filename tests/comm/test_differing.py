"""Ranks that do different things get the oracle's results, on both transports."""

import contextlib
import io
import random
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.late import late
from support.models import Block, LanguageModel, adamw, loss_of, mlp, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import ON_DEVICE
from support.ranks import on_ranks
from torch import nn

import zeroshard
from zeroshard.comm.collective import CollectiveTransport
from zeroshard.comm.cpu import CpuTransport
from zeroshard.engine.engine import engine_of

TRANSPORTS = {
    "cpu": contextlib.nullcontext,
    "late": lambda: late(CpuTransport),
    "collective": lambda: late(CollectiveTransport),
}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.experts = nn.Linear(5, 5), nn.ModuleList(Block(5) for _ in range(5))

    def forward(self, x, route):
        x = self.first(x)
        for index in route:
            x = self.experts[index](x)
        return x


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("stage", "transport"), [(0, "collective"), (2, "cpu"), (3, "cpu"), (3, "collective")])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_each_rank_takes_its_own_route(stage, transport, precision):
    def loop(run):
        model, optimizer = prepared(run, Experts(), adamw)
        routes, unused = random.Random(run.rank), []
        for _ in range(3):
            route = routes.choices(range(4), k=routes.randrange(4))
            run.backward(model(run.randn(4, 5), route).square().mean())
            unused.append([param.grad is None for param in model.parameters()])
            optimizer.step()
            optimizer.zero_grad()
        return unused

    with TRANSPORTS[transport]():
        matches_oracle(loop, 1e-5 if precision == "fp32" else 0.02, stage=stage, precision=precision, units=[Block])


@pytest.mark.ranks(2)
def test_a_model_that_only_one_ranks_backward_reaches():
    def loop(run):
        (first, first_optimizer), (second, second_optimizer) = prepared(run, mlp(5, 5)), prepared(run, mlp())
        for step in range(3):
            hidden = first(run.randn(4, 5))
            run.backward((second(hidden) if run.rank == step else hidden).square().mean())
            for optimizer in (first_optimizer, second_optimizer):
                optimizer.step()
                optimizer.zero_grad()

    matches_oracle(loop, stage=3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transport", ["cpu", "collective"])
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.long
def test_a_slow_reader_sees_its_own_step_at_every_point_of_it(transport, on_disk):
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(depth=1))
        seen = []

        def look():
            if run.rank == 0:
                time.sleep(0.02)
                grad, file = model.head.weight.grad, io.BytesIO()
                torch.save(model.state_dict(), file)
                seen.append([torch.load(io.BytesIO(file.getvalue())), model(run.tokens(9, 3)).detach()])
                seen.append(None if grad is None else [grad.norm(1), grad.norm(), grad.clone()])

        for _ in range(2):
            run.backward(loss_of(run, model))
            for action in (
                lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
                optimizer.step,
                optimizer.zero_grad,
            ):
                look()
                action()
            look()
        dist.barrier()  # or the last lone pass would first wait for a rank that is merely idle
        return seen

    with TRANSPORTS[transport]():
        matches_oracle(loop, stage=3, on_disk=on_disk)


@pytest.mark.ranks(2)
def test_a_slow_rank_is_no_fault_and_waiting_for_it_takes_no_cpu():
    run = ShardedRun(stage=3, timeout=0.5)
    model, optimizer = prepared(run, mlp())
    train(run, model, optimizer, steps=1)
    start = time.process_time()
    time.sleep(4 * run.rank)
    train(run, model, optimizer, steps=1)
    assert time.process_time() - start < 0.5


@pytest.mark.ranks(2, 4)
def test_a_steady_step_has_at_most_three_agreements_and_no_second_round():
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, LanguageModel(tied=True), adamw)
    engine = engine_of(model, "")
    train(run, model, optimizer, steps=2)
    agreements, reduced, reduce = engine.context.session.agreements, [], engine.context.transport.reduce_scatter
    engine.context.transport.reduce_scatter = lambda *arguments: reduced.append(1) or reduce(*arguments)
    train(run, model, optimizer, steps=1)
    expected = 2 if ON_DEVICE else 3  # a device sums the norms with a collective
    assert (engine.context.session.agreements - agreements, len(reduced)) == (expected, len(engine.buckets))


READS = ["evaluate", "read", "save", "pause", "accumulate"]
STEP = st.tuples(st.lists(st.sampled_from(READS), max_size=3), st.lists(st.integers(0, 4), max_size=3))


def follow(run, scripts):
    model, optimizer = prepared(run, Experts(), sgd)
    seen = []
    for actions, route in scripts[run.rank]:
        for action in actions:
            if action == "evaluate":
                with torch.no_grad():
                    seen.append(model(run.randn(2, 5), route[::-1]))
            elif action == "accumulate":
                with model.no_sync():
                    model(run.randn(2, 5), route[1:]).square().mean().backward()
            elif action == "pause":
                time.sleep(0.01)
            else:
                seen.append(model.first.weight.norm() if action == "read" else model.state_dict()["first.bias"].clone())
        run.backward(model(run.randn(4, 5), route).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return seen


def compare_scripts(scripts, stage, transport):
    with TRANSPORTS[transport]():
        matches_oracle(lambda run: follow(run, scripts), stage=stage, units=[Block])


@settings(derandomize=True, deadline=None, max_examples=12, suppress_health_check=list(HealthCheck))
@given(st.data(), st.integers(2, 4), st.sampled_from([0, 2, 3, 3]), st.sampled_from(list(TRANSPORTS)))
def test_any_mix_of_reads_and_routes_gives_the_oracles_result(data, size, stage, transport):
    scripts = [data.draw(st.lists(STEP, min_size=2, max_size=2)) for _ in range(size)]
    on_ranks(size, compare_scripts, scripts, stage, transport)


def attempt(scripts, stage):
    run = ShardedRun(stage=stage)
    model, optimizer = prepared(run, mlp())
    actions = {
        "backward": lambda: run.backward(loss_of(run, model)),
        "step": optimizer.step,
        "edit": lambda: model[0].bias.data.add_(1),
    }
    try:
        for action in scripts[dist.get_rank()]:
            actions[action]()
        zeroshard.release(model)
    except zeroshard.ZeroshardError as error:
        return str(error)
    return None


@settings(derandomize=True, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.lists(st.sampled_from(["backward", "step", "edit"]), max_size=3), min_size=2, max_size=3),
    st.sampled_from([2, 3]),
)
def test_any_mismatch_of_writes_is_a_named_error_on_every_rank(scripts, stage):
    errors = on_ranks(len(scripts), attempt, scripts, stage, seconds=30)
    if all(script == scripts[0] for script in scripts):
        assert errors == [None] * len(scripts)
    else:
        assert all(error and "rank " in error and " is in " in error for error in errors), errors


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_one_rank_sends_its_weights_to_another(stage, asynchronous):
    def loop(run):
        model, optimizer = prepared(run, mlp(width=5000))
        train(run, model, optimizer, steps=1)
        received = [torch.zeros(param.shape, device=run.device) for param in model.parameters()]
        for param, copy in zip(model.parameters(), received, strict=True):
            if run.rank == 1:
                dist.recv(copy, 0)
            elif asynchronous:
                dist.isend(param.data, 1).wait()
            else:
                dist.send(param.data, 1)
        return received, train(run, model, optimizer, steps=1)

    matches_oracle(loop, 1e-4, stage=stage)
