"""Run every test of tests/gpu on one null GPU and on two, and its loop under some further options.

Values mean nothing here, so `assert_close` compares only structure, shapes, dtypes and devices. All else that those
tests assert holds as it is written, and no launch may have a grid that CUDA would refuse.
"""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from gpu import test_gpu
from support.models import adamw
from torch.testing._comparison import TensorLikePair

from nullcuda import runtime
from nullcuda.loops import DEPTH, prepared, stack, train

CANNOT_RUN = {
    "test_the_ranks_reach_each_other": "it asserts a sum, and the null runtime computes none",
    "test_the_compact_formats_stay_near_the_oracle": "it asserts a distance between values",
    "test_capture_in_a_graph_is_refused_by_name_and_training_goes_on": "the null runtime cannot capture a graph",
}
OPTIONS = [{"compact_state": True}, {"compress_traffic": True}, {"reduce_dtype": torch.bfloat16}, {"shard_size": 1}]

globals().update(
    (name, test) for name, test in vars(test_gpu).items() if name.startswith("test_") and name not in CANNOT_RUN
)


class RanksWithoutValues(test_gpu.Ranks):
    def run(self, function, *args, **kwargs):
        return super().run(without_values, function, *args, **kwargs)


def without_values(function, *args, **kwargs):
    with mock.patch.object(TensorLikePair, "_compare_values"):
        result = function(*args, **kwargs)
    assert runtime.invalid_launches() == 0
    return result


@pytest.fixture(scope="module", params=[1, 2], ids=lambda size: f"{size}ranks")
def job(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEROSHARD_TEST_GPUS", str(request.param))
        patch.setattr(test_gpu, "Ranks", RanksWithoutValues)  # for the tests that start a job of their own
        with contextlib.closing(RanksWithoutValues("nccl")) as ranks:
            yield ranks


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_further_options_give_the_oracles_shapes_and_dtypes(job, options):
    job.run(test_gpu.compare, adamw, stage=3, precision="bf16", **options)


def launches_in_a_steady_step(options):
    test_gpu.device()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The Triton kernels")
        model, optimizer = prepared(stack(), **options)
    train(model, optimizer, steps=3)
    return runtime.count(runtime.calls_of(lambda: train(model, optimizer)), runtime.KERNEL, runtime.BLAS, runtime.COPY)


@pytest.mark.parametrize("option", ["compact_state", "compress_traffic"])
def test_triton_launches_the_compact_formats_with_a_few_kernels_for_each_bucket(job, option):
    plain, fused = (job.run(launches_in_a_steady_step, options)[0] for options in ({}, {option: True}))
    assert fused <= plain + 5 * DEPTH


def synchronisations_in_a_steady_step(options):
    test_gpu.device()
    model, optimizer = prepared(stack(), **options)
    train(model, optimizer, steps=3)
    calls = runtime.calls_of(lambda: train(model, optimizer))
    assert runtime.count(calls, runtime.BLAS) > 0, "the trace has missed the step"
    return runtime.count(calls, runtime.SYNC_STREAM, runtime.SYNC_DEVICE)


@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
def test_a_steady_step_asks_the_runtime_for_no_synchronisation(job, options):
    """The runtime also sees the calls that torch's own warnings miss."""
    assert job.run(synchronisations_in_a_steady_step, options) == [0] * job.size
