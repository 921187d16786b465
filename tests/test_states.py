"""Changes of state are checked, and a user can follow them in the log."""

import logging
from unittest import mock

import pytest
from support.models import adamw, prepared, train
from support.oracle import ShardedRun
from torch import nn

from zeroshard.engine.bucket import BucketState
from zeroshard.process import states


@pytest.mark.ranks(2)
def test_the_log_follows_a_bucket_backward_and_the_step():
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))), adamw)
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("zeroshard")
    logger.setLevel(logging.DEBUG)
    try:
        with mock.patch.object(logger, "handlers", [handler]):
            train(run, model, optimizer, lambda run, model: model(run.randn(4, 8)).sum(), steps=1)
    finally:
        logger.setLevel(logging.NOTSET)

    def states_of(owner):
        return [line.rpartition(".")[2] for line in lines if line.startswith(f"{owner}: ")]

    in_forward_then_backward = ["UNSHARDED", "BOUND", "UNSHARDED", "SHARDED", "UNSHARDED", "SHARDED"]
    assert [state for state in states_of("2.weight") if state != "GATHERING"] == in_forward_then_backward
    assert states_of("backward") == ["RUNNING", "IDLE"]
    assert states_of("step") == ["IN_REGION", "DONE"]


def test_a_change_that_is_not_allowed_is_refused():
    allowed = {BucketState.SHARDED: [BucketState.GATHERING]}
    assert states.transition("head", BucketState.SHARDED, BucketState.GATHERING, allowed) is BucketState.GATHERING
    with pytest.raises(AssertionError, match=r"head cannot go from BucketState\.SHARDED to BucketState\.BOUND"):
        states.transition("head", BucketState.SHARDED, BucketState.BOUND, allowed)
