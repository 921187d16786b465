"""Check what a job does while a device, a link or a rank keeps it waiting. These tests sleep for most of their time."""

import re
import threading
import time

import pytest
import torch.distributed as dist

import zeroshard
from nullcuda import runtime
from nullcuda.jobs import GpuJob
from nullcuda.loops import also_under_fsdp2, prepared, stack, train


@also_under_fsdp2
@pytest.mark.gpus(2, group_seconds=600, seconds=120)
def test_a_late_rank_sends_nothing_through_the_host(system):
    model, optimizer = prepared(stack(), system)
    train(model, optimizer, steps=5)

    def step_with_rank_0_late():
        if dist.get_rank() == 0:
            time.sleep(25)
        train(model, optimizer)

    moved = runtime.bytes_through_the_host(runtime.calls_of(step_with_rank_0_late))
    assert moved < 50_000, f"{moved:,.0f} bytes went through the host"


def train_into_a_stall(system, folder):
    model, optimizer = prepared(stack(), system, timeout=5)
    train(model, optimizer, steps=5)
    (folder / f"stalling-{dist.get_rank()}").touch()
    runtime.stall_a_collective(after=1)  # on both ranks, as when a link stalls
    for _ in range(2):
        train(model, optimizer).item()


@also_under_fsdp2
def test_a_stalled_collective_ends_the_job(system, tmp_path):
    with GpuJob(2) as job:
        outcomes = job.outcomes(train_into_a_stall, system, tmp_path, seconds=150)
    assert len(list(tmp_path.glob("stalling-*"))) == 2, f"the job ended before the stall: {outcomes}"
    for finished, ending in outcomes:
        assert not finished, "a rank went on as if nothing had happened"
        if system == "zeroshard":  # under FSDP2, torch's watchdog kills the process
            error = ending.rpartition("Traceback (most recent call last)")[2].partition("ZeroshardError: ")[2]
            assert "stalled" in error and re.search("all-gather|reduce-scatter", error), ending


def queues_a_step_behind_a_stalled_collective(system, stage):
    """Return whether the host got through a whole step while the device got no further than its first collective."""
    model, optimizer = prepared(stack(), system, stage=stage)
    train(model, optimizer, steps=8)
    dist.barrier()
    gave_up = threading.Event()

    def give_up():
        gave_up.set()
        runtime.end_the_stall()

    timer = threading.Timer(15, give_up)
    runtime.stall_a_collective()
    timer.start()
    train(model, optimizer)
    timer.cancel()
    if gave_up.is_set():
        return False
    time.sleep(2)  # no other thread may end the process over the unfinished step
    return True


@also_under_fsdp2
@pytest.mark.parametrize("stage", [2, 3])
def test_the_host_runs_a_step_ahead(system, stage):
    with GpuJob(2, group_seconds=600) as job:
        assert all(job.run(queues_a_step_behind_a_stalled_collective, system, stage, seconds=120))


@pytest.mark.gpus(2, group_seconds=600)
def test_the_step_report_says_how_far_ahead_the_host_was():
    model, optimizer = prepared(stack(), stage=3)
    train(model, optimizer, steps=8)
    assert zeroshard.step_report(model).steps[-1].ahead == 0  # this device keeps up with anything

    runtime.stall_a_collective()
    with model[-1].register_forward_hook(lambda *_: time.sleep(0.5)):
        train(model, optimizer)
    last = zeroshard.step_report(model).steps[-1]
    runtime.end_the_stall()
    assert 0.5 < last.ahead < last.seconds
