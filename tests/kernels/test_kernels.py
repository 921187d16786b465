"""The CPU kernels: their results, their cache, and training without them."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support.models import adamw, mlp, prepared, train
from support.oracle import matches_oracle

from zeroshard import ZeroshardWarning, kernels


def test_the_kernel_rounds_to_bf16_as_torch_does():
    special = torch.tensor([0.0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40])
    master = torch.cat([special, torch.randn(5000, generator=torch.Generator().manual_seed(0))])
    zeros, copy = torch.zeros(3, len(master)), torch.empty_like(master, dtype=torch.bfloat16)
    runs = np.array([[len(master), master.data_ptr(), *(row.data_ptr() for row in zeros), copy.data_ptr()]])
    kernels.load().adam(runs, np.array([[1, 0, 1, 0, 0, 0, 0, 1, 1]], np.float32))
    assert torch.equal(copy, master.bfloat16())


def test_the_kernel_sums_bf16_terms_in_fp32():
    terms = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0)).bfloat16()
    total = torch.ones(5000)
    squares, sources = torch.zeros(3, dtype=torch.float64), [term.data_ptr() for term in terms]
    kernels.load().combine(total.data_ptr(), sources, True, 0.5, True, [0, 7, 7, 5000], squares.data_ptr())
    torch.testing.assert_close(total, 1 + terms.float().sum(0) / 2)
    assert squares.tolist() == pytest.approx([float(part @ part) for part in total.tensor_split([7, 7])], rel=1e-5)


def test_kernels_are_built_once_elsewhere_and_again_if_their_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = kernels._compile(Path(kernels.__file__).with_name("source.py"))
    with mock.patch.object(kernels, "_compile", return_value=code) as build:
        kernels.Kernels(), kernels.Kernels()
        assert build.call_count == 1
        (file,) = (tmp_path / "zeroshard").iterdir()
        file.write_bytes(file.read_bytes()[:-100])
        kernels.Kernels()
        assert build.call_count == 2


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("broken", [False, True])
def test_a_rank_never_loads_numba_and_trains_without_the_kernels(broken):
    def loop(run):
        return train(run, *prepared(run, mlp(), adamw))

    with contextlib.ExitStack() as stack:
        if broken:
            stack.enter_context(mock.patch.object(kernels, "_cached", side_effect=RuntimeError("no compiler")))
            stack.enter_context(pytest.warns(ZeroshardWarning, match="could not be built.*no compiler"))
        matches_oracle(loop, stage=2, offload_optimizer="cpu")
    assert "numba" not in sys.modules
