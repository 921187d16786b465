"""Optimizers of other libraries, whose state dicts hold objects or have a form of their own."""

import json
import sys
import types
from pathlib import Path

import pytest
import torch
from support.checkpoints import refused
from support.frameworks import held
from support.models import adamw, mlp, prepared, train
from support.oracle import matches_oracle

import zeroshard
from zeroshard.checkpoint.objects import Objects
from zeroshard.checkpoint.plain_optimizer import export_optimizer
from zeroshard.checkpoint.tree import Instance

# The ranks get this file's classes by value. A library's are in a module that they can name.
LIBRARY = """
import enum
import torch


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


class Projector:
    def __init__(self, grad, counter):
        self.basis = grad.mean(0).abs() + 0.5
        self.average = torch.zeros_like(grad)
        self.counter = counter


class Counter:
    calls = 0


class Projecting(torch.optim.Optimizer):
    '''As GaLore does, it keeps an object for each matrix. They share another, and its groups hold all sorts.'''

    def __init__(self, params):
        settings = {"side": Side.RIGHT, "rate": lambda calls: 0.5 / calls, "noise": torch.Generator().manual_seed(0)}
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self):
        counter = Counter()
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.ndim == 2):
                if not self.state[param]:
                    self.state[param]["projector"] = Projector(param.grad, counter)
                projector = self.state[param]["projector"]
                projector.counter.calls += 1
                projector.average.lerp_(param.grad, 0.3)
                rate = group["rate"](projector.counter.calls) * torch.rand((), generator=group["noise"]).item()
                param.sub_(projector.average * projector.basis, alpha=rate * group["side"].value)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner
        super().__init__(inner.param_groups, {})
        self.param_groups = inner.param_groups

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for param in self.param_groups[0]["params"]:
            slow = self.state[param].setdefault("slow", param.clone())
            param.copy_(slow.lerp_(param, 0.5))

    def state_dict(self):
        slow = {(0, place): self.state[param] for place, param in enumerate(self.param_groups[0]["params"])}
        return {"slow": slow, "inner": self.inner.state_dict()}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["inner"])
        self.param_groups = self.inner.param_groups
        for (_, place), state in saved["slow"].items():
            self.state[self.param_groups[0]["params"][place]] = dict(state)
"""


def library():
    if "an_optimizer_library" not in sys.modules:
        module = sys.modules["an_optimizer_library"] = types.ModuleType("an_optimizer_library")
        exec(LIBRARY, vars(module))
    return sys.modules["an_optimizer_library"]


OPTIMIZERS = {
    "with objects": lambda params: library().Projecting(params),
    "a wrapper": lambda params: library().Lookahead(adamw(params)),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_is_the_plain_one_that_never_stopped(kind, tmp_path):
    def loop(run):
        model, optimizer = prepared(run, mlp(), OPTIMIZERS[kind])
        losses = train(run, model, optimizer)
        if run.sharded:
            zeroshard.save(tmp_path, model, optimizer)
            run.models.clear()
            model, optimizer = prepared(run, mlp(), OPTIMIZERS[kind], stage=2, packed=True)
            zeroshard.load(tmp_path, model, optimizer)
            assert held(model, "optimizer") < 3 * 1.5 / run.size
        return losses + train(run, model, optimizer)

    matches_oracle(loop, stage=3)
    manifest = json.loads(Path(tmp_path, "zeroshard.json").read_text())
    moments = [entry for key, entry in manifest["parts"][0]["tensors"].items() if key.endswith(("exp_avg", "average"))]
    assert manifest["version"] == 4
    assert moments and all(entry["parameter"] for entry in moments), "they were saved whole"
    if kind == "with objects":
        with refused("keeps objects that only its own library can make"):
            export_optimizer(tmp_path, tmp_path / "optimizer.pt")


@pytest.mark.parametrize("name", ["subprocess:Popen", "pathlib:Path", "os:system", "an_optimizer_library:Gone", "::"])
def test_a_checkpoint_cannot_have_another_packages_object_made(name):
    objects = Objects(OPTIMIZERS["with objects"](mlp().parameters()))
    with refused("which this one cannot make"):
        objects.together({"projector": Instance(name, "0", {"args": "x"})})


@pytest.mark.ranks(2)
def test_state_that_no_checkpoint_holds_is_named_at_the_first_step():
    class Odd(torch.optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["places"] = range(3)

    model = mlp()
    _, optimizer = zeroshard.prepare(model, Odd(model.parameters()))
    with pytest.warns(zeroshard.ZeroshardWarning, match=r"save\(\) will refuse.*places.* is a range"):
        optimizer.step()
