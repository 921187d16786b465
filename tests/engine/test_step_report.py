import time

import pytest
import torch
from support.models import adamw, loss_of, mlp, prepared, train
from support.oracle import ShardedRun
from support.paths import SIMULATED

import zeroshard

PAUSE = 0.15


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_it_shows_the_phase_and_the_rank_that_were_slow(stage):
    run = ShardedRun(stage=stage)
    model, optimizer = prepared(run, mlp(), adamw)
    assert zeroshard.step_report(model).slowest_rank is None
    assert "not made a step" in str(zeroshard.step_report(model))
    train(run, model, optimizer, steps=2)

    def slow_in_backward(_, __, output):
        output.register_hook(lambda _: time.sleep(PAUSE * run.rank))

    with model[0].register_forward_hook(lambda *_: time.sleep(3 * PAUSE * run.rank)):
        train(run, model, optimizer, steps=1)
    with model[0].register_forward_hook(slow_in_backward):
        with model.no_sync():
            loss_of(run, model).backward()
        train(run, model, optimizer, steps=1)

    report = zeroshard.step_report(model)
    *_, in_forward, in_backward = report.steps
    assert [record.step for record in report.steps] == [1, 2, 3, 4]
    assert in_forward.slowest_rank == in_backward.slowest_rank == 1
    if run.rank == 1:
        assert in_forward.forward >= 3 * PAUSE and in_backward.backward >= 2 * PAUSE
    else:
        assert in_forward.waiting >= PAUSE
    assert in_forward.seconds >= in_forward.forward + in_forward.backward + in_forward.update > 0
    assert in_forward.bytes_sent > 0 == in_forward.bytes_copied
    assert str(report).splitlines()[0].split()[:5] == ["step", "total", "forward", "backward", "update"]


@pytest.mark.skipif(not SIMULATED, reason="needs a device")
@pytest.mark.ranks(2)
def test_it_counts_offloaded_bytes_and_waits_for_no_device():
    import simdevice

    run = ShardedRun(stage=3, offload_optimizer="cpu", offload_params="cpu")
    model, optimizer = prepared(run, mlp(), adamw)
    train(run, model, optimizer, steps=3)
    x = run.randn(4, 5)
    with simdevice.counting() as counts:
        model(x).sum().backward()
        optimizer.step()
    copied = counts.total("bytes_to_host") + counts.total("bytes_to_device")
    with simdevice.counting() as counts:
        assert zeroshard.step_report(model).steps[-1].bytes_copied == copied
    assert counts.total("syncs") == counts.total("launches") == 0
    torch.accelerator.synchronize()
