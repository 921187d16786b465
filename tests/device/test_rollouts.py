"""What `offloaded` leaves on the device, and what `stream_weights` sends and holds."""

import gc
import time
from unittest import mock

import pytest
import simdevice
import torch
import torch.distributed as dist
from support.models import adamw, prepared, train
from support.oracle import ShardedRun
from torch import nn

import zeroshard
from zeroshard.integrations import deepspeed
from zeroshard.memory import meter

pytestmark = pytest.mark.ranks(2)
WIDTH, DEPTH = 256, 8
WEIGHTS = DEPTH * WIDTH * WIDTH


def stack():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)))


def loss(run, model):
    return model(run.randn(2, WIDTH)).square().mean()


def allocated():
    gc.collect()
    zeroshard.prepare(nn.Linear(1, 1), device="sim")  # an agreement, which frees the models of earlier tests
    gc.collect()  # for shards that only that agreement has let go
    return torch.accelerator.memory_allocated()


def trained(**options):
    run = ShardedRun(units=[nn.Linear], **options)
    model, optimizer = prepared(run, stack(), adamw)
    train(run, model, optimizer, loss)
    return run, model, optimizer


@pytest.mark.parametrize(
    "options",
    [
        *({"stage": stage} for stage in range(4)),
        {"stage": 2, "precision": "bf16", "compress_traffic": True},
        {"stage": 3, "precision": "bf16", "offload_optimizer": "cpu"},
        {"stage": 3, "compact_state": True, "compress_traffic": True},
        {"stage": 3, "memory_budget": "1GB"},
    ],
    ids=str,
)
@pytest.mark.parametrize("passes", ["none", "one", "one under no_sync"])
def test_under_a_hundredth_of_the_state_stays(options, passes):
    start = allocated()
    run, model, optimizer = trained(**options)
    if passes == "one":
        loss(run, model).backward()
    elif passes != "none":
        with model.no_sync():
            loss(run, model).backward()
    held = torch.accelerator.memory_allocated() - start
    with zeroshard.offloaded(model):
        assert torch.accelerator.memory_allocated() - start < held / 100
    assert torch.accelerator.memory_allocated() - start <= held
    train(run, model, optimizer, loss)


def test_only_what_cannot_be_rebuilt_moves_and_a_frozen_model_leaves_once():
    _, model, _optimizer = trained(stage=2, precision="bf16")
    reference, _ = zeroshard.prepare(stack().requires_grad_(False), stage=3, device="sim")
    for expected in (12 + 4, 8):  # masters and moments, and the reference's weights; and then no unchanged masters
        with simdevice.counting() as counts, zeroshard.offloaded(model, reference):
            pass
        assert counts.total("bytes_to_host") == pytest.approx(expected * WEIGHTS / 2, rel=0.01)
        assert counts.total("bytes_to_host", "default stream") < 100


def test_a_host_without_room_is_refused_on_every_rank_before_anything_moves():
    run, model, optimizer = trained(stage=3)
    room = mock.patch.object(meter, "host_room", lambda: 1000 if run.rank else 1e12)
    refused = pytest.raises(zeroshard.ZeroshardError, match=r"needs 3\.1 MB more of the host's memory")
    with room, simdevice.counting() as counts, refused, zeroshard.offloaded(model):
        pass
    assert not counts.total("bytes_to_host")
    train(run, model, optimizer, loss)


def test_state_that_finds_the_device_full_stays_on_the_host_until_there_is_room():
    run, model, optimizer = trained(stage=2)
    expected = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
    _, capacity = torch.accelerator.get_memory_info()
    try:
        with pytest.raises(zeroshard.ZeroshardError, match="no room for the state"), zeroshard.offloaded(model):
            simdevice.set_capacity(torch.accelerator.memory_allocated() + WEIGHTS if run.rank else capacity)
    finally:
        simdevice.set_capacity(capacity)
    with zeroshard.offloaded(model):
        pass
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0, check_device=False)
    train(run, model, optimizer, loss)


def test_clearing_gradients_and_state_gives_their_memory_back_without_another_pass():
    start = allocated()
    _, _model, optimizer = trained(stage=3)
    optimizer.state.clear()
    deadline = time.monotonic() + 10
    while torch.accelerator.memory_allocated() - start > 1.1 * 4 * (WEIGHTS / 2 + WEIGHTS / DEPTH):  # one is prefetched
        assert time.monotonic() < deadline
        time.sleep(0.01)
    dist.all_reduce(torch.ones(1, device="sim"))


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"compact_state": True}], ids=str)
def test_a_stream_takes_an_all_gather_for_each_bucket_and_three_buckets_of_memory(options):
    _, model, _ = trained(stage=3, **options)
    start = allocated()
    with simdevice.counting() as counts:
        for _, weight in zeroshard.stream_weights(model, dtype=torch.bfloat16):
            assert weight.data_ptr()
    assert counts.total("collectives") == counts.total("collectives", "all_gather") == DEPTH
    assert counts.total("network_bytes") == 2 * WEIGHTS / 2
    assert counts.total("bytes_to_host") == counts.total("bytes_to_device") == 0
    decoded = "compact_state" in options  # this rank's shard, in fp32
    assert counts.peak_bytes - start <= (3 + decoded) * 2 * WEIGHTS / DEPTH


def engine_at(stage):
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
    model = nn.Sequential(*(nn.Sequential(layer, nn.LayerNorm(WIDTH)) for layer in stack()))
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=config)
    return engine


def step(engine):
    engine.backward(engine(torch.ones(2, WIDTH, device=engine.device)).square().mean())
    engine.step()


@pytest.mark.parametrize("readers", [(0,), (0, 1)], ids=str)
def test_the_loop_that_sends_weights_to_vllm_takes_nothing_through_the_host(readers):
    engine = engine_at(3)
    for _ in range(2):
        step(engine)
        start, seen = allocated(), {}
        with simdevice.counting() as counts:
            for name, param in engine.module.named_parameters():
                with deepspeed.zero.GatheredParameters([param]):
                    if dist.get_rank() in readers:
                        seen[name] = param.data.sum(0)
        assert counts.total("bytes_to_host") == counts.total("bytes_to_device") == 0
        assert counts.total("network_bytes") < 1.05 * 4 * WEIGHTS / 2
        assert torch.accelerator.memory_allocated() - start < 20 * 4 * WIDTH
        state = engine.module.state_dict()
        torch.testing.assert_close(seen, {name: state[name].sum(0) for name in seen})
        del state


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_engine_runs_forward_while_its_states_are_offloaded(stage):
    start = allocated()
    engine = engine_at(stage)
    step(engine)
    x = torch.ones(2, WIDTH, device=engine.device)
    with torch.no_grad():
        expected = engine(x)
        engine.optimizer.offload_states(include=["optim_states", "hp_params"], non_blocking=True)
        assert allocated() - start < (1.05 * 4 if stage == 2 else 0.1) * WEIGHTS
        assert torch.equal(engine(x), expected)
    engine.empty_partition_cache()
    engine.reload_states()
    step(engine)
