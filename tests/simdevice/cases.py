"""What users of GPUs do, and only a device shows. Each case makes its own assertions, and fails if it races too.

python -m simdevice.cases [-v] [NAME...]
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import simdevice
import zeroshard
from simdevice.ranks import Failed, on_ranks

NCCL, MIXED = "nccl", "cpu:gloo,sim:nccl"  # what the frameworks start, and what `prepare` does
OFFLOAD = {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"}
CASES = {}


def case(backends=(NCCL,), ranks=2, **variants):
    def register(function):
        for backend in backends:
            for label, options in (variants or {"": {}}).items():
                name = " ".join(filter(None, [function.__name__, label, "mixed" * (backend == MIXED)]))
                CASES[name] = function, options, backend, ranks
        return function

    return register


class Block(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh())


def build(width=128, depth=16):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(depth)))


def prepared(**options):
    model = build().to(simdevice.local_device())
    return zeroshard.prepare(model, torch.optim.AdamW(model.parameters()), units=[Block], **options)


def loss_of(model):
    return (model(torch.randn(4, 128, device=simdevice.local_device())) - 0.3).square().mean()


def train(model, optimizer, steps=1):
    for _ in range(steps):
        (loss := loss_of(model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


def counted(function):
    time.sleep(0.5)  # what background threads still launch belongs to the earlier work
    with simdevice.counting() as counts:
        function()
        time.sleep(0.5)
    return counts


def weight_bytes(model):
    return 4 * sum(p.numel() for p in model.parameters())


# Healthy jobs


@case(stage2={"stage": 2}, stage3={"stage": 3})
def loss_summed_after_the_step_keeps_one_launch_order(**options):
    model, optimizer = prepared(**options)
    for _ in range(10):
        dist.all_reduce(loss := train(model, optimizer))
        loss.item()
    assert not (found := simdevice.out_of_order()), found[0]


@case(stage2={"stage": 2}, stage3={"stage": 3})
def one_rank_evaluates_before_a_collective(**options):
    model, optimizer = prepared(**options)
    for _ in range(3):
        loss = train(model, optimizer)
        if dist.get_rank() == 0:
            with torch.no_grad():
                loss_of(model).item()
        dist.all_reduce(loss)
    loss.item()
    assert not (found := simdevice.out_of_order()), found[0]


@case((NCCL, MIXED))
def slow_logger_is_not_a_fault():
    model, optimizer = prepared(stage=2)
    metric = torch.zeros(1, device=simdevice.local_device())
    for step in range(4):
        work = dist.all_reduce(metric, async_op=True)
        train(model, optimizer)
        work.wait()
        time.sleep(8 * (step == 2 and dist.get_rank() == 0))


@case((NCCL, MIXED), ranks=4)
def late_rank_costs_the_others_no_memory_and_no_traffic():
    model, optimizer = prepared(stage=3)
    train(model, optimizer, 4)
    usual = counted(lambda: train(model, optimizer))
    late = counted(lambda: (time.sleep(3 * (dist.get_rank() == 1)), train(model, optimizer)))
    assert late.peak_bytes <= 1.1 * usual.peak_bytes, f"peak {usual.peak_bytes} to {late.peak_bytes} bytes"
    sent = [counts.total("network_bytes") for counts in (usual, late)]
    assert sent[1] <= 1.1 * sent[0], f"sent {sent[0]} to {sent[1]} bytes"


@case(stage0={"stage": 0}, stage2={"stage": 2})
def users_collective_on_a_weight_and_a_gradient(**options):
    model, _ = prepared(**options)
    dist.broadcast(model[0][1].weight.data, 0)
    loss_of(model).backward()
    before = model[0][1].weight.grad.norm().item()
    dist.all_reduce(model[0][1].weight.grad)
    assert abs(model[0][1].weight.grad.norm().item() / before - dist.get_world_size()) < 1e-4


@case()
def forward_between_backward_and_an_offloaded_step():
    model, optimizer = prepared(**OFFLOAD)
    for _ in range(3):
        loss_of(model).backward()
        torch.accelerator.synchronize()
        with torch.no_grad():
            loss_of(model)
        optimizer.step()
        optimizer.zero_grad()


@case()
def gradients_are_summed_over_ranks_in_fp32():
    model = nn.Linear(1, 1, bias=False, device=simdevice.local_device())
    model, _ = zeroshard.prepare(model, precision="bf16")
    model(torch.full((1, 1), 256.0 if dist.get_rank() else 1.0, device=simdevice.local_device())).sum().backward()
    assert model.weight.grad.item() == 128.5, f"the average of 256 and 1 is {model.weight.grad.item()}"


# Device memory at the edges


@case()
def state_dicts_are_never_whole_on_a_small_card():
    model, optimizer = prepared(stage=3)
    train(model, optimizer, 2)
    simdevice.set_capacity(torch.accelerator.memory_allocated() + weight_bytes(model) // 2)
    model.load_state_dict(model.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())


@case(ranks=4)
def model_on_the_host_is_sharded_onto_a_card_too_small_for_it():
    model = build()
    simdevice.set_capacity(int(0.8 * weight_bytes(model)))
    zeroshard.prepare(model, stage=3, units=[Block], device=simdevice.local_device())
    with torch.no_grad():
        loss_of(model).item()


# Faulty jobs


def expect_refusal(function):
    start = time.monotonic()
    try:
        function()
    except Exception as error:  # a rank that is held in its own collective may get the backend's error
        assert time.monotonic() - start < 20, "the error came late"
        assert isinstance(error, zeroshard.ZeroshardError) or dist.get_rank(), error
    else:
        assert dist.get_rank(), "rank 0 went on"


@case(barrier={"end": "barrier"})  # a mixed group's barrier is gloo's, which only its own time limit ends
@case((NCCL, MIXED), item={"end": "item"}, backward={"end": "backward"})
def one_batch_more_raises(end):
    model, optimizer = prepared(stage=2)
    total = torch.ones(1, device=simdevice.local_device())
    dist.all_reduce(total)
    train(model, optimizer, 2)

    def finish():
        for _ in range((end == "backward") + (dist.get_rank() == 0)):
            loss_of(model).backward()
        dist.barrier() if end == "barrier" else dist.all_reduce(total)
        total.item()

    expect_refusal(finish)


@case()
def divisors_that_differ_by_rank_raise():
    model, optimizer = prepared(stage=2)

    def finish():
        for _ in range(2):
            loss_of(model).backward()
            model[0][1].weight.grad.div_(torch.tensor(1.0 + dist.get_rank(), device=simdevice.local_device()))
            optimizer.step()

    expect_refusal(finish)


def main():
    wanted, failed, total = [word for word in sys.argv[1:] if word != "-v"], 0, 0
    for name, (function, options, backend, ranks) in CASES.items():
        if wanted and not any(word in name for word in wanted):
            continue
        total += 1
        try:
            on_ranks(ranks, lambda: function(**options), backend=backend, seconds=40)  # noqa: B023
        except Failed as failure:
            failed += 1
            print(f"FAIL {name}: {str(failure).splitlines()[0][:200]}", failure.log * ("-v" in sys.argv), flush=True)
    print(f"{total - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
