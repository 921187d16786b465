"""The simulator itself: it refuses what CUDA refuses, flags planted races, and passes correct code."""

import ctypes
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import simdevice
from simdevice.ranks import Failed, on_ranks


def ones(size=8):
    return torch.ones(size, device="sim")


def current():
    return torch.accelerator.current_stream()


def races_of(function, *args, ranks=1):
    def run():
        function(*args)
        return simdevice.races()

    return on_ranks(ranks, run)[0]


def refusals():
    assert torch.accelerator.current_accelerator().type == "sim"
    assert (ones() * torch.tensor(2.0)).sum().item() == 16
    for wrong in (
        lambda: ones() + torch.ones(8),
        lambda: torch.ones(8).mul_(ones(())),
        lambda: torch.stack([ones(()), torch.ones(())]),
        lambda: torch._foreach_mul_([torch.ones(8)], ones(())),
        lambda: ones() + torch.ones(8, device="sim:1"),
        lambda: ones().numpy(),
        lambda: torch.randn(3, device="sim", generator=torch.Generator()),
        lambda: F.layer_norm(ones().bfloat16(), (8,), ones()),
        lambda: dist.all_reduce(torch.ones(1)),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            wrong()
    simdevice.set_capacity(1 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        ones(1 << 20)


def training():
    results, threads = [], set()
    for device in ("cpu", "sim"):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        model.to(device)
        for _ in range(3):
            loss = model(torch.randn(5, 4, 8).to(device))[..., 0].square().mean()
            loss.register_hook(lambda _: threads.add(threading.get_ident()))
            loss.backward()
            optimizer.step()
        results.append(dict(model.cpu().state_dict()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert len(threads) == 2, "backward runs on the device's thread"
    with torch.autocast("sim", torch.bfloat16):
        product = ones((2, 2)) @ ones((2, 2))
        assert (product.dtype, product.softmax(0).dtype) == (torch.bfloat16, torch.float32)


def counting():
    values, pinned = ones(1024), torch.ones(1024).pin_memory()
    with simdevice.counting() as counts:
        torch._foreach_add_([values[:512], values[512:]], 1)
        values.copy_(pinned, non_blocking=True)
        values.cpu(), values[0].item()
    totals = [counts.total(counter) for counter in ("syncs", "launches", "bytes_to_device", "bytes_to_host")]
    assert totals == [2, 4, 4096, 4096]


def recurrence():
    for cls in (nn.LSTM, nn.GRU):
        layer, results = cls(3, 4, 2), []
        for device in ("cpu", "sim"):
            output = layer.to(device)(torch.linspace(-1, 1, 30, device=device).view(5, 2, 3))[0]
            grads = torch.autograd.grad(output.square().sum(), list(layer.parameters()))
            results.append([tensor.cpu() for tensor in (output, *grads)])
        torch.testing.assert_close(*results)


def capturing():
    with torch.sim.graph():
        assert torch.sim.is_current_stream_capturing()
        with torch.Stream():
            assert not torch.sim.is_current_stream_capturing()
    assert not torch.sim.is_current_stream_capturing()


@pytest.mark.parametrize("check", [refusals, training, counting, recurrence, capturing])
def test_it_behaves_as_cuda_does(check):
    on_ranks(1, check)


# Each is correct with `careful`, and has a race without.


def read_on_another_stream(careful):
    values, side = ones(), torch.Stream()
    if careful:
        side.wait_stream(current())
    with side:
        values.sum()
    current().wait_stream(side)


def event_recorded_too_early(careful):
    values, side = ones(), torch.Stream()
    early = current().record_event()
    values.add_(1)
    side.wait_event(current().record_event() if careful else early)
    with side:
        values.sum()
    current().wait_stream(side)


def parts_that_overlap(careful):
    values, side = ones(), torch.Stream()
    side.wait_stream(current())
    with side:
        values[:4].zero_()
    values[4 if careful else 3 :].zero_()
    current().wait_stream(side)


def freed_while_in_use(careful):
    values, side = ones(), torch.Stream()
    side.wait_stream(current())
    with side:
        values.sum()
    if careful:
        values.record_stream(side)
    del values
    ones()


def pinned_source_written_by_address(careful):
    pinned = torch.ones(8).pin_memory()
    pinned.to("sim", non_blocking=True)
    pinned.sum()
    if careful:
        current().record_event().synchronize()
    ctypes.memset(pinned.data_ptr(), 0, 4)


def pinned_target_read(careful):
    pinned = ones().to("cpu", non_blocking=True)
    if careful:
        current().synchronize()
    assert pinned.numpy().sum() == 8


def collective_not_waited_for(careful):
    values = ones()
    work = dist.all_reduce(values, async_op=True)
    if careful:
        work.wait()
    assert values.sum().item() == 16 or not careful


def own_part_read_during_a_gather_in_place(careful):
    parts, rank = ones().view(2, 4), dist.get_rank()
    work = dist.all_gather_single(parts.view(-1), parts[rank], async_op=True)
    parts[rank if careful else 1 - rank].sum()
    work.wait()


def all_to_all_input_overwritten(careful):
    values = ones()
    work = dist.all_to_all_single(ones(), values, async_op=True)
    if careful:
        work.wait()
    values.zero_()
    work.wait()


COLLECTIVES = [collective_not_waited_for, own_part_read_during_a_gather_in_place, all_to_all_input_overwritten]


@pytest.mark.parametrize(
    "code",
    [
        read_on_another_stream,
        event_recorded_too_early,
        parts_that_overlap,
        freed_while_in_use,
        pinned_source_written_by_address,
        pinned_target_read,
        *COLLECTIVES,
    ],
)
def test_a_planted_race_is_found_and_its_fix_passes(code):
    ranks = 2 if code in COLLECTIVES else 1
    assert not races_of(code, True, ranks=ranks)
    assert "test_simdevice.py" in races_of(code, False, ranks=ranks)[0]


def test_collectives_that_differ_raise():
    def differing():
        dist.all_reduce(values := ones(1 + dist.get_rank()))
        values.cpu()

    with pytest.raises(Failed, match="differs"):
        on_ranks(2, differing)


def test_all_to_all_moves_each_part_and_counts_what_leaves_the_rank():
    def exchange():
        rank = dist.get_rank()
        even, uneven = ones(6), ones(3 * rank)
        with simdevice.counting() as counts:
            dist.all_to_all_single(even, torch.arange(6.0, device="sim") + 10 * rank)
        dist.all_to_all_single(uneven, ones(3) * rank, [rank] * 3, [0, 1, 2])
        return even.tolist(), uneven.tolist(), counts.total("collectives"), counts.total("network_bytes")

    assert on_ranks(3, exchange)[2] == ([4, 5, 14, 15, 24, 25], [0, 0, 1, 1, 2, 2], 1, 16)


def test_an_all_to_all_whose_sizes_do_not_match_raises():
    def mismatched():
        dist.all_to_all_single(values := ones(4), ones(4), [2, 2], [1, 3])
        values.cpu()

    with pytest.raises(Failed, match="differs in size"):
        on_ranks(2, mismatched)


def test_communicators_used_in_different_orders_are_reported():
    def crossing():
        groups = [dist.new_group(), dist.new_group()]
        for order in (groups, groups[:: -1 if dist.get_rank() else 1]):
            for work in [dist.all_reduce(ones(), group=group, async_op=True) for group in order]:
                work.wait()
        torch.accelerator.synchronize()
        return simdevice.out_of_order()

    assert all(on_ranks(2, crossing))


def test_a_poll_of_a_collective_counts_once_and_one_of_a_kernel_not_at_all():
    def polling():
        with simdevice.counting() as counts:
            assert ones().sum() is not None and current().record_event().query()
            dist.all_reduce(ones())
            event = current().record_event()
            while not event.query():
                time.sleep(0.001)
            assert event.query()
        return counts.total("polls"), counts.total("syncs")

    assert on_ranks(2, polling) == [(1, 0)] * 2


def both_send_and_then_receive(numel, batched):
    peer, sent, received = 1 - dist.get_rank(), ones(numel), ones(numel) * 0
    if batched:
        works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, received, peer), dist.P2POp(dist.isend, sent, peer)])
    else:
        works = [dist.isend(sent, peer), dist.irecv(received, peer)]
    for work in works:
        work.wait()
    return received.sum().item()


def test_a_large_send_waits_for_its_receive_unless_they_are_one_batch():
    large = simdevice.nccl.EAGER_BYTES
    assert on_ranks(2, both_send_and_then_receive, 8, False) == [8, 8]
    assert on_ranks(2, both_send_and_then_receive, large, True) == [large, large]
    with pytest.raises(Failed, match="hung"):
        on_ranks(2, both_send_and_then_receive, large, False, seconds=2)


def fsdp_beside_ddp(forgetful):
    from torch.distributed.fsdp import fully_shard

    if forgetful:
        torch.sim.Stream = type("Stream", (torch.Stream,), {"wait_stream": lambda *_: None})
    losses = []
    for sharded in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4))).to("sim")
        for module in (*model, model) if sharded else ():
            fully_shard(module)
        model = model if sharded else nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            loss = model(ones((3, 6)) * dist.get_rank()).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_fsdp2_and_ddp_agree_and_have_no_race_until_a_wait_is_removed():
    assert not races_of(fsdp_beside_ddp, False, ranks=2)
    assert races_of(fsdp_beside_ddp, True, ranks=2)
