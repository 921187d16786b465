"""Check what a rank takes outside torch's allocator: CUDA contexts, NCCL's buffers and pinned memory."""

import gc
import time

import pytest
import torch
import torch.distributed as dist

from nullcuda import runtime
from nullcuda.loops import WIDTH, also_under_fsdp2, batch, prepared, stack, train


@also_under_fsdp2
@pytest.mark.gpus(2)
def test_a_rank_touches_only_its_own_gpu(system):
    model, optimizer = prepared(stack(), system)
    for _ in range(40):
        train(model, optimizer).item()
        time.sleep(0.1)  # background threads wake only now and then
    assert runtime.gpus_with_a_context() == [dist.get_rank()], f"contexts on GPUs {runtime.gpus_with_a_context()}"


@also_under_fsdp2
@pytest.mark.gpus(2)
def test_defaults_open_no_all_to_all_within_a_host(system):
    """The buffers of NCCL's all-to-all take gigabytes of each GPU."""
    calls = runtime.calls_of(lambda: train(*prepared(stack(), system), steps=3))
    assert runtime.count(calls, runtime.REDUCE_SCATTER) > 0, "it ran no reduce-scatter"
    assert runtime.count(calls, runtime.ALL_TO_ALL) == 0, "it ran an all-to-all"


@pytest.mark.gpus(2, seconds=120)
def test_pinned_memory_is_not_rounded_up():
    """torch's own allocator rounds each pinned block up to a power of two."""
    kept = []

    def pinned_bytes_a_parameter(rows, depth=4):
        gc.collect()
        torch._C._host_emptyCache()
        before = runtime.pinned_bytes()
        model, optimizer = prepared(stack(depth=depth, rows=rows), stage=2, offload_optimizer="cpu")
        for layer in model:
            layer(batch()).sum().backward()
        optimizer.step()
        kept.append((model, optimizer))  # or the next model's count would lose what this one frees
        return (runtime.pinned_bytes() - before) / (depth * WIDTH * rows / dist.get_world_size())

    below, above = pinned_bytes_a_parameter(16000), pinned_bytes_a_parameter(17000)
    assert 0 < above <= 1.1 * below, f"{below:.1f} bytes a parameter just below a power of two, {above:.1f} just above"
