"""The engine waits for what it uses, and holds what it sends."""

import functools
from unittest import mock

import pytest
from support.late import late
from support.models import LanguageModel, adamw, prepared, train
from support.oracle import matches_oracle
from support.paths import cpu_only

from zeroshard.comm.collective import CollectiveTransport
from zeroshard.comm.cpu import CpuTransport
from zeroshard.engine.bucket import Bucket


def loop(run):
    return train(run, *prepared(run, LanguageModel(width=101, tied=True), functools.partial(adamw, lr=1e-3)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("transport", [CpuTransport, CollectiveTransport])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_training_over_a_late_transport(transport, stage):
    with late(transport):
        matches_oracle(loop, stage=stage)


@cpu_only("on the device, the race detector exposes it")
@pytest.mark.ranks(2, fresh=True)
def test_the_late_transport_exposes_a_missing_wait():
    with late(), mock.patch.object(Bucket, "_wait_for"), pytest.raises(AssertionError, match="nan"):
        matches_oracle(loop, stage=3)
