"""The bytes that a rank holds and sends. Results alone would pass with an engine that shards nothing."""

import gc
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import adamw, prepared, train
from support.oracle import STAGES, ShardedRun
from support.paths import DEVICE, ON_DEVICE, PATH, cpu_only, marked
from torch import nn

import zeroshard
from zeroshard.cli import planning
from zeroshard.engine.bucket import BucketState
from zeroshard.engine.engine import engine_of

WIDTH, DEPTH = 96, 12
PARAMETERS = DEPTH * WIDTH * (WIDTH + 1)


def stack():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))


def loss(run, model):
    return model(run.randn(1, WIDTH)).square().mean()


def live_bytes():
    """Of every plain tensor in the process, whatever zeroshard believes that it holds."""
    if ON_DEVICE:
        torch.accelerator.synchronize()  # a simulated collective has host memory of its own while it runs
    gc.collect()
    storages = [
        t.untyped_storage() for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter) and not t.is_meta
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def sent_in_a_step(run, model, optimizer):
    """Bytes, bytes over the network, and messages, once the loop is steady."""
    connection = engine_of(model, "").context.transport.connection
    readings = []
    for steps in (2, 1):
        train(run, model, optimizer, loss, steps)
        with connection.session.mutation("a count"):
            readings.append([connection.p2p.bytes_sent, connection.p2p.bytes_to_other_hosts, connection.p2p.messages])
    return [after - before for before, after in zip(*readings, strict=True)]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_bytes_held_and_sent(stage, precision):
    ranks, run = dist.get_world_size(), ShardedRun(stage=stage, precision=precision)
    prepared(ShardedRun(), nn.Linear(1, 1))  # an agreement, which frees the models of earlier tests
    gc.collect()
    prepared(ShardedRun(), nn.Linear(1, 1))
    before = live_bytes()
    config = zeroshard.Config(precision=precision, units=[nn.Linear])
    planned = planning.rows(planning.buckets_of(stack(), config, torch.device(DEVICE)), ranks)[stage].needs
    model, optimizer = prepared(run, stack(), adamw)
    sent = sent_in_a_step(run, model, optimizer)[0]
    loss(run, model).backward()  # an accelerator has freed the cleared gradients
    optimizer.step()
    report = zeroshard.memory_report(model)

    in_16_bits = [18, 4 + 16 / ranks, 2 + 16 / ranks, 16 / ranks]
    in_32_bits = [16, 4 + 12 / ranks, 4 + 12 / ranks, 16 / ranks]
    bound = PARAMETERS * (in_32_bits if precision == "fp32" else in_16_bits)[stage]
    assert report.model_state <= 1.01 * bound, str(report)
    assert report.model_state == pytest.approx(planned.model_state, rel=0.01)
    with engine_of(model, "").context.session.mutation("a count"):  # no transfer holds a buffer
        held = live_bytes() - before
    assert held == pytest.approx(report.total, rel=0.05), (held, report.total)
    assert report.total - report.model_state <= 12 * 2**16

    all_reduce = 2 * PARAMETERS * (4 if precision == "fp32" else 2) * (ranks - 1) / ranks
    limit = 1.5 if stage == 3 else 1
    if stage == 0 and precision == "bf16":  # the CPU passes the fp32 sums round, and NCCL all-reduces in fp32
        limit = 2 if ON_DEVICE else 1.5
    elif ON_DEVICE and precision == "bf16":  # within a host, a reduce-scatter sends gradients in fp32
        limit += 0.5
    assert 0.9 * all_reduce <= sent <= 1.02 * limit * all_reduce, sent / all_reduce
    assert stage == 0 or sent <= planned.traffic


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2])
def test_no_sync_sends_nothing(stage):
    run = ShardedRun(stage=stage)
    model, _ = prepared(run, stack())
    connection = engine_of(model, "").context.transport.connection
    before = connection.p2p.bytes_sent, connection.session.agreements
    with model.no_sync():
        for _ in range(1 + run.rank):
            run.backward(loss(run, model))
    assert (connection.p2p.bytes_sent, connection.session.agreements) == before


needs_shared_memory = pytest.mark.skipif(ON_DEVICE or PATH.across_hosts, reason="needs the CPU's shared memory")


def as_on_several_hosts(wanted=True):
    return mock.patch.dict(os.environ, {"ZEROSHARD_SHARED_MEMORY": "0" if wanted else "1"})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ahead", marked([False, True], needs_shared_memory, False))
def test_stage_3_holds_a_few_units_at_a_time_and_fetches_ahead_unless_it_can_read_in_place(ahead):
    run = ShardedRun(stage=3)
    prepared(run, nn.Linear(1, 1))  # connects the ranks
    with as_on_several_hosts(ahead):
        model, optimizer = prepared(run, stack())
    train(run, model, optimizer, loss, steps=1)
    buckets, seen = engine_of(model, "").buckets, []

    def look(*_):
        seen.append([i for i, bucket in enumerate(buckets) if bucket.state is not BucketState.SHARDED])

    for layer in model:
        layer.register_forward_pre_hook(look)
        layer.register_forward_hook(lambda _, __, output: output.register_hook(look) and None)
    train(run, model, optimizer, loss, steps=1)
    assert seen[5] == [5, 6][: 1 + ahead]
    assert seen[DEPTH + 5] == [6][:ahead]  # layer 7 has its gradients, and backward is about to enter layer 6
    assert max(map(len, seen)) <= 2


@pytest.mark.ranks(2)
def test_gradients_leave_while_backward_runs_even_past_an_unused_layer():
    class Unused(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    run = ShardedRun(stage=2)
    model, _ = prepared(run, Unused(stack(), nn.Linear(WIDTH, WIDTH)))
    p2p, sent = engine_of(model, "").context.transport.connection.p2p, []
    model[0][0].register_forward_hook(
        lambda _, __, out: out.register_hook(lambda _: sent.append(p2p.bytes_sent)) and None
    )
    start = p2p.bytes_sent
    run.backward(loss(run, model))
    assert sent[0] - start > 0.8 * (p2p.bytes_sent - start)


@cpu_only("it counts the CPU transport's messages")
@pytest.mark.ranks(2, fresh=True)
def test_without_shared_memory_the_count_is_what_crosses_the_network():
    os.environ["ZEROSHARD_SHARED_MEMORY"] = "0"
    run = ShardedRun(stage=3)
    sent, over_network, _ = sent_in_a_step(run, *prepared(run, stack(), adamw))
    assert sent == over_network > 0
    assert "memfd:zeroshard" not in Path("/proc/self/maps").read_text()


@cpu_only("it counts the CPU transport's messages")
@pytest.mark.ranks(4)
def test_sharding_within_a_host_keeps_most_traffic_there():
    """With two hosts of two ranks, count the bytes that each rank sends to the other host."""
    rank, crossing = dist.get_rank(), {}
    prepared(ShardedRun(), nn.Linear(1, 1))  # connects the ranks
    for shard_size in (4, 2):
        run = ShardedRun(stage=3, shard_size=shard_size)
        with as_on_several_hosts(shard_size == 4):
            model, optimizer = prepared(run, stack(), adamw)
        train(run, model, optimizer, loss, steps=1)
        connection = engine_of(model, "").context.transport.connection
        with mock.patch.object(connection.p2p, "isend", wraps=connection.p2p.isend) as isend:
            dist.barrier()
            train(run, model, optimizer, loss, steps=1)
        sent = [part for call in isend.call_args_list if call.args[0] // 2 != rank // 2 for part in call.args[1]]
        crossing[shard_size] = sum(part.nbytes for part in sent) / (4 * PARAMETERS)
    assert crossing[4] == pytest.approx(3 * 2 / 4, rel=0.1)  # three passes, a quarter to each of two ranks
    assert crossing[2] == pytest.approx(1 / 2, rel=0.01)  # an all-reduce of half the gradient between two
