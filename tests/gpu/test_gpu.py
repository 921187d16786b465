"""The engine on GPUs. With one GPU, two ranks share it over gloo; with more, they use NCCL."""

import warnings

import pytest
import torch
import torch.distributed as dist
from support.models import LanguageModel, adamw, loss_of, prepared, sgd, train
from support.oracle import STAGES, ShardedRun, matches_oracle
from support.ranks import Job
from torch import nn

import zeroshard

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=["nccl", "gloo"])
def job(request):
    size = min(4, torch.cuda.device_count()) if request.param == "nccl" else 2
    with Job(size, "cpu:gloo,cuda:nccl" if request.param == "nccl" else "gloo") as job:
        yield job


def device():
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def busy_loop(run, make_optimizer):
    model, optimizer = prepared(run, LanguageModel(width=65, tied=True), make_optimizer)
    seen = []
    for _ in range(3):
        for _ in range(2):
            torch.cuda._sleep(10_000_000)  # lets a side stream that does not wait get ahead
            run.backward(loss_of(run, model) / 16, optimizer if run.sharded else None)
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad()
        if run.rank == 0:
            with torch.no_grad():
                seen.append(loss_of(run, model) / 16)
    return seen


def compare(optimizer, tolerance=1e-4, **options):
    matches_oracle(lambda run: busy_loop(run, optimizer), tolerance, device(), **options)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_fp32_matches_the_oracle(job, stage, optimizer):
    job.run(compare, optimizer, stage=stage)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_stay_near_the_oracle(job, stage, precision):
    job.run(compare, adamw, 0.03, stage=stage, precision=precision, loss_scale=256.0)


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 2, "offload_optimizer": "cpu"},
        {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu", "recompute": "offload"},
        {"stage": 3, "offload_optimizer": "disk", "offload_params": "disk"},
        {"memory_budget": "auto"},
    ],
    ids=str,
)
def test_offloaded_training_matches_the_oracle(job, options, tmp_path):
    job.run(compare, adamw, offload_dir=tmp_path, **options)


def alone_beside_a_barrier(run):
    model, optimizer = prepared(run, LanguageModel())
    train(run, model, optimizer)
    seen = []
    if run.rank == 0:
        with torch.no_grad():
            seen = [loss_of(run, model), dict(model.state_dict()), model.head.weight.norm()]
    dist.all_reduce(torch.ones(1, device=run.device))
    torch.cuda.synchronize()
    return seen


def compare_alone(stage):
    matches_oracle(alone_beside_a_barrier, 1e-4, device(), stage=stage)


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_reads_while_the_others_streams_wait_in_a_collective(job, stage):
    job.run(compare_alone, stage)


def count_synchronisations():
    run = ShardedRun(device(), stage=3, precision="bf16")
    model, optimizer = prepared(run, LanguageModel(), adamw)
    train(run, model, optimizer)
    tokens = run.tokens(9, 5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        model(tokens).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        torch.cuda.set_sync_debug_mode("default")
    count = sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)
    return count if "nccl" in dist.get_backend() else 0  # gloo goes through the host


def test_a_steady_step_synchronises_at_most_once(job):
    assert max(job.run(count_synchronisations)) <= 1


def held_on_the_device(**options):
    run, start = ShardedRun(device(), stage=3, **options), torch.cuda.memory_allocated()
    model, optimizer = prepared(run, LanguageModel(width=1024), adamw)
    train(run, model, optimizer)
    held, nbytes = torch.cuda.memory_allocated() - start, 16 * sum(param.numel() for param in model.parameters())
    zeroshard.release(model)
    return held / nbytes


def test_device_memory_falls_with_ranks_and_with_offload(job):
    job.run(held_on_the_device)  # cuBLAS keeps a workspace from its first use
    assert max(job.run(held_on_the_device)) < 1.1 / job.size
    assert max(job.run(held_on_the_device, offload_optimizer="cpu", offload_params="cpu")) < 0.05
