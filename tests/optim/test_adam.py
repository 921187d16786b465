"""The one-pass update and clipping, against torch's own."""

import contextlib
import functools
import math
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from support.models import LanguageModel, adamw, loss_of, mlp, prepared, train
from support.oracle import matches_oracle
from torch import nn

from zeroshard import HybridAdam, ZeroshardWarning, kernels

SETTINGS = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.2, "betas": (0.7, 0.9)}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (HybridAdam, torch.optim.AdamW),
        (functools.partial(HybridAdam, adamw_mode=False), torch.optim.Adam),
        (functools.partial(torch.optim.Adam, maximize=True),) * 2,
        (functools.partial(torch.optim.AdamW, fused=True),) * 2,
    ],
)
def test_each_variant_on_several_threads_with_groups_and_a_schedule(ours, theirs):
    def loop(run):
        model = LanguageModel(width=281, depth=1)
        groups = [{"params": model.blocks.parameters()}, {"params": model.head.parameters(), "lr": 0.002}]
        optimizer = (ours if run.sharded else theirs)(groups, **SETTINGS)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
        run.prepare(model, optimizer, units=None)
        torch.set_num_threads(3 if run.sharded else 1)
        for _ in range(2):
            train(run, model, optimizer, steps=1)
            schedule.step()
        torch.set_num_threads(1)
        states = optimizer.state_dict()["state"]
        return {number: state | {"step": state["step"].cpu()} for number, state in states.items()}

    matches_oracle(loop, 1e-4, stage=2)


def test_hybrid_adam_needs_no_prepare_and_has_adamws_defaults():
    weights = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    for weight, cls in zip(weights, (HybridAdam, torch.optim.AdamW), strict=True):
        weight.grad = torch.arange(3.0)
        cls([weight]).step()
    torch.testing.assert_close(*weights, rtol=0, atol=1e-7)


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
    code = kernels._compile()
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


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("way", ["stock", "method", "option"])
def test_every_way_to_clip(stage, way):
    def loop(run):
        model, optimizer = prepared(run, mlp(), adamw, max_grad_norm=0.2 if way == "option" else None)
        norms = []
        for order in (2.0, 2.0) if way == "option" else (2.0, 1.0, 0.5, math.inf):
            run.backward(loss_of(run, model))  # on top of the last, clipped gradient
            if not run.sharded or way == "stock":
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2, order))
            elif way == "method":
                norms.append(optimizer.clip_grad_norm(0.2, order))
            optimizer.step()
        return [] if way == "option" else norms, [param.grad.clone() for param in model.parameters()]

    matches_oracle(loop, stage=stage)
