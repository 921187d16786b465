"""The engine on an accelerator, real or simulated.

ZEROSHARD_TEST_JOBS lists the kinds of job to run, and ZEROSHARD_TEST_GPUS limits the devices that they use:

- "nccl" has a rank on each GPU, up to four.
- "gloo" has two ranks, which share a GPU if there is only one.
- "nccl-shared" has two ranks on one GPU. NCCL refuses that within a host, so each rank claims a host of its own.
"""

import contextlib
import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from support.models import LanguageModel, adamw, loss_of, prepared, sgd, train
from support.oracle import STAGES, ShardedRun, matches_oracle
from support.paths import share_a_gpu
from support.ranks import Job
from support.tracking import assert_tracks
from torch import nn

import zeroshard
from zeroshard.process.hardware import accelerator_type

ACCELERATOR = accelerator_type()
JOBS = os.environ.get("ZEROSHARD_TEST_JOBS", "").split() or ["nccl", "gloo"]
pytestmark = pytest.mark.skipif(ACCELERATOR is None, reason="needs a GPU")


class Ranks:
    """A job that lasts from test to test, and starts afresh after one that fails."""

    def __init__(self, kind):
        self.kind = kind
        self.size = min(4, gpus()) if kind == "nccl" else 2
        self._job = None
        self._running = contextlib.ExitStack()

    def run(self, function, *args, **kwargs):
        try:
            if self._job is None:
                self._start()
            return self._job.run(function, *args, **kwargs)
        except BaseException:
            self.close()
            raise

    def close(self):
        self._job = None
        self._running.close()

    def _start(self):
        backend = "gloo" if self.kind == "gloo" else f"cpu:gloo,{ACCELERATOR}:nccl"
        self._job = self._running.enter_context(Job(self.size, backend))
        if self.kind == "nccl-shared":
            self._job.run(claim_a_host)


def claim_a_host():
    share_a_gpu(dist.get_rank())
    os.environ.update(ZEROSHARD_TEST_GPUS="1")


@pytest.fixture(scope="module", params=JOBS)
def job(request):
    if request.param == "gloo" and ACCELERATOR == "sim":
        pytest.skip("gloo cannot move the simulated device's tensors")
    with contextlib.closing(Ranks(request.param)) as ranks:
        yield ranks


def gpus():
    return int(os.environ.get("ZEROSHARD_TEST_GPUS", torch.accelerator.device_count()))


def device():
    index = dist.get_rank() % gpus()
    os.environ["LOCAL_RANK"] = str(index)
    torch.accelerator.set_device_index(index)
    return torch.device(ACCELERATOR, index)


def count_ranks():
    dist.all_reduce(count := torch.ones(1, device=device()))
    return count.item()


def test_the_ranks_reach_each_other(job):
    """Plain PyTorch alone. If this fails, so will the rest, through no fault of zeroshard's."""
    assert job.run(count_ranks) == [job.size] * job.size


def busy_loop(run, make_optimizer):
    model, optimizer = prepared(run, LanguageModel(width=65, tied=True), make_optimizer)
    seen = []
    for _ in range(3):
        for _ in range(2):
            torch.get_device_module()._sleep(10_000_000)  # lets a side stream that does not wait get ahead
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


def track_with_the_fused_kernels(**options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The Triton kernels")
        assert_tracks(0.2, passes=2, device=device(), compact_state=True, **options)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("compress_traffic", [False, True])
def test_the_compact_formats_stay_near_the_oracle(job, stage, compress_traffic):
    job.run(track_with_the_fused_kernels, stage=stage, compress_traffic=compress_traffic)


def alone_beside_a_barrier(run):
    model, optimizer = prepared(run, LanguageModel())
    train(run, model, optimizer)
    seen = []
    if run.rank == 0:
        with torch.no_grad():
            seen = [loss_of(run, model), dict(model.state_dict()), model.head.weight.norm()]
    dist.all_reduce(torch.ones(1, device=run.device))
    torch.accelerator.synchronize()
    return seen


def compare_alone(stage):
    matches_oracle(alone_beside_a_barrier, 1e-4, device(), stage=stage)


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_reads_while_the_others_streams_wait_in_a_collective(job, stage):
    job.run(compare_alone, stage)


def alone_beside_a_new_kernel(run):
    """The others launch a kernel for the first time behind their collective, and CUDA loads it only then."""
    model, optimizer = prepared(run, LanguageModel(), timeout=20)
    train(run, model, optimizer)
    total = torch.ones(1, device=run.device)
    seen = []
    if run.rank == 0:
        time.sleep(1)
        with torch.no_grad():
            seen = [loss_of(run, model), model.head.weight.norm()]
    dist.all_reduce(total)
    if run.sharded:
        total.double().hypot(total.double())
    return seen


def compare_beside_a_new_kernel():
    try:
        matches_oracle(alone_beside_a_new_kernel, 1e-4, device(), stage=3)
    except zeroshard.ZeroshardError as error:
        assert "CUDA_MODULE_LOADING=EAGER" in str(error)


def test_a_read_beside_the_loading_of_a_kernel_is_served_or_names_the_fix(job):
    with contextlib.closing(Ranks(job.kind)) as fresh:  # the error would end the job
        fresh.run(compare_beside_a_new_kernel)


def count_synchronisations():
    run = ShardedRun(device(), stage=3, precision="bf16")
    model, optimizer = prepared(run, LanguageModel(), adamw)
    train(run, model, optimizer)
    tokens = run.tokens(9, 5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.get_device_module().set_sync_debug_mode("warn")
        model(tokens).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        torch.get_device_module().set_sync_debug_mode("default")
    count = sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)
    return count if "nccl" in dist.get_backend() else 0  # gloo goes through the host


def test_a_steady_step_never_synchronises(job):
    assert max(job.run(count_synchronisations)) == 0


def held_on_the_device(**options):
    run, start = ShardedRun(device(), stage=3, **options), torch.accelerator.memory_allocated()
    model, optimizer = prepared(run, LanguageModel(width=1024), adamw)
    train(run, model, optimizer)
    held, nbytes = torch.accelerator.memory_allocated() - start, 16 * sum(param.numel() for param in model.parameters())
    zeroshard.release(model)
    return held / nbytes


def test_device_memory_falls_with_ranks_and_with_offload(job):
    job.run(held_on_the_device)  # cuBLAS keeps a workspace from its first use
    assert max(job.run(held_on_the_device)) < 1.1 / job.size
    assert max(job.run(held_on_the_device, offload_optimizer="cpu", offload_params="cpu")) < 0.05


def moved_from_the_host(stage):
    def loop(run):
        model = LanguageModel(tied=True)
        optimizer = adamw(model.parameters())
        if run.sharded:
            zeroshard.prepare(model, optimizer, stage=stage, device=ACCELERATOR)
            run.models.append(model)
        else:
            run.prepare(model)
        return train(run, model, optimizer)

    matches_oracle(loop, 1e-4, device())


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_on_the_host_is_moved_to_this_ranks_device(job, stage):
    job.run(moved_from_the_host, stage)


def reloaded(run):
    model, optimizer = prepared(run, LanguageModel(), adamw)
    train(run, model, optimizer)
    for holder in (model, optimizer):
        holder.load_state_dict(torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, holder.state_dict()))
    run.backward(loss_of(run, model))
    dist.all_reduce(model.head.weight.grad)
    dist.broadcast(model.head.weight.data, 0)
    return train(run, model, optimizer), optimizer.state_dict()["state"][0]["exp_avg"]


def compare_reloaded():
    matches_oracle(reloaded, 1e-4, device(), stage=3)


def test_state_dicts_load_from_the_host_and_collectives_take_weights_and_gradients(job):
    job.run(compare_reloaded)


def capturing():
    module = torch.get_device_module()
    return module.graph(module.CUDAGraph()) if hasattr(module, "CUDAGraph") else module.graph()


def refused_in_a_graph(run):
    model, optimizer = prepared(run, LanguageModel(), adamw)
    tokens = run.tokens(9, 5)
    run.backward(loss_of(run, model))
    for line in (lambda: model(tokens), optimizer.step, lambda: model.head.weight.data.mul_(2)) if run.sharded else ():
        with pytest.raises(zeroshard.ZeroshardError, match="CUDA graph cannot capture"), capturing():
            line()
    return train(run, model, optimizer)


def compare_refused():
    matches_oracle(refused_in_a_graph, 1e-4, device(), stage=2)


def test_capture_in_a_graph_is_refused_by_name_and_training_goes_on(job):
    job.run(compare_refused)
