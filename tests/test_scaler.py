"""DynamicGradScaler by itself, with a plain model."""

import math

import pytest
import torch

from zeroshard import DynamicGradScaler, ZeroshardError


def scales(scaler, overflows):
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer, seen = torch.optim.SGD([weight], lr=1.0), []
    for overflow in overflows:
        optimizer.zero_grad()
        scaler.scale(weight * (math.inf if overflow == "x" else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(scaler.get_scale())
    assert weight.item() == -overflows.count(".")
    return seen


def test_the_count_of_overflows_is_reset_only_by_growth():
    assert scales(DynamicGradScaler(8, growth_interval=2), "x.x..xx") == [8, 8, 4, 4, 8, 8, 4]


def test_the_scale_stays_within_its_bounds_even_below_one():
    scaler = DynamicGradScaler(1, growth_interval=1, hysteresis=1, min_scale=0.25, max_scale=1)
    assert scales(scaler, "xxx...") == [0.5, 0.25, 0.25, 0.5, 1, 1]


def test_its_state_resumes_in_mid_count():
    first, second = DynamicGradScaler(8, growth_interval=3), DynamicGradScaler()
    scales(first, "x.")
    second.load_state_dict(first.state_dict())
    assert scales(second, "..x") == scales(first, "..x") == [8, 16, 16]


@pytest.mark.parametrize("arguments", [{"initial_scale": 0}, {"backoff_factor": 2}, {"growth_interval": 0}])
def test_impossible_settings_are_refused(arguments):
    with pytest.raises(ZeroshardError, match=next(iter(arguments))):
        DynamicGradScaler(**arguments)
