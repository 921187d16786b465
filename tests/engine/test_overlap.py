"""Communication runs beside compute. Each test holds compute still, and waits to see a transfer start without it."""

import os
import time
from unittest import mock

import pytest
from support.models import prepared, train
from support.oracle import ShardedRun
from support.paths import ON_DEVICE, SIMULATED
from torch import nn

from zeroshard.engine.engine import engine_of

pytestmark = pytest.mark.ranks(2)
WIDTH, DEPTH = 96, 6
HALF_A_LAYER = 4 * WIDTH * WIDTH // 2  # bytes: what each of two ranks sends to gather or reduce one


def loss(run, model):
    return model(run.randn(1, WIDTH)).square().mean()


def warmed_up(**options):
    """Within a host, CPU ranks read each other's weights in place, and have no gather to overlap."""
    run = ShardedRun(**options)
    prepared(run, nn.Linear(1, 1))  # connects the ranks as the path says
    with mock.patch.dict(os.environ, ZEROSHARD_SHARED_MEMORY="0"):
        model, optimizer = prepared(run, nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH))))
    train(run, model, optimizer, loss, steps=2)
    return run, model


class Transfers:
    """Counts the layers that this rank has sent its half of. On the device, those are collectives that it launched."""

    def __init__(self, model, collective):
        self._connection, self._collective = engine_of(model, "").context.transport.connection, collective
        with self._connection.session.mutation("a count"):
            self._start = self._bytes_sent()
        self._connection.session.agree("the end of a count")

    def _bytes_sent(self):
        if not SIMULATED:
            return self._connection.p2p.bytes_sent
        from simdevice import native

        counts = native.counts().items()
        return sum(n for (kind, label), n in counts if kind == "network_bytes" and label.startswith(self._collective))

    def reach(self, layers, seconds):
        deadline = time.monotonic() + seconds
        while self._bytes_sent() - self._start < layers * HALF_A_LAYER:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True


def before_next_layer(model):
    """Keeps the ranks together, so that neither counts what it serves for a rank that has run ahead."""
    if not ON_DEVICE:  # a device serves nobody, and an agreement would end its pass
        engine_of(model, "").context.session.agree("a layer")


@pytest.mark.parametrize("overlap", [True, False])
def test_the_next_gather_is_launched_before_a_unit_computes(overlap):
    run, model = warmed_up(stage=3, overlap=overlap)
    gathers, ahead = Transfers(model, "all_gather"), []

    def before_computing(layer, _):
        launched_by_the_step = ON_DEVICE and overlap
        ahead.append(gathers.reach(len(ahead) + 2 - launched_by_the_step, seconds=10 if overlap else 0.05))
        before_next_layer(model)

    for layer in model[:-1]:
        layer.register_forward_pre_hook(before_computing)
    run.backward(loss(run, model))

    assert ahead == [overlap] * (DEPTH - 1)


def test_reductions_are_launched_before_backward_ends():
    run, model = warmed_up(stage=2)
    reductions, launched = Transfers(model, "reduce_scatter"), []

    def before_the_last_layer_of_backward(_):
        launched.append(reductions.reach(DEPTH - 1, seconds=10))

    model[0].register_forward_hook(
        lambda _, __, output: output.register_hook(before_the_last_layer_of_backward) and None
    )
    run.backward(loss(run, model))

    assert launched == [True]


@pytest.mark.skipif(not SIMULATED, reason="needs the simulated device's clock")
def test_on_the_virtual_clock_transfers_hide_behind_compute():
    import simdevice

    seconds = {}
    simdevice.set_speeds(flops=2 * WIDTH * WIDTH, network=HALF_A_LAYER)  # a second for each product and each transfer
    try:
        for overlap in (True, False):
            run, model = warmed_up(stage=3, overlap=overlap)
            with simdevice.counting() as counts:
                run.backward(loss(run, model))
            seconds[overlap] = counts.seconds
            in_series = counts.total("compute_seconds") + counts.total("network_seconds")
    finally:
        simdevice.set_speeds()

    assert seconds[False] == pytest.approx(in_series, rel=0.05)
    assert seconds[True] < 0.7 * in_series
