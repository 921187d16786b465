"""Nothing of a bad batch outlives `zero_grad`, or a load, whatever format the state has."""

import contextlib
import copy

import pytest
import torch
from support.models import adamw, prepared
from support.oracle import ShardedRun
from support.paths import DEVICE
from torch import nn

import zeroshard

SETUPS = [
    {"stage": 3, "max_grad_norm": 0.5},
    {"stage": 0, "compact_state": True},
    {"stage": 2, "compress_traffic": True, "precision": "bf16"},
    {"stage": 3, "compact_state": True, "compress_traffic": True, "max_grad_norm": 0.5},
    {"stage": 2, "compact_state": True, "offload_optimizer": "cpu", "loss_scale": 8.0},
]


class Model(nn.Module):
    """Each matrix ends within a block."""

    def __init__(self):
        super().__init__()
        self.first, self.seldom, self.last = nn.Linear(7, 9), nn.Linear(9, 9), nn.Linear(9, 5)

    def forward(self, x, uses_all=True, hook=None):
        x = self.first(x)
        if hook:
            x.register_hook(hook)
        return self.last(self.seldom(x) if uses_all else x).square().mean()


def fail(_):
    raise ValueError("a bad batch")


def is_clipped(run, model, optimizer):
    (model(run.randn(2, 7)) * (torch.inf if run.rank else 1)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def has_a_nan_factor(run, model, optimizer):
    model(run.randn(2, 7)).backward()
    torch._foreach_mul_([param.grad for param in model.parameters()], torch.tensor(torch.nan, device=DEVICE))


def raises_in_backward(run, model, optimizer):
    with contextlib.suppress(ValueError):
        (model(run.randn(2, 7), hook=fail) * torch.nan).backward()


def is_not_averaged(run, model, optimizer):
    with model.no_sync():
        (model(run.randn(2, 7)) * torch.nan).backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", SETUPS, ids=lambda options: "-".join(map(str, options.values())))
def test_training_goes_on_as_if_the_batch_had_not_been(options):
    def trained(bad_batch, set_to_none):
        run = ShardedRun(**options)
        model, optimizer = prepared(run, Model(), adamw, packed=True)
        norms = []
        for step in range(3):
            optimizer.backward(model(run.randn(2, 7), uses_all=step != 1))
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            optimizer.step()
            optimizer.zero_grad(set_to_none)
            if bad_batch is not None and step == 0:
                bad_batch(ShardedRun(), model, optimizer)
                optimizer.zero_grad(set_to_none)
        return norms, dict(model.state_dict())

    tolerance = 0.03 if options.keys() & {"compact_state", "compress_traffic"} else 0  # the batch moves the noise on
    for set_to_none in (True, False):
        expected = trained(None, set_to_none)
        for bad_batch in (is_clipped, has_a_nan_factor, raises_in_backward, is_not_averaged):
            torch.testing.assert_close(
                trained(bad_batch, set_to_none),
                expected,
                rtol=tolerance,
                atol=tolerance / 3,
                msg=lambda text, case=(bad_batch.__name__, set_to_none): f"{case}: {text}",
            )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "options", [["compact_state"], ["compress_traffic"], ["compact_state", "compress_traffic"]], ids=str
)
def test_a_load_undoes_a_step_that_made_everything_nan(tmp_path, stage, options):
    run = ShardedRun(stage=stage, **dict.fromkeys(options, True))
    model, optimizer = prepared(run, Model(), lambda params: torch.optim.Adam(params, weight_decay=0.1), packed=True)

    def step(factor):
        optimizer.zero_grad()
        (model(run.randn(2, 7)) * factor).backward()
        optimizer.step()

    def load_state_dicts():
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])

    step(1)
    zeroshard.save(tmp_path, model, optimizer)
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    for load in (lambda: zeroshard.load(tmp_path, model, optimizer), load_state_dicts):
        step(torch.nan)
        load()
        step(1)
        step(1)
        assert model(run.randn(2, 7)).isfinite()
