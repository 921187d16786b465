"""Any optimizer gives the oracle's result, and its state stays sharded."""

import copy
import functools
from unittest import mock

import pytest
import torch
from support.compare import FP32, same_everywhere
from support.models import adamw, loss_of, mlp, prepared, sgd, train
from support.on_device import ones, zeros
from support.oracle import ShardedRun
from support.paths import DEVICE
from torch import nn, optim

import zeroshard
from zeroshard.tensor.storage import ShardedStorage

pytestmark = pytest.mark.ranks(2)
SOME = [{"stage": 3}, {"stage": 1, "precision": "bf16"}]


class Lamb(optim.Optimizer):
    def __init__(self, params, lr=0.02):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                state, grad = self.state[p], p.grad.data
                if not state:
                    state["mean"], state["square"] = torch.zeros_like(p.data), zeros(p.shape)
                state["mean"].mul_(0.9).add_(grad, alpha=0.1)
                state["square"] = 0.99 * state["square"] + 0.01 * grad * grad
                update = state["mean"] / (state["square"].sqrt() + 0.03) + 0.01 * p.data
                size, stride = p.data.pow(2).sum().sqrt().clamp(0, 10), update.norm()
                p.data.add_(update, alpha=-group["lr"] * (size / stride if size > 0 and stride > 0 else 1))


class Centred(optim.Optimizer):
    """Subtracts each row's mean, keeps its state in a list, and rebinds the weights."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            grad = p.grad - p.grad.mean(-1, keepdim=True)
            history = self.state[p].setdefault("history", [p.new_zeros(p.shape)])
            history[0] = torch.where(grad * history[0] > 0, grad + history[0], grad)
            p.data = p.data - 0.05 * history[0].view(-1).view_as(p)


class Lookahead(optim.Optimizer):
    def __init__(self, params):
        self.inner, self.count = adamw(params), 0
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.count += 1
        for p in self.param_groups[0]["params"]:
            slow = self.state[p].setdefault("slow", p.detach().clone())
            if self.count % 2 == 0:
                p.data.copy_(slow.add_(p.data - slow, alpha=0.5))
        return loss


class Warmed(optim.AdamW):
    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 2
        return super().step(closure)


def stock(cls, **settings):
    return functools.partial(cls, **settings)


STOCK = {
    "SGD": stock(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "Adam": stock(optim.Adam, lr=0.01, eps=0.03, weight_decay=0.1, amsgrad=True),
    "AdamW": stock(optim.AdamW, lr=torch.tensor(0.01), eps=0.03, maximize=True),
    "Adagrad": stock(optim.Adagrad, lr=0.05, initial_accumulator_value=0.1),
    "Adadelta": stock(optim.Adadelta, eps=1e-4),
    "Adamax": stock(optim.Adamax, lr=0.01, eps=0.03),
    "ASGD": stock(optim.ASGD, t0=1),
    "NAdam": stock(optim.NAdam, lr=0.01, eps=0.03),
    "RAdam": stock(optim.RAdam, lr=0.03),
    "RMSprop": stock(optim.RMSprop, eps=0.1, centered=True, momentum=0.5),
    "Rprop": stock(optim.Rprop, lr=1e-3),
    "Adafactor": stock(optim.Adafactor, eps=(0.01, 0.001)),
}
OPTIMIZERS = (
    STOCK
    | {f"foreach {name}": stock(make, foreach=True) for name, make in STOCK.items() if name != "AdamW"}
    | {f"fused {name}": stock(STOCK[name], fused=True) for name in ("SGD", "Adam", "AdamW", "Adagrad")}
    | {"Muon": lambda params: optim.Muon([p for p in params if p.ndim == 2], lr=0.01)}
    | {"HybridAdam": stock(zeroshard.HybridAdam, lr=0.01, eps=0.03), "subclass": stock(Warmed, eps=0.03)}
    | {"Lamb": Lamb, "centred": Centred, "Lookahead": Lookahead}
)


def assert_sharded(run, model, *optimizers):
    optimizers += tuple(each.inner for each in optimizers if hasattr(each, "inner"))
    if run.sharded and run.options["stage"]:
        states = torch.utils._pytree.tree_leaves([dict(enumerate(each.state.values())) for each in optimizers])
        whole = sum(value.nbytes for value in states if torch.is_tensor(value))
        small = sum(value.nbytes for value in states if torch.is_tensor(value) and value.numel() < 17 * 5)
        assert zeroshard.memory_report(model).bytes["optimizer"]["device"] <= small + 0.6 * (whole - small)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    def loop(run):
        model, optimizer = prepared(run, mlp(), OPTIMIZERS[name])
        train(run, model, optimizer, steps=2)
        assert_sharded(run, model, optimizer)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert_sharded(run, model, optimizer)
        return train(run, model, optimizer, steps=1)

    narrow = name in ("SGD", "foreach Adam", "fused SGD", "HybridAdam", "Adafactor", "Lamb", "Lookahead")
    same_everywhere(loop, SOME if narrow else SOME[:1], tolerance=2e-4 if name == "Muon" else 1e-5)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop", "foreach NAdam", "Lookahead"])
def test_elementwise_optimizers_gather_nothing(name):
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp(), OPTIMIZERS[name])
    for _ in range(2):
        run.backward(loss_of(run, model))
        with mock.patch.object(ShardedStorage, "gather", side_effect=AssertionError("gathered")):
            model[0].weight.grad.mul_(2).add_(model[0].weight.data, alpha=0.1).clamp_(-1, 1)
            optimizer.step()


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Lamb", "Lookahead"])
def test_built_after_prepare(name):
    def loop(run):
        model, _ = run.prepare(mlp())
        optimizer = OPTIMIZERS[name](model.parameters())
        schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(2):
            train(run, model, optimizer, steps=1)
            schedule.step()
        assert_sharded(run, model, optimizer)

    same_everywhere(loop, SOME)


def test_prepared_in_mid_training():
    def loop(run):
        model = mlp().to(DEVICE)
        optimizer = adamw(model.parameters())
        model(ones(2, 5)).sum().backward()
        optimizer.step()
        model, optimizer = run.prepare(model, optimizer)
        assert_sharded(run, model, optimizer)
        return train(run, model, optimizer)

    same_everywhere(loop, SOME)


def test_groups_added_later_and_two_optimizers():
    def loop(run):
        model = mlp()
        model, first = run.prepare(model, adamw(model[0].named_parameters()))
        second = sgd(model[4].parameters())
        schedule = optim.lr_scheduler.OneCycleLR(second, 0.1, total_steps=5)
        for step in range(3):
            if step == 1:
                first.add_param_group({"params": list(model[2].named_parameters()), "lr": 0.005})
            run.backward(loss_of(run, model))
            first.step(), second.step(), schedule.step()
            model.zero_grad()
        assert_sharded(run, model, first, second)

    same_everywhere(loop, SOME)


class Sam(optim.Optimizer):
    """Sharpness-aware: climb, take the gradient there, come back, and step."""

    def __init__(self, params):
        super().__init__(params, {})
        self.inner = sgd(self.param_groups)

    @torch.no_grad()
    def climb(self):
        params = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in params]).norm()
        for p in params:
            self.state[p]["before"] = p.data.clone()
            p.add_(p.grad * (0.05 / norm).to(p))
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p].pop("before")
        self.inner.step()

    def step(self, closure):
        self.climb()
        with torch.enable_grad():
            closure()
        self.descend()


@pytest.mark.parametrize("way", ["closure", "two calls"])
def test_sam(way):
    def loop(run):
        model, optimizer = prepared(run, mlp(), Sam)
        for _ in range(2):
            optimizer.zero_grad()
            run.backward(loss_of(run, model))
            if way == "closure":
                optimizer.step(lambda: run.backward(loss_of(run, model)))
            else:
                optimizer.climb()
                run.backward(loss_of(run, model))
                optimizer.descend()
        assert_sharded(run, model, optimizer)

    same_everywhere(loop, SOME)


CLOSED = {
    "LBFGS": stock(optim.LBFGS, lr=0.2, max_iter=3),
    "line search": stock(optim.LBFGS, max_iter=2, line_search_fn="strong_wolfe"),
    **{name: OPTIMIZERS[name] for name in ("SGD", "HybridAdam", "subclass", "Lookahead")},
}


@pytest.mark.parametrize("name", CLOSED)
def test_closures(name):
    def loop(run):
        model, optimizer = prepared(run, mlp(), CLOSED[name])
        x, y = run.randn(8, 5), run.randn(8, 2)

        def closure():
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            run.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 10.0)
            torch.distributed.all_reduce(loss := loss.detach() / run.size)
            return loss

        return [optimizer.step(closure), optimizer.step(closure=closure)]

    same_everywhere(loop, FP32, tolerance=1e-4)


def test_state_is_read_edited_and_reset():
    def loop(run):
        model, optimizer = prepared(run, mlp(), adamw)
        train(run, model, optimizer, steps=1)
        first, second = (optimizer.state[model[index].weight] for index in (0, 2))
        seen = first["exp_avg"].abs().mean() if run.rank == 2 else None
        first["exp_avg"][3:9] = 0
        second["exp_avg_sq"] = second["exp_avg_sq"] * 4
        del optimizer.state[model[4].weight]
        for state in optimizer.state.values():
            state.update({key: value.to(DEVICE) for key, value in state.items()})
        train(run, model, optimizer, steps=2)
        assert_sharded(run, model, optimizer)
        return seen

    same_everywhere(loop, SOME)


@pytest.mark.parametrize("make", [sgd, adamw])
def test_a_parameter_outside_the_model_is_refused_until_it_is_prepared(make):
    def loop(run):
        model, extra = mlp(), nn.ParameterList([ones(())])
        model, optimizer = prepared(run, model, make)
        optimizer.add_param_group({"params": extra.parameters()})
        if run.sharded:
            with pytest.raises(zeroshard.ZeroshardError, match=r"Group 1 .* prepare\(\) that too"):
                optimizer.step()
        run.prepare(extra)
        return train(run, model, optimizer, lambda run, model: loss_of(run, model) * extra[0])

    same_everywhere(loop, FP32)
