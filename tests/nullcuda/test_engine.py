"""Check the edges of the engine that only CUDA's own host code shows: stalls, addresses, pinning and streams."""

import gc
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import refused
from torch import nn

import zeroshard
from nullcuda import runtime
from nullcuda.loops import DEPTH, WIDTH, batch, prepared, stack, train


@pytest.mark.gpus(2)
def test_a_stall_on_one_rank_frees_it_from_reading_its_loss_and_is_named_on_all():
    model, optimizer = prepared(stack(), stage=2, timeout=1)
    train(model, optimizer, steps=3)
    model(batch()).sum().backward()
    if dist.get_rank() == 1:
        runtime.stall_a_collective()
    with refused(r"stalled: the all-gather of 131.1 KB between ranks 0, 1 \(collective \d+ .* not ended on rank 1"):
        optimizer.step()
        model(batch()).sum().item()
        train(model, optimizer, steps=2)


@pytest.mark.gpus(2)
def test_a_stall_within_prepare_is_named():
    runtime.stall_a_collective()
    with refused("stalled: the all-reduce"):
        prepared(stack(), timeout=1)


@pytest.mark.gpus(2)
def test_a_state_dict_whose_all_gather_was_aborted_is_never_returned():
    model, _ = prepared(stack(depth=1), timeout=1)
    dist.barrier()
    runtime.stall_a_collective()
    with refused("stalled: the all-gather"):
        model.state_dict()


@pytest.mark.gpus(2)
def test_a_collective_whose_device_is_still_busy_on_another_rank_is_no_stall():
    """Both hosts have launched it, but rank 1's stream waits for a collective of the user's with some slow rank."""
    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    model, optimizer = prepared(stack(), timeout=1)
    train(model, optimizer, steps=3)
    model.zero_grad()
    runtime.stall_a_collective()
    if dist.get_rank() == 1:
        dist.all_reduce(batch(), group=own)
    threading.Timer(7, runtime.end_the_stall).start()
    began = time.monotonic()
    train(model, optimizer, steps=2)
    assert time.monotonic() - began > 6


@pytest.mark.gpus(2)
def test_a_read_waits_for_an_update_that_a_slow_rank_of_another_group_holds_up():
    own = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    model, optimizer = prepared(stack(), timeout=1)
    model(batch()).sum().backward()
    if dist.get_rank() == 1:
        runtime.stall_a_collective()
        dist.all_reduce(batch(), group=own)
        threading.Timer(5, runtime.end_the_stall).start()
    began = time.monotonic()
    optimizer.step()
    if dist.get_rank() == 0:
        assert model[0][0].weight.clone().shape == (WIDTH, WIDTH) and time.monotonic() - began > 4
    train(model, optimizer)


@pytest.mark.gpus(2, backend="cpu:gloo,cuda:nccl")
def test_no_thread_opens_a_context_on_another_gpu_whatever_was_prepared_first(tmp_path):
    on_the_host, _ = zeroshard.prepare(nn.Linear(4, 4), stage=3)  # its threads start before the device is known
    model, optimizer = prepared(stack(), offload_optimizer="cpu")
    train(model, optimizer, steps=2)
    zeroshard.save(tmp_path / "checkpoint", model, optimizer, background=True).wait()
    if dist.get_rank() == 0:
        model.state_dict()
    dist.all_reduce(torch.ones(1))
    time.sleep(3)
    train(model, optimizer)
    assert runtime.gpus_with_a_context() == [dist.get_rank()] and on_the_host.weight.is_cpu


@pytest.mark.gpus(2)
def test_only_a_job_that_will_use_an_all_to_all_connects_one_in_prepare():
    def all_to_alls(function):
        return runtime.count(runtime.calls_of(function), runtime.ALL_TO_ALL)

    for options in ({"precision": "fp32"}, {"reduce_dtype": torch.bfloat16}, {"stage": 2, "compact_state": True}):
        assert not all_to_alls(lambda options=options: train(*prepared(stack(), **options)))
    assert all_to_alls(lambda: prepared(stack(), compress_traffic=True))


@pytest.mark.gpus(2)
def test_prepare_launches_each_collective_at_the_size_that_a_step_does():
    def sizes(calls):
        kinds = (runtime.ALL_GATHER, runtime.REDUCE_SCATTER)
        return {(kind, size) for kind, size in calls[:, [runtime.KIND, runtime.A]].tolist() if kind in kinds}

    job = []
    warmed = sizes(runtime.calls_of(lambda: job.extend(prepared(stack()))))
    used = sizes(runtime.calls_of(lambda: train(*job)))
    assert used == {(runtime.ALL_GATHER, 2 * WIDTH**2), (runtime.REDUCE_SCATTER, 4 * WIDTH**2)} and used <= warmed


@pytest.mark.gpus(2)
def test_an_optimizers_state_dict_on_every_rank_gathers_on_the_device():
    model, optimizer = prepared(stack())
    train(model, optimizer)
    dist.barrier()
    calls = runtime.calls_of(lambda: (optimizer.state_dict(), dist.barrier()))
    assert runtime.bytes_through_the_host(calls) < 0.01 * DEPTH * WIDTH**2


@pytest.mark.gpus(2)
def test_building_in_shards_copies_no_weight_to_the_host():
    def build():
        with zeroshard.sharded_init(stage=3), torch.device("cuda"):
            model = stack(1024)
        zeroshard.prepare(model)

    assert runtime.bytes_through_the_host(runtime.calls_of(build)) < 0.01 * DEPTH * 1024**2


@pytest.mark.gpus(1)
def test_offload_pins_gradients_and_16_bit_weights_and_release_unpins_them():
    rows = 17000
    model, optimizer = prepared(stack(depth=2, rows=rows), stage=2, offload_optimizer="cpu")
    sum(layer(batch()).sum() for layer in model).backward()
    optimizer.step()
    assert runtime.pinned_bytes() / (2 * WIDTH * rows) == pytest.approx(4 + 2, rel=0.01)
    optimizer.zero_grad()
    zeroshard.release(model)
    assert runtime.pinned_bytes() < 100_000


@pytest.mark.gpus(1)
def test_a_loop_on_a_stream_of_its_own_gets_no_warning():
    model, optimizer = prepared(stack())
    with warnings.catch_warnings(record=True, action="always") as seen, torch.cuda.stream(torch.cuda.Stream()):
        train(model, optimizer, steps=2)
    assert not seen, seen[0].message


@pytest.mark.gpus(2)
@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"stage": 2}, {"compact_state": True}], ids=str)
def test_each_weight_starts_a_cache_line_unless_it_is_smaller_than_one(options):
    def misalignment(weight):
        return weight.data_ptr() % (128 if weight.nbytes >= 128 else 16)

    model = nn.Sequential(nn.Sequential(nn.Linear(WIDTH, 67), nn.Linear(67, 3), nn.Linear(3, 71)))
    seen = []
    for layer in model[0]:
        layer.register_forward_hook(lambda each, *_: seen.extend(map(misalignment, (each.weight, each.bias))))
    train(*prepared(model, **options | {"units": [nn.Sequential]}))
    assert seen == [0] * 6


@pytest.mark.gpus(2)
def test_a_weight_can_be_edited_once_its_model_is_gone():
    model, optimizer = prepared(stack())
    train(model, optimizer)
    weight = model[0][0].weight
    del model, optimizer
    gc.collect()
    with torch.no_grad():
        assert weight.mul_(2) is weight
