"""Check how the ranks connect, and that whole weights travel between devices when all ranks ask for them."""

import pytest
import torch
import torch.distributed as dist

import zeroshard
from nullcuda import runtime
from nullcuda.loops import DEPTH, WIDTH, prepared, stack, train


@pytest.mark.gpus(2)
def test_start_up_gathers_on_the_device():
    with zeroshard.sharded_init(stage=2, precision="bf16"), torch.device("cuda"):
        model = stack(1024)
    calls = runtime.calls_of(lambda: zeroshard.prepare(model))
    moved = runtime.bytes_through_the_host(calls) / (DEPTH * 1024**2)
    assert moved < 0.2, f"prepare moved {moved:.1f} bytes a parameter through the host"


@pytest.mark.gpus(2)
def test_a_state_dict_on_every_rank_gathers_on_the_device():
    model, optimizer = prepared(stack())
    train(model, optimizer, steps=3)

    def take_a_state_dict():
        dist.barrier()  # the trace then also has what this rank serves to the other
        model.state_dict()
        dist.barrier()

    moved = runtime.bytes_through_the_host(runtime.calls_of(take_a_state_dict)) / (DEPTH * WIDTH**2)
    assert moved < 0.2, f"{moved:.1f} bytes a parameter went through the host"


@pytest.mark.gpus(2, environment={"TORCH_GLOO_LAZY_INIT": "1", "ZEROSHARD_SHARED_MEMORY": "0"})
def test_gloo_may_connect_lazily():
    model, optimizer = prepared(stack(), timeout=20)
    calls = runtime.calls_of(lambda: train(model, optimizer, steps=3))
    assert runtime.count(calls, runtime.ALL_GATHER) >= 3 * DEPTH, "the layers were not gathered in every step"
