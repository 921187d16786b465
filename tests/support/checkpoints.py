"""A training run with every kind of state that a checkpoint must keep."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import zeroshard
from support.models import adamw
from support.on_device import randn
from support.paths import DEVICE, ON_DEVICE


class Counting(nn.Module):
    """Its count is extra state, and shifts its output."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 0.01 * self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Net(nn.Module):
    def __init__(self, width=11):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 2)
        self.norm = nn.BatchNorm2d(5)
        self.frozen = nn.Linear(5, width).requires_grad_(False)
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.counting = Counting()
        self.unused = nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.codes = nn.Parameter(torch.randint(9, (width,), dtype=torch.int8), requires_grad=False)

    def forward(self, x):
        x = self.frozen(self.norm(self.conv(x)).mean((2, 3))) + 0.1 * self.codes
        return self.counting(self.second(F.dropout(self.first(x).tanh(), 0.3, self.training))) * self.gain


class Training:
    """Ranks draw their data from the global generators, so a resumed run matches only if those were restored."""

    def __init__(self, seed=0, make_model=Net, make_optimizer=adamw, **options):
        torch.manual_seed(seed)
        model = make_model().to(DEVICE)
        optimizer = make_optimizer([param for param in model.parameters() if param.requires_grad])
        options = {"stage": 3, "units": (nn.Linear, nn.Conv2d)} | options
        self.model, self.optimizer = zeroshard.prepare(model, optimizer, **options)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3, 3, 4], gamma=0.7)
        for seed_generator in (torch.manual_seed, random.seed, np.random.seed):
            seed_generator(100 * seed + dist.get_rank())

    def steps(self, count):
        for _ in range(count):
            inputs = randn(4, 3, 3, 3) * random.uniform(1, 2) + np.random.normal()

            def closure(inputs=inputs):
                self.optimizer.zero_grad()
                loss = (self.model(inputs) - 1).square().mean()
                self.optimizer.backward(loss)
                return loss

            self.optimizer.step(closure)
            self.scheduler.step()
        return self

    def save(self, folder, **options):
        return zeroshard.save(folder, self.model, self.optimizer, self.scheduler.state_dict(), **options)

    def load(self, folder):
        self.scheduler.load_state_dict(zeroshard.load(folder, self.model, self.optimizer))
        return self

    def state(self):
        """Everything, as torch's own calls give it, but on the host."""
        return on_the_host(
            {
                "model": dict(self.model.state_dict()),
                "optimizer": self.optimizer.state_dict(),
                "scale": self.optimizer.loss_scale,
                "random": [torch.get_rng_state(), device_random_state(), random.getstate(), np.random.get_state()[1:]],
            }
        )


def device_random_state():
    return torch.get_device_module().get_rng_state() if ON_DEVICE else None


def on_the_host(value):
    """A copy, which can also be sent to another process."""
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, copy.deepcopy(value))


def assert_same(actual, expected, where="it"):
    """Equal bit for bit, and of the same types. Files hold no device, so devices are not compared."""
    assert type(actual) is type(expected), f"{where} is a {type(actual)}, not a {type(expected)}"
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, where, strict=True)
    elif isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype, where
        actual, expected = actual.cpu(), expected.cpu()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda why: f"{where}: {why}")
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert actual == expected or repr(actual) == repr(expected), f"{where} is {actual!r}, not {expected!r}"


def refused(match):
    return pytest.raises(zeroshard.ZeroshardError, match=match)


def on_first_rank(action):
    """Do something to the files while the other ranks keep still. All get the result."""
    dist.barrier()
    result = [action() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]


def names_in(folder):
    return on_first_rank(lambda: sorted(path.name for path in folder.iterdir()))


def rank_files(folder):
    return sorted(folder.glob("zeroshard-*.safetensors"))
