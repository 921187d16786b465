"""A collective or a message that only sends a weight is a read. One that changes a weight is an edit."""

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import refused
from support.models import adamw, loss_of, mlp, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import PATH, SIMULATED, cpu_only
from torch.distributed import _functional_collectives as functional


def blank(tensor):
    return torch.zeros(tensor.shape, device=tensor.device)


def wait_for(*works):
    for work in works:
        if work is not None:
            work.wait()


# Each gets the sharded tensor on rank 0, and a plain one on rank 1. It returns what it has received.


def broadcast(tensor, group, async_op):
    wait_for(dist.broadcast(tensor, 0, group, async_op))
    return tensor.clone()


def reduce(tensor, group, async_op):
    wait_for(dist.reduce(tensor, 1, group=group, async_op=async_op))
    return tensor.clone() if dist.get_rank() == 1 else None


def all_gather(tensor, group, async_op):
    wait_for(dist.all_gather(parts := [blank(tensor), blank(tensor)], tensor, group, async_op))
    return parts


def all_gather_into_tensor(tensor, group, async_op):
    joined = torch.cat([blank(tensor), blank(tensor)])
    wait_for(dist.all_gather_into_tensor(joined, tensor, group, async_op))
    return joined


def gather(tensor, group, async_op):
    parts = [blank(tensor), blank(tensor)] if dist.get_rank() == 1 else None
    wait_for(dist.gather(tensor, parts, 1, group, async_op))
    return parts


def scatter(tensor, group, async_op):
    parts = list(tensor.chunk(2)) if dist.get_rank() == 0 else None
    wait_for(dist.scatter(part := blank(tensor.chunk(2)[0]), parts, 0, group, async_op))
    return part


def reduce_scatter(tensor, group, async_op):
    part = blank(tensor.chunk(2)[0])
    wait_for(dist.reduce_scatter(part, list(tensor.chunk(2)), group=group, async_op=async_op))
    return part


def reduce_scatter_tensor(tensor, group, async_op):
    wait_for(dist.reduce_scatter_tensor(part := blank(tensor.chunk(2)[0]), tensor, group=group, async_op=async_op))
    return part


def all_to_all(tensor, group, async_op):
    wait_for(dist.all_to_all_single(mixed := blank(tensor), tensor, group=group, async_op=async_op))
    return mixed


def batched_send(tensor, group, async_op):
    rank = dist.get_rank()
    halves = [dist.P2POp(dist.irecv if rank else dist.isend, half, 1 - rank, group) for half in tensor.chunk(2)]
    wait_for(*dist.batch_isend_irecv(halves))
    return tensor.clone()


def functional_ones(tensor, group, async_op):
    results = functional.all_reduce(tensor, "sum", group), functional.broadcast(tensor, 0, group)
    return [result * 1 for result in results]


READS = [broadcast, reduce, all_gather, all_gather_into_tensor, gather, scatter, reduce_scatter_tensor]
READS += [all_to_all, batched_send, functional_ones]
if not SIMULATED:  # whose NCCL has only the form with one tensor
    READS.append(reduce_scatter)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_one_rank_alone_sends_weights_and_gradients_in_any_collective(stage):
    group = dist.new_group([0, 1])

    def loop(run):
        model, optimizer = prepared(run, mlp(width=12), adamw if stage == 2 else sgd)
        seen = {}
        for async_op in (False, True):
            run.backward(loss_of(run, model))
            for read in READS if run.rank < 2 else ():
                for name, tensor in ("weight", model[0].weight.data), ("gradient", model[0].weight.grad):
                    # gloo's reduce leaves partial sums in what it sends, which only a plain tensor would keep.
                    own = tensor.clone() if read is reduce and not run.sharded else tensor
                    seen[read.__name__, name, async_op] = read(blank(tensor) + 1 if run.rank else own, group, async_op)
            optimizer.step()
            optimizer.zero_grad()
        return seen

    matches_oracle(loop, stage=stage)


@pytest.mark.ranks(2)
@cpu_only("NCCL runs a group's calls in the order of their launches")
def test_an_asynchronous_broadcast_of_a_weight_does_not_wait_for_its_receiver():
    def loop(run):
        model, _ = prepared(run, mlp())
        token, received = torch.zeros(1), blank(model[0].weight)
        if run.rank == 0:
            work = dist.all_gather([received, blank(received)], model[0].weight.data, async_op=True)
            other = dist.broadcast(model[0].weight.data, 0, async_op=True)
            dist.send(token, 1)
            wait_for(work, other)
        else:
            dist.recv(token, 0)
            dist.all_gather([blank(received), blank(received)], received)
            dist.broadcast(received, 0)
        return received

    matches_oracle(loop, stage=3)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_script_makes_its_ranks_weights_and_gradients_equal_as_it_would_without_sharding(stage):
    def loop(run):
        model, optimizer = prepared(run, mlp())
        run.backward(loss_of(run, model))
        for index, param in enumerate(model.parameters()):
            dist.broadcast(param.data, 0)
            dist.broadcast(param.grad, index % run.size, async_op=True).wait()
            dist.all_reduce(param.grad)
            if run.rank == 0:
                dist.send(param.data, 2)
            elif run.rank == 2:
                dist.recv(param.data, 0)
        optimizer.step()
        return train(run, model, optimizer, steps=1)

    matches_oracle(loop, stage=stage)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "options",
    [
        {"stage": 3, "compress_traffic": True, "compact_state": True},
        {"stage": 2, "compress_traffic": True},
        {"stage": 3, "precision": "bf16", "on_disk": True},
        {"stage": 0, "compact_state": True},
        {"stage": 2, "compress_traffic": True, "shard_size": 2},
        {"stage": 2, "precision": "bf16", "shard_size": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_broadcasts_over_a_models_ranks_change_no_bit_under_options_that_round(options):
    def loop(broadcasts):
        run = ShardedRun(**options)
        model, optimizer = prepared(run, mlp(width=64), adamw)
        train(run, model, optimizer, steps=1)
        run.backward(loss_of(run, model))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        with torch.no_grad():
            if run.rank == 1:  # which leaves it other buckets unsharded than the rest have
                loss_of(run, model)
            for param in model.parameters() if broadcasts else ():
                for tensor in param, param.grad, optimizer.state[param]["exp_avg"]:
                    dist.broadcast(tensor, 1)
        optimizer.step()
        return [param.detach().clone() for param in model.parameters()]

    torch.testing.assert_close(loop(broadcasts=True), loop(broadcasts=False), rtol=0, atol=0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_every_rank_of_a_model_receives_new_weights_from_outside(stage):
    trainers = dist.new_group([0, 1])
    run = ShardedRun(stage=stage, process_group=trainers)
    model = mlp().to(run.device)
    first, second = (torch.randn(param.shape).to(run.device) for param in model[0].parameters())
    if run.rank == 2:
        dist.broadcast(first, 2)
        wait_for(dist.isend(second, 0), dist.isend(second, 1))
        return
    prepared(run, model)
    dist.broadcast(model[0].weight.data, 2)
    if run.rank == 0:
        dist.irecv(model[0].bias.data, 2).wait()
    else:
        source = 2 if "nccl" in PATH.backend else None  # NCCL cannot receive from any rank
        assert dist.recv(model[0].bias.data, source) == 2
    inputs = run.randn(4, first.shape[1])
    torch.testing.assert_close(model[0](inputs), inputs @ first.T + second)


@pytest.mark.ranks(2)
@cpu_only("on NCCL such an exchange needs a batch")
def test_ranks_post_receives_into_a_weight_before_they_send():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        weight, other = model[0].weight.data, 1 - run.rank
        wait_for(dist.irecv(weight, other), dist.isend(blank(weight) + 0.1, other))
        batch = [dist.P2POp(dist.irecv, weight[1], other), dist.P2POp(dist.isend, blank(weight[1]) - 0.2, other)]
        wait_for(*dist.batch_isend_irecv(batch))
        return train(run, model, optimizer, steps=1)

    matches_oracle(loop, stage=3)


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("call", ["broadcast", "reduce", "recv"])
def test_a_weight_that_only_one_rank_would_change_is_refused_on_all(call):
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp())
    weight = model[0].weight.data
    before = weight.clone()
    with refused(r"rank 1 is in an in-place .* of 0.weight.* same edits"):
        if call == "broadcast":
            dist.broadcast(weight if run.rank else blank(weight), 0)
        elif call == "reduce":
            dist.reduce(weight, 1)
        elif run.rank:
            dist.recv(weight, 0)
        else:
            dist.send(blank(weight), 1)
        optimizer.step()
    assert torch.equal(weight, before)


@pytest.mark.ranks(2, fresh=True)
@cpu_only("tests/device has the collectives that hold up a stream")
def test_a_collective_into_a_gradient_that_one_rank_makes_alone_is_named_on_all():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp())
    run.backward(loss_of(run, model))
    with refused(r"rank 0 is in torch.distributed.all_reduce\(\)"):
        if run.rank == 0:
            dist.all_reduce(model[0].weight.grad)
        optimizer.step()


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.skipif("nccl" not in PATH.backend, reason="gloo makes no batches")
def test_a_batch_cannot_receive_into_a_weight():
    run = ShardedRun(stage=3)
    model, _ = prepared(run, mlp())
    with refused(r"0.weight is sharded, so batch_isend_irecv\(\) cannot receive into it"):
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, model[0].weight.data, 1 - run.rank)])
