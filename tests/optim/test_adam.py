"""The one-pass update and clipping, against torch's own."""

import functools
import math

import pytest
import torch
from support.models import LanguageModel, adamw, loss_of, mlp, prepared, train
from support.oracle import matches_oracle
from torch import nn

from zeroshard import HybridAdam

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
