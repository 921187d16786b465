"""Every rank launches its collectives in one order, the user's among them, however late it is."""

import contextlib
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import adamw, loss_of, mlp, prepared, train
from support.on_device import ones
from support.oracle import ShardedRun, matches_oracle

import zeroshard
from zeroshard import _compat
from zeroshard.comm.launcher import Launcher
from zeroshard.engine.engine import engine_of

pytestmark = pytest.mark.ranks(2)


@contextlib.contextmanager
def launches_late_on_rank_1():
    launch = Launcher.launch

    def late(*args):
        time.sleep(0.03 * dist.get_rank())
        return launch(*args)

    with mock.patch.object(Launcher, "launch", late):
        yield


def users_collective(*_):
    time.sleep(0.01)  # rank 0 has launched all that it can by now, and rank 1 has not
    dist.all_reduce(ones(1), async_op=True).wait()


@pytest.mark.parametrize("stage", [2, 3])
def test_collectives_between_the_parts_of_a_step(stage, tmp_path):
    def loop(run):
        model, optimizer = prepared(run, mlp(), adamw)
        for _ in range(2):
            loss = loss_of(run, model)
            users_collective()
            run.backward(loss)
            users_collective()
            optimizer.step()
            users_collective()
            optimizer.zero_grad()
        if run.sharded:
            zeroshard.save(tmp_path, model, optimizer)
            zeroshard.load(tmp_path, model, optimizer)
            users_collective()

    with launches_late_on_rank_1():
        matches_oracle(loop, stage=stage)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_collective_within_forward(stage):
    run = ShardedRun(stage=stage)
    model, optimizer = prepared(run, mlp())
    model[0].register_forward_hook(users_collective)
    with launches_late_on_rank_1():
        train(run, model, optimizer)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_collective_within_backward(stage):
    run = ShardedRun(stage=stage)
    model, optimizer = prepared(run, mlp())
    model[0].register_forward_hook(lambda _, __, output: output.register_hook(users_collective) and None)
    with launches_late_on_rank_1():
        train(run, model, optimizer)


def test_two_models_share_one_order_and_their_communicators():
    def loop(run):
        first, first_optimizer = prepared(run, mlp(5, 5), adamw, stage=2)
        second, second_optimizer = prepared(run, mlp(), adamw, stage=3)
        for _ in range(2):
            run.backward(second(first(run.randn(4, 5))).square().mean())
            first_optimizer.step()
            second_optimizer.step()

    with launches_late_on_rank_1():
        run = matches_oracle(loop)
    assert len(engine_of(run.models[0], "").context.session.backends) == 2  # one over gloo, for reads


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("name", ["nccl2", "nccl-lazy"])
def test_torchs_other_nccl_backends_are_taken_for_nccl(name):
    with mock.patch.object(_compat, "backend_name", return_value=name):
        matches_oracle(lambda run: train(run, *prepared(run, mlp())), stage=3)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_users_collectives_on_weights_and_gradients(stage, asynchronous):
    def loop(run):
        model, optimizer = prepared(run, mlp())
        run.backward(loss_of(run, model))
        weight, seen = model[0].weight, []
        for tensor in (weight.data, weight.grad):
            parts, whole, part = [ones(17, 5) for _ in range(2)], ones(34, 5), ones(8, 5)
            for collective, *arguments in [
                (dist.all_reduce, tensor),
                (dist.broadcast, tensor, 1),
                (dist.all_gather, parts, tensor),
                (dist.all_gather_single, whole, tensor),
                (dist.reduce_scatter_single, part, tensor[:16]),
            ]:
                work = collective(*arguments, async_op=asynchronous)
                if asynchronous:
                    work.wait()
            seen += [parts, whole, part]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return seen

    matches_oracle(loop, stage=stage)
