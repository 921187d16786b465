"""Under the frameworks' accumulation, replicas sum once a step. See Note [Partial averages]."""

import contextlib
import copy
import os
import random
from unittest import mock

import pytest
import simdevice
import torch
import torch.distributed as dist
from support import sampling
from support.models import prepared, sgd
from support.oracle import ShardedRun, matches_oracle
from torch import nn

from zeroshard import frameworks
from zeroshard.comm.collective import CollectiveTransport
from zeroshard.comm.launcher import Launcher
from zeroshard.integrations import deepspeed

pytestmark = pytest.mark.ranks(4, seconds=120)

DEPTH = 6
STAGES = pytest.mark.parametrize("stage", [2, 3])


class Stack(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(5, 5) for _ in range(DEPTH))

    def forward(self, x, skipped=(), hooked=None):
        for index, layer in enumerate(self):
            x = x if index in skipped else x + layer(x).tanh()
            if hooked is not None and index == hooked[0]:
                x.register_hook(hooked[1])
        return x.square().mean()


def one_pass(run, model, accumulates, **options):
    with frameworks.accumulating(model) if accumulates and run.sharded else contextlib.nullcontext():
        run.backward(model(run.randn(4, 5), **options))


def finish(model, optimizer, clips=True):
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5) if clips else None
    optimizer.step()
    optimizer.zero_grad()
    return norm


@STAGES
def test_each_bucket_crosses_to_the_replicas_once_a_step(stage):
    def loop(run):
        model, optimizer = prepared(run, Stack(), sgd)
        norms = []
        for _ in range(4):
            with mock.patch.object(Launcher, "launch", autospec=True, side_effect=Launcher.launch) as launch:
                for accumulates in (True, True, False):
                    one_pass(run, model, accumulates)
                norms.append(finish(model, optimizer))
            to_replicas = [call for call in launch.call_args_list if call.args[1][1] - call.args[1][0] == 2]
            assert len(to_replicas) == DEPTH * run.sharded
        return norms

    matches_oracle(loop, stage=stage, shard_size=2)


@STAGES
@pytest.mark.parametrize("case", range(3))
def test_any_mix_of_passes_and_other_lines_gives_plain_results(stage, case):
    chance = random.Random(f"{sampling.seed()} {case}")

    def some_pass():
        accumulates = chance.choice([[True] * 4, [True] * 4, [False] * 4, [chance.random() < 0.5 for _ in range(4)]])
        everywhere = chance.sample(range(1, DEPTH), chance.choice([0, 0, 1, 2]))
        skipped = [everywhere + chance.sample(range(1, DEPTH), chance.choice([0, 0, 1])) for _ in range(4)]
        return accumulates, skipped, chance.choice([None, None, None, "clip", "clear", "clear one", "zero", "halve"])

    steps = [([some_pass() for _ in range(chance.randint(1, 3))], chance.random() < 0.5) for _ in range(6)]

    def loop(run):
        model, optimizer = prepared(run, Stack(), sgd)
        seen = []
        for passes, clips in steps:
            for accumulates, skipped, then in passes:
                one_pass(run, model, accumulates[run.rank], skipped=skipped[run.rank])
                if then == "clip":
                    seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3))
                elif then in ("clear", "zero"):
                    optimizer.zero_grad(set_to_none=then == "clear")
                elif then == "clear one":
                    model[0].weight.grad = None
                elif then == "halve":
                    model[0].bias.grad.mul_(0.5)
            seen.append(finish(model, optimizer, clips))
        return seen

    matches_oracle(loop, 1e-4, stage=stage, shard_size=2)


@pytest.mark.parametrize("stage, held_up_in", [(2, 0), (2, 1), (3, 1)])
def test_the_standby_thread_loses_no_partial_average(stage, held_up_in):
    def barrier(grad):
        grad.sum().item()
        dist.barrier(group)

    def loop(run):
        model, optimizer = prepared(run, Stack(), sgd)
        norms = []
        for step in range(7):
            for number in range(2):
                hooked = ((DEPTH - 2) * (run.rank == 1), barrier) if (step, number) == (5, held_up_in) else None
                one_pass(run, model, number == 0, hooked=hooked)
            norms.append(finish(model, optimizer))
        return norms

    group = dist.new_group(backend="gloo")
    for_others = CollectiveTransport.reduce_scatter_for_others
    with mock.patch.object(CollectiveTransport, for_others.__name__, autospec=True, side_effect=for_others) as spy:
        matches_oracle(loop, 1e-4, stage=stage, shard_size=2)
    assert spy.called or dist.get_rank() != 1
    torch.accelerator.synchronize()
    simdevice.out_of_order()


@pytest.mark.ranks(4, fresh=True, seconds=120)
@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"precision": "fp16", "loss_scale": 64.0}], ids=str)
def test_partial_averages_cross_the_network_in_16_bits(options):
    os.environ["NCCL_HOSTID"] = "aabb"[dist.get_rank()]

    def gradients(**options):
        run = ShardedRun(stage=2, **options)
        model, optimizer = prepared(run, Stack(), sgd)
        for accumulates in (True, True, False):
            with frameworks.accumulating(model) if accumulates else contextlib.nullcontext():
                optimizer.backward(model(run.randn(4, 5)))
        return torch.cat([param.grad.flatten() for param in model.parameters()])

    in_fp32 = gradients()
    assert (gradients(shard_size=2, **options) - in_fp32).norm() < 0.02 * in_fp32.norm()


@pytest.mark.parametrize("stage, counts_steps", [(1, True), (2, True), (2, False), (3, False)])
def test_deepspeeds_engine_steps_on_the_whole_average_though_no_pass_has_finished_it(stage, counts_steps):
    torch.manual_seed(0)
    plain = Stack()
    model = copy.deepcopy(plain)
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, "gradient_accumulation_steps": 1}
    config["zero_optimization"] = {"stage": stage, "mics_shard_size": 2}
    config["managed_gradient_accumulation"] = counts_steps
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for batch in torch.randn(2, 4, 4, 5):  # by step and rank
        if counts_steps:
            engine.set_gradient_accumulation_boundary(False)
        engine.backward(engine(batch[engine.global_rank].to(engine.device)))
        if counts_steps:
            engine.set_gradient_accumulation_boundary(True)
        engine.step()
        plain(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), check_device=False)
