"""Between hosts, 16-bit gradients travel in 16 bits and are summed in fp32. See Note [Routes of a reduction]."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import prepared, sgd
from support.oracle import ShardedRun
from support.paths import DEVICE
from torch import nn

from zeroshard import frameworks
from zeroshard.comm.launcher import Launcher
from zeroshard.comm.mesh import Mesh
from zeroshard.engine.engine import engine_of

pytestmark = pytest.mark.ranks(4, fresh=True, seconds=120)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
SIZES = (70, 300, 41, 128, 90)


class Layer(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(rows, 33))

    def forward(self, gradient):
        return (self.weight * gradient).sum(dtype=torch.float32)


class Given(nn.ModuleList):
    """A model whose gradients are its inputs."""

    def __init__(self):
        super().__init__(map(Layer, SIZES))

    def forward(self, gradients, hook=None):
        total = 0
        for index, (layer, gradient) in enumerate(zip(self, gradients, strict=True)):
            total = total + layer(gradient.to(DEVICE))
            if hook is not None and index == hook[0]:
                total.register_hook(hook[1])
        return total


def on_hosts(hosts):
    os.environ["NCCL_HOSTID"] = hosts[dist.get_rank()]


def gradients(rank, dtype, step=0):
    generator = torch.Generator().manual_seed(4 * step + rank)
    return [torch.randn(rows, 33, generator=generator).to(dtype) for rows in SIZES]


def by_layer(dtype, step=0):
    """For each layer, the ranks' gradients in fp32, by host."""
    of_ranks = [gradients(rank, dtype, step) for rank in range(4)]
    return [torch.stack(each).float().view(2, 2, -1, 33) for each in zip(*of_ranks, strict=True)]


def averaged(model):
    return [layer.weight.grad.cpu() for layer in model]


def launches_in(function):
    """The collectives on whole buckets or shards, each with its ranks and the dtype that it sends."""
    with mock.patch.object(Launcher, "launch", autospec=True, side_effect=Launcher.launch) as launch:
        function()
    calls = [call.args[1:4] for call in launch.call_args_list]
    return {(each.__name__, tuple(ranks), args[-1].dtype) for ranks, each, args in calls if args[0].numel() > 100}


@pytest.mark.parametrize(
    "precision, stage, shard_size", [("bf16", 2, 4), ("fp16", 3, 4), ("bf16", 3, 2), ("fp16", 2, 2)]
)
def test_each_hosts_sum_is_rounded_and_so_is_the_sum_that_replicas_share(precision, stage, shard_size):
    on_hosts("aabb")
    dtype, rank = DTYPES[precision], dist.get_rank()
    model, _ = prepared(ShardedRun(stage=stage, precision=precision, shard_size=shard_size), Given(), sgd)
    expected = [0] * len(SIZES)
    for step in range(5):  # they accumulate, and the last are steady
        loss = model(gradients(rank, dtype, step))
        launches = launches_in(loss.backward)
        for index, terms in enumerate(by_layer(dtype, step)):
            mean = terms.mean(1).to(dtype).float().mean(0)
            expected[index] += mean if shard_size == 4 else mean.to(dtype).float()
        torch.testing.assert_close(averaged(model), expected, rtol=1e-6, atol=1e-6)

    host, place = (rank - rank % 2, rank - rank % 2 + 1), (rank % 2, rank % 2 + 2)
    assert {("reduce_scatter", host, torch.float32), ("all_to_all", place, dtype)} <= launches
    assert all(ranks == host or sent == dtype for _, ranks, sent in launches), "fp32 has crossed the network"


@pytest.mark.parametrize("shard_size", [4, 2])
def test_the_largest_fp16_gradients_stay_finite(shard_size):
    on_hosts("aabb")
    model, _ = prepared(ShardedRun(stage=2, precision="fp16", shard_size=shard_size), Given(), sgd)
    model([torch.full((rows, 33), 65504, dtype=torch.float16) for rows in SIZES]).backward()
    assert all((grad == 65504).all() for grad in averaged(model))


@pytest.mark.parametrize(
    "hosts, options",
    [
        ("aaaa", {"precision": "bf16", "shard_size": 2}),
        ("aaab", {"precision": "bf16"}),
        ("abab", {"precision": "bf16"}),
        ("aabb", {"precision": "bf16", "stage": 0}),
        ("aabb", {"precision": "fp32"}),
        ("aabb", {"precision": "fp32", "shard_size": 2}),
    ],
    ids=str,
)
def test_nothing_is_rounded_in_any_other_case(hosts, options):
    on_hosts(hosts)
    dtype = DTYPES.get(options["precision"], torch.float32)
    model, _ = prepared(ShardedRun(**{"stage": 2} | options), Given(), sgd)
    model(gradients(dist.get_rank(), dtype)).backward()
    torch.testing.assert_close(averaged(model), [terms.mean((0, 1)) for terms in by_layer(dtype)], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("shard_size", [4, 2])
def test_compressed_gradients_cross_the_network_once_for_each_host_and_without_bias(shard_size):
    on_hosts("aabb")
    rank, passes = dist.get_rank(), 16
    run = ShardedRun(stage=2, precision="bf16", compress_traffic=True, shard_size=shard_size)
    model, _ = prepared(run, Given(), sgd)
    expected = [terms.mean((0, 1)) for terms in by_layer(torch.bfloat16)]

    def error(count):
        return max((grad / count - each).std() for grad, each in zip(averaged(model), expected, strict=True))

    launches = launches_in(model(gradients(rank, torch.bfloat16)).backward)
    of_one_pass = error(1)
    for _ in range(passes - 1):
        model(gradients(rank, torch.bfloat16)).backward()
    assert of_one_pass < 0.02 and error(passes) < 0.4 * of_one_pass
    if shard_size == 4:
        assert {(name, len(ranks), sent) for name, ranks, sent in launches} == {
            ("reduce_scatter", 2, torch.float32),
            ("all_to_all", 2, torch.uint8),
        }


@pytest.mark.parametrize("shard_size", [4, 2])
def test_the_standby_thread_takes_the_same_route(shard_size):
    on_hosts("aabb")
    rank = dist.get_rank()
    model, _ = prepared(ShardedRun(stage=3, precision="bf16", shard_size=shard_size), Given(), sgd)
    group = dist.new_group(backend="gloo")

    def barrier(grad):
        grad.item()
        dist.barrier(group)

    for step in range(6):
        model.zero_grad()
        model(gradients(rank, torch.bfloat16), (3 * (rank == 1), barrier) if step == 5 else None).backward()
    torch.testing.assert_close(
        averaged(model), [terms.mean((0, 1)) for terms in by_layer(torch.bfloat16)], rtol=0, atol=0.02
    )


@pytest.mark.ranks(8, fresh=True, seconds=120)
def test_replicas_whose_shard_ranks_take_different_routes_get_one_average():
    on_hosts("aaaaaabb")
    model, _ = prepared(ShardedRun(stage=2, precision="fp16", shard_size=4), Given(), sgd)
    model([torch.full((rows, 33), 1.0 + dist.get_rank(), dtype=torch.float16) for rows in SIZES]).backward()
    assert all((grad == 4.5).all() for grad in averaged(model))


def test_a_partial_average_that_clipping_finishes_keeps_its_loss_scale():
    on_hosts("aabb")
    model, optimizer = prepared(ShardedRun(stage=2, precision="fp16", shard_size=2, loss_scale=2.0**14), Given(), sgd)
    with frameworks.accumulating(model):
        optimizer.backward(2.0**-20 * model([torch.full((rows, 33), 2.0**-8, dtype=torch.float16) for rows in SIZES]))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert all((grad == 2.0**-28).all() for grad in averaged(model))  # which is zero in fp16


def test_no_two_communicators_share_a_name():
    """The second would find the first one's addresses in the store, and now and then hang."""
    model, _ = prepared(ShardedRun(stage=2, shard_size=2), Given(), sgd)
    transport = engine_of(model, "").context.transport
    transport._launcher.connect(Mesh(dist.get_rank(), tuple(range(4)), 2))  # as for experts
    communicators = set(transport._launcher._communicators.values())
    assert len({each.name for each in communicators}) == len(communicators)
