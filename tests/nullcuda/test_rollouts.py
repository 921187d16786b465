"""Check `offloaded` and `stream_weights` in torch's real allocator."""

import gc

import pytest
import torch

import zeroshard
from nullcuda import runtime
from nullcuda.loops import prepared, stack, train

pytestmark = pytest.mark.gpus(2, seconds=120)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_memory_goes_back_to_the_driver_and_the_pinned_memory_is_reused(stage):
    model, optimizer = prepared(stack(depth=16), stage=stage, precision="bf16")
    pinned = []
    for _ in range(2):
        train(model, optimizer, steps=2)
        torch._C._cuda_clearCublasWorkspaces()  # which are torch's
        gc.collect()
        state = zeroshard.memory_report(model).model_state
        with zeroshard.offloaded(model):
            assert torch.cuda.memory_allocated() < state / 100
            assert torch.cuda.memory_reserved() < state / 100 + 2**22, "more than two blocks of small tensors stay"
            pinned.append(runtime.pinned_bytes())
    assert pinned[0] == pinned[1]


def test_a_stream_sends_2_bytes_a_parameter_and_holds_three_buckets():
    model, optimizer = prepared(stack(depth=16), stage=3, precision="bf16", units=[torch.nn.Linear])
    train(model, optimizer, steps=2)
    nbytes = 2 * sum(param.numel() for param in model.parameters())
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    calls = runtime.calls_of(lambda: [0 for _ in zeroshard.stream_weights(model, dtype=torch.bfloat16)])
    assert calls[calls[:, runtime.KIND] == runtime.ALL_GATHER, runtime.A].sum() == pytest.approx(nbytes, rel=0.01)
    assert runtime.bytes_through_the_host(calls) == 0
    assert torch.cuda.max_memory_allocated() - start < 3.1 * nbytes / 16
