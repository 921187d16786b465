"""Any sequence of a loop's lines, on any model, gives the oracle's result."""

import contextlib
import copy
import functools

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from safetensors.torch import load, save
from support import idioms
from support.late import late
from support.models import Block, adamw, sgd
from support.oracle import STAGES, matches_oracle
from support.ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import zeroshard
from zeroshard.comm.collective import CollectiveTransport
from zeroshard.comm.cpu import CpuTransport

LAYERS = {"linear": lambda width: nn.Linear(width, width), "block": Block, "norm": nn.LayerNorm}
LAYERS |= {layer.__name__: layer for layer in idioms.READING}


class Drawn(nn.Module):
    """`path` lists the layers to call, so some run twice and some never."""

    def __init__(self, width, layers, path, tied, decays):
        super().__init__()
        self.decays = decays
        self.first, self.last, self.path = nn.Linear(3, width), nn.Linear(3, width), path
        self.layers = nn.ModuleList(LAYERS[kind](width) for kind in layers)
        if tied:
            self.last.weight = self.first.weight

    def forward(self, x, skip=0):
        if self.decays and torch.is_grad_enabled():
            self.first.bias[1:].data.mul_(0.95)
        x = self.first(x)
        for index, checkpointed in self.path[skip:]:
            layer = self.layers[index % len(self.layers)]
            x = torch.tanh(checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x))
        return (x + self.last.bias) @ self.last.weight


class Loop:
    """Each public method is an action. It gets a drawn number, and returns what it saw."""

    def __init__(self, run, model, make_optimizer):
        self._run = run
        self._params = list(model.parameters())
        self._not_passed = make_optimizer(self._params[1:2])
        self._model, self._optimizer = run.prepare(model, make_optimizer([self._params[0], *self._params[2:]]))

    def _param(self, number):
        return self._params[number % len(self._params)]

    def _loss(self, skip=0):
        return (self._model(self._run.randn(4, 3), skip) - self._run.randn(4, 3)).square().mean()

    def backward(self, number):
        self._run.backward(self._loss(), self._optimizer if number % 2 else None)

    def routed(self, number):
        self._run.backward(self._loss(skip=(number + self._run.rank) % 3))

    def accumulate(self, number):
        with self._model.no_sync():
            self.routed(number)
        self.backward(number)

    def penalize(self, number):
        self._run.backward(self._loss() + 0.1 * self._param(number).square().mean())

    def step(self, number):
        self._optimizer.step()
        self._not_passed.step()

    def clear(self, number):
        self._model.zero_grad(set_to_none=bool(number % 2))

    def clip(self, number):
        return nn.utils.clip_grad_norm_(self._params, 0.3, [1.0, 2.0, float("inf")][number % 3])

    def edit(self, number):
        self._param(number).data[number % 2 :].mul_(0.8)

    def edit_gradient(self, number):
        if (grad := self._param(number).grad) is not None:
            grad.add_(self._param(number).detach(), alpha=0.1)

    def edit_gathered(self, number):
        with zeroshard.gathered(self._param(number)), torch.no_grad():
            self._param(number).add_(0.05)

    def edit_state_dict(self, number):
        for values in list(self._model.state_dict().values())[number % 3 :: 3]:
            (values.data if number % 2 else values).mul_(0.9)
        return self._param(number).norm()

    def serialise(self, number):
        return load(save({"weight": self._param(number).detach().cpu()}))

    def freeze(self, number):
        param = self._params[2 + number % (len(self._params) - 2)]
        param.grad = None
        param.requires_grad_(not param.requires_grad)

    def look_alone(self, number):
        if self._run.rank == number % self._run.size:
            with torch.no_grad():
                return self._loss(), [None if param.grad is None else param.grad.clone() for param in self._params]

    def reload(self, number):
        self._model.load_state_dict({name: 0.9 * value for name, value in self._model.state_dict().items()})
        self._optimizer.load_state_dict(copy.deepcopy(self._optimizer.state_dict()))

    def train(self, number):
        self.backward(number), self.step(number), self.clear(1)


models = st.fixed_dictionaries(
    {
        "width": st.sampled_from([3, 7, 97]),
        "layers": st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3),
        "path": st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=4),
        "tied": st.booleans(),
        "decays": st.booleans(),
    }
)
names = [name for name in vars(Loop) if not name.startswith("_")]
actions = st.lists(st.tuples(st.sampled_from(names), st.integers(0, 11)), min_size=5, max_size=12)
options = st.fixed_dictionaries(
    {
        "stage": st.sampled_from(STAGES[::-1]),
        "overlap": st.booleans(),
        "on_disk": st.booleans(),
        "packed": st.booleans(),
    },
    optional={"units": st.none(), "loss_scale": st.just(128)},
)


def compare(model, script, options, make_optimizer, transport):
    def play(run):
        loop = Loop(run, Drawn(**model), functools.partial(make_optimizer, lr=0.01))
        return [getattr(loop, name)(number) for name, number in [("train", 0), ("routed", 0), *script, ("train", 1)]]

    with late(transport) if transport else contextlib.nullcontext():
        matches_oracle(play, 1e-4, **options)


@pytest.mark.parametrize(("transport", "examples"), [(None, 14), (CpuTransport, 7), (CollectiveTransport, 7)])
def test_any_loop(transport, examples):
    @seed(f"{transport}")
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.sampled_from([2, 3, 4, 1]), models, actions, options, st.sampled_from([sgd, adamw]))
    def check(ranks, model, script, options, make_optimizer):
        on_ranks(ranks, compare, model, script, options, make_optimizer, transport)

    check()
