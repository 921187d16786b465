"""The parts of `zeroshard check` run on torch's CUDA code. With no values, what they find means nothing."""

import os
from unittest import mock

import pytest
import torch

from zeroshard.check import rank
from zeroshard.check.parts import PARTS, Place
from zeroshard.check.results import Outcome


@pytest.mark.long
@pytest.mark.gpus(2, seconds=170)
def test_each_part_comes_to_a_result(tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(False)  # the null runtime has no cuDNN
    device = torch.device("cuda", torch.cuda.current_device())
    assert "NCCL 2." in rank._describe(device)
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"):
        results = [part.run(Place(device, tmp_path)) for part in PARTS[1:]]  # the first raises at a wrong value
    assert [result.detail for result in results if result.outcome is Outcome.SKIPPED] == []
    assert "8192 tokens a rank, bf16" in results[-1].detail
