"""`compact_state` and `compress_traffic` with the fused kernels of an accelerator, and without them."""

import sys
import warnings
from unittest import mock

import pytest
import simdevice
import torch.distributed as dist
from support.tracking import assert_tracks

import zeroshard
from zeroshard.kernels.checking import checked_kernels

pytestmark = pytest.mark.ranks(2)
OPTIONS = [
    {"stage": 3, "compact_state": True},
    {"stage": 2, "compress_traffic": True},
    {"stage": 3, "compact_state": True, "compress_traffic": True},
]


def fused_launches_and_warnings(options):
    """Train, and hold the weights to plain PyTorch's."""
    with warnings.catch_warnings(record=True, action="always") as seen, simdevice.counting() as counts:
        assert_tracks(0.2, **options)
    warned = [str(each.message) for each in seen if each.category is zeroshard.ZeroshardWarning]
    return counts.total("launches", "encode") + counts.total("launches", "sum_gradients"), warned


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_if_one_rank_lacks_triton_all_use_torchs_operations_after_one_warning(options):
    launches, warned = fused_launches_and_warnings(options)
    assert launches and not warned

    if dist.get_rank() == 1:
        checked_kernels.cache_clear()
    try:
        with mock.patch.dict(sys.modules, {"zeroshard.kernels.triton_source": None}):
            launches, warned = fused_launches_and_warnings(options)
    finally:
        checked_kernels.cache_clear()
    assert not launches
    assert ["on rank 1, ModuleNotFoundError" in message for message in warned] == [True] * (dist.get_rank() == 0)
