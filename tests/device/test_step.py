"""What a step leaves on the device, what it moves through the host, and when the host waits."""

import copy
import math
import os
import time
from unittest import mock

import pytest
import simdevice
import torch
import torch.distributed as dist
from support.models import LanguageModel, adamw, loss_of, mlp, prepared, sgd, train
from support.on_device import tensor
from support.oracle import ShardedRun, matches_oracle
from support.paths import PATH
from torch import nn

import zeroshard
from zeroshard.kernels import adam as kernel

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_device_skips_a_step_and_the_host_learns_of_it_when_it_asks(precision):
    scaler = zeroshard.DynamicGradScaler(64, hysteresis=1) if precision == "fp16" else None
    run = ShardedRun(stage=3, precision=precision, loss_scale=scaler)
    model, optimizer = prepared(run, mlp(), adamw)
    train(run, model, optimizer, steps=2)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    x = run.randn(4, 5)
    with torch.no_grad():
        model(x)  # the first pass after a state dict looks for edits of it, which synchronises
    dist.barrier()  # serving the other rank's reads synchronises, so none may come during the count
    with simdevice.counting() as counts:
        optimizer.backward(model(x).sum() * (math.inf if run.rank else 1))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    assert not counts.lines["syncs"], counts.lines["syncs"]
    assert optimizer.state[model[0].weight]["step"] == 2
    assert optimizer.step_was_skipped and optimizer.loss_scale == (32 if scaler else 1)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], before[1]["state"], rtol=0, atol=0)
    train(run, model, optimizer, steps=1)
    assert not optimizer.step_was_skipped and optimizer.state[model[0].weight]["step"] == 3


@pytest.mark.parametrize("make", [adamw, sgd])
@pytest.mark.parametrize("options", [{"stage": 2}, {"stage": 3, "offload_optimizer": "cpu"}], ids=str)
def test_scaled_gradients_read_true_before_and_after_the_step(make, options):
    def loop(run):
        model, optimizer = prepared(run, mlp(), make)
        seen = []
        for step in range(3):
            run.backward(loss_of(run, model))
            count = tensor(3.0)
            for param in model.parameters():
                param.grad.div_(count)
            count.add_(5)
            model[0].weight.grad.mul_(-0.5)
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
            seen.append(model[0].weight.grad.clone())
            optimizer.step()
            seen += [model[0].weight.grad.clone(), model[2].weight.grad.norm()]
            if step:
                optimizer.zero_grad()
        return seen

    matches_oracle(loop, **options)


def test_dividing_gradients_by_a_count_costs_clipping_no_synchronisation():
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp(), adamw)
    count = tensor(3.0)
    run.backward(loss_of(run, model))
    with simdevice.counting() as counts:
        for param in model.parameters():
            param.grad.div_(count)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert not counts.lines["syncs"], counts.lines["syncs"]


@pytest.mark.ranks(2, fresh=True)
def test_divisors_that_differ_by_rank_are_refused_before_a_save(tmp_path):
    run = ShardedRun(stage=2)
    model, optimizer = prepared(run, mlp())
    run.backward(loss_of(run, model))
    model[0].weight.grad.div_(tensor(1.0 + run.rank))
    optimizer.step()
    with pytest.raises(zeroshard.ZeroshardError, match=r"div_\(\) of 0.weight.grad with different values"):
        zeroshard.save(tmp_path / "checkpoint", model, optimizer)
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_moving_average_stays_on_the_device(stage, precision, at_once):
    def loop(run):
        model = LanguageModel()
        average, _ = run.prepare(copy.deepcopy(model).requires_grad_(False))
        model, optimizer = prepared(run, model)
        for _ in range(2):
            train(run, model, optimizer, steps=1)
            with simdevice.counting() as counts, torch.no_grad():
                if at_once:
                    torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.5)
                else:
                    for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                        slow.lerp_(fast, 0.5)
            dist.barrier()
            assert [counts.total(each) for each in ("syncs", "bytes_to_host", "bytes_to_device")] == [0, 0, 0]
        return loss_of(run, average)

    matches_oracle(loop, 1e-5 if precision == "fp32" else 0.03, stage=stage, precision=precision)


@pytest.mark.parametrize("through_the_optimizer", [False, True])
def test_gradient_shards_are_freed_for_forward_once_a_slow_rank_has_read_them(through_the_optimizer):
    def loop(run):
        model, optimizer = prepared(run, mlp(), adamw)
        seen, held = [], []
        if run.sharded:
            model[0].register_forward_hook(lambda *_: held.append(zeroshard.memory_report(model).bytes["gradients"]))
        for _ in range(3):
            run.backward(loss_of(run, model))
            optimizer.step()
            if run.rank == 1:
                time.sleep(0.4)
                seen.append(model[0].weight.grad.clone())
            (optimizer if through_the_optimizer else model).zero_grad()
        assert not any(tiers["device"] for tiers in held)
        return seen

    matches_oracle(loop, stage=2)


def test_a_gradient_that_one_rank_keeps_stays_valid_and_delays_nobody():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        kept = []
        for _ in range(3):
            run.backward(loss_of(run, model))
            optimizer.step()
            if run.rank == 0:
                kept.append(model[0].weight.grad)
            optimizer.zero_grad()
        return [grad.clone() for grad in kept]

    matches_oracle(loop, stage=3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_sum_is_in_fp32_and_an_all_to_all_only_between_hosts_of_one_rank(precision):
    run = ShardedRun(precision=precision)
    model, _ = prepared(run, nn.Linear(1, 1, bias=False))
    with simdevice.counting() as counts:
        model(tensor([[256.0 if run.rank else 1.0]])).sum().backward()
    assert model.weight.grad.item() == 128.5  # bf16 would round 257 to 256
    exchanges = PATH.across_hosts and precision == "bf16"
    assert [counts.total("collectives", kind) for kind in ("all_to_all", "reduce_scatter")] == [
        exchanges,
        not exchanges,
    ]


@pytest.mark.parametrize("options", [{"stage": 2}, {"stage": 3}, {"stage": 3, "offload_optimizer": "cpu"}], ids=str)
def test_a_loop_on_a_stream_of_its_own_matches_and_has_no_race(options):
    def loop(run):
        model, optimizer = prepared(run, mlp(), adamw)
        own, default = torch.Stream(run.device), torch.accelerator.current_stream()
        own.wait_stream(default)
        with own:
            losses = train(run, model, optimizer, steps=4)
        default.wait_stream(own)
        return losses, train(run, model, optimizer, steps=2)

    matches_oracle(loop, **options)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_hosts_update_uses_its_share_of_the_cores(stage):
    run = ShardedRun(stage=stage, offload_optimizer="cpu", precision="bf16")
    model, optimizer = prepared(run, mlp(), adamw)
    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"),
        mock.patch.object(os, "cpu_count", return_value=16),
        mock.patch.object(os, "sched_getaffinity", return_value=set(range(16))),
        mock.patch.object(kernel, "update_rows", wraps=kernel.update_rows) as update,
    ):
        train(run, model, optimizer, steps=1)
    assert torch.get_num_threads() == 1
    assert {call.args[3] for call in update.call_args_list} == {8}
    assert zeroshard.memory_report(model).bytes["masters"]["device"] == 0


def test_a_norm_keeps_its_activations_in_16_bits_and_other_vectors_stay_in_fp32():
    class Scaled(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(5, 8), nn.LayerNorm(8), nn.BatchNorm1d(8), nn.Linear(8, 3))
            self.log_scale = nn.Parameter(torch.zeros(3))

        def forward(self, x):
            dtypes.append(self.log_scale.dtype)
            return super().forward(x) * self.log_scale.exp()

    run, dtypes = ShardedRun(precision="bf16"), []
    model, _ = prepared(run, Scaled())
    model[1].register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    model[2].register_forward_hook(lambda layer, *_: dtypes.append(layer.weight.dtype))
    model(run.randn(4, 5))
    assert dtypes == [torch.float32, torch.bfloat16, torch.float32]
