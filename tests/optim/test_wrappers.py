"""An optimizer that wraps another trains, clips, skips and resumes as in plain PyTorch, however it hands things on."""

import copy
import math

import pytest
import torch
from support.models import adamw, loss_of, mlp, sgd
from support.oracle import matches_oracle
from torch import nn

import zeroshard

pytestmark = pytest.mark.ranks(2)


class Centring:
    """It centres the gradients, and after every second step goes halfway back to slow weights."""

    def __init__(self, inner):
        self.inner = inner
        self.slow = [param.detach().clone() for param in inner.param_groups[0]["params"]]
        self.count = 0

    @torch.no_grad()
    def step(self):
        params = self.param_groups[0]["params"]
        for param in params:
            param.grad.sub_(0.5 * param.grad.mean())
        self.inner.step()
        self.count += 1
        for param, slow in zip(params, self.slow, strict=True) if self.count % 2 == 0 else ():
            param.copy_(slow.lerp_(param, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict)


class ByProperty(Centring, torch.optim.Optimizer):
    state = property(lambda self: self.inner.state)
    param_groups = property(lambda self: self.inner.param_groups)
    defaults = property(lambda self: self.inner.defaults)


class NoOptimizer(Centring):
    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)


class ByGetattr(NoOptimizer, torch.optim.Optimizer):
    pass


class BySharing(Centring, torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner)
        self.state, self.param_groups, self.defaults = inner.state, inner.param_groups, inner.defaults

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.state, self.param_groups = self.inner.state, self.inner.param_groups


@pytest.mark.parametrize(
    ("wrapper", "when"),
    [(wrapper, when) for wrapper in (ByProperty, ByGetattr, BySharing) for when in ("passed", "before", "after")]
    + [(NoOptimizer, "passed")],
)
def test_a_wrapper_clips_skips_resumes_and_is_released(wrapper, when, tmp_path):
    def loop(run):
        model = mlp().to(run.device)
        inner = (sgd if when == "before" else adamw)(model.parameters())
        calls = []
        inner.register_step_post_hook(lambda *_: calls.append(1))
        optimizer = None if when == "after" else wrapper(inner)
        run.prepare(model, optimizer if when == "passed" else None)
        optimizer = optimizer or wrapper(inner)

        def step(factor=1.0):
            run.backward(loss_of(run, model) * factor)
            if not run.sharded:
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            if run.sharded or math.isfinite(factor):
                optimizer.step()
            optimizer.zero_grad()

        step(), step(math.inf), step()
        saved = copy.deepcopy(optimizer.state_dict())
        if run.sharded:
            zeroshard.save(tmp_path, model, optimizer)
            optimizer.state.clear()
            zeroshard.load(tmp_path, model, optimizer)
        step()
        optimizer.load_state_dict(saved)
        step()
        if run.sharded:
            zeroshard.release(model)
        assert type(optimizer) is wrapper
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        return optimizer.state_dict()["state"], len(calls)

    matches_oracle(loop, stage=3, max_grad_norm=0.3, loss_scale=1.0)


class Sharp(torch.optim.Optimizer):
    """Sharpness-aware: it has state of its own, shares its groups, and runs the closure at moved weights."""

    def __init__(self, params):
        super().__init__(params, {})
        self.inner = sgd(self.param_groups)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self, closure):
        params = self.param_groups[0]["params"]
        norm = torch.stack([param.grad.norm() for param in params]).norm()
        for param in params:
            self.state[param]["before"] = param.detach().clone()
            param.add_(param.grad * (0.05 / norm))
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for param in params:
            param.copy_(self.state[param]["before"])
        self.inner.step()


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_wrapper_with_state_of_its_own_and_a_closure(is_passed):
    def loop(run):
        model = mlp().to(run.device)
        optimizer = run.prepare(model, Sharp(model.parameters()) if is_passed else None)[1] or Sharp(model.parameters())
        for _ in range(3):
            run.backward(loss_of(run, model))
            optimizer.step(lambda: run.backward(loss_of(run, model)))
            optimizer.zero_grad()
        return optimizer.state_dict()["state"], optimizer.inner.state_dict()["state"]

    matches_oracle(loop, stage=3)
