"""Whatever autograd is asked to do, the gradients are the oracle's."""

import collections
import contextlib
import dataclasses
import types

import pytest
import torch
from support.compare import FP32, same_everywhere
from support.models import loss_of, mlp, prepared, train
from support.on_device import eye, ones
from support.paths import DEVICE
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

pytestmark = pytest.mark.ranks(2)


def retained(run, model):
    output = model(run.randn(4, 5))
    run.backward(output.square().mean(), retain_graph=True)
    return output.mean()


def out_of_order(run, model):
    first, _, third = (loss_of(run, model) for _ in range(3))
    run.backward(third)
    return first


def input_penalty(run, model):
    x = run.randn(4, 5).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().mean()


def gradient_penalty(run, model):
    loss = loss_of(run, model)
    grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + 0.02 * sum(grad.square().sum() for grad in grads)


def meta_learning(run, model):
    params = dict(model.named_parameters())
    grads = torch.autograd.grad(loss_of(run, model), list(params.values()), create_graph=True)
    adapted = {name: param - 0.05 * grad for (name, param), grad in zip(params.items(), grads, strict=True)}
    return torch.func.functional_call(model, adapted, run.randn(4, 5)).square().mean()


def per_sample_gradients(run, model):
    params = {name: param.detach() for name, param in model.named_parameters()}
    grad = torch.func.grad(lambda params, x: torch.func.functional_call(model, params, x).square().sum())
    grads = torch.vmap(grad, (None, 0))(params, run.randn(3, 5))
    return loss_of(run, model) * grads["0.weight"].float().norm().clamp(max=20) / 10


def gradients_assigned(run, model):
    params = list(model.parameters())
    for param, grad in zip(params, torch.autograd.grad(loss_of(run, model), params), strict=True):
        assert grad.dtype == param.dtype
        param.grad = grad
    return loss_of(run, model)


def only_some_inputs(run, model):
    run.backward(loss_of(run, model), inputs=[model[0].weight, model[4].bias])
    assert model[2].weight.grad is None
    return loss_of(run, model)


def side_loss(run, model):
    taps = []
    with model[2].register_forward_hook(lambda layer, args, output: taps.append(output)):
        model(run.randn(4, 5))
    return taps[0].float().square().mean()


def adversarial_input(run, model):
    x = run.randn(4, 5).requires_grad_()
    run.backward(model(x).square().mean())
    model.zero_grad()
    return model(x.detach() + x.grad).square().mean()


def cut_graph(run, model):
    hidden = model[:2](run.randn(4, 5))
    detached = hidden.detach().requires_grad_()
    run.backward(model[2:](detached).square().mean())
    return (hidden * detached.grad).sum()


def saved_elsewhere(run, model):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        return loss_of(run, model)


def edit_then_restore(run, model):
    run.backward(loss_of(run, model))
    weight = model[0].weight
    backup = weight.data.clone()
    weight.data.add_(0.3 * weight.grad / weight.grad.norm())
    run.backward(loss_of(run, model))
    weight.data = backup
    return loss_of(run, model)


def edit_through_data_before_backward(run, model):
    loss = loss_of(run, model)
    model[2].weight.data.mul_(0.5)
    return loss


def evaluation_before_backward(run, model):
    loss = loss_of(run, model)
    with torch.no_grad():
        model(run.randn(2, 5))
    return loss


def frozen_for_one_pass(run, model):
    model[2].requires_grad_(False)
    loss = loss_of(run, model)
    model[2].requires_grad_(True)
    return loss


def users_autocast(run, model):
    with torch.autocast(DEVICE, torch.bfloat16):
        return loss_of(run, model).float()


def anomaly_mode(run, model):
    with torch.autograd.set_detect_anomaly(True):
        run.backward(loss_of(run, model))
    return loss_of(run, model)


def jacobians(run, model):
    slope = torch.autograd.functional.jacobian(model, run.randn(5), create_graph=True, vectorize=True)
    return slope.square().mean() + torch.func.jacrev(model)(run.randn(5)).square().mean()


def whole_model_checkpointed(run, model):
    x = run.randn(4, 5).requires_grad_()
    outputs = [checkpoint(model, x, use_reentrant=True), checkpoint_sequential(model, 2, x, use_reentrant=False)]
    return sum(output.square().mean() for output in outputs)


def checkpointed_penalty(run, model):
    x = run.randn(4, 5).requires_grad_()
    output = checkpoint(lambda x: model(x) + F.linear(x, model[0].weight)[:, :2], x, use_reentrant=False)
    return output.square().mean()


IDIOMS = [
    *(retained, out_of_order, input_penalty, gradient_penalty, meta_learning, per_sample_gradients),
    *(gradients_assigned, only_some_inputs, side_loss, adversarial_input, cut_graph, saved_elsewhere),
    *(edit_then_restore, edit_through_data_before_backward, evaluation_before_backward, frozen_for_one_pass),
    *(users_autocast, anomaly_mode, whole_model_checkpointed, checkpointed_penalty),
]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_idioms(idiom):
    same_everywhere(lambda run: train(run, *prepared(run, mlp()), idiom, steps=2))


def test_jacobians():
    def loop(run):
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))
        return train(run, *prepared(run, model), jacobians, steps=2)

    same_everywhere(loop)


Pair = collections.namedtuple("Pair", "value extra")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor


class Stamped(tuple):
    def __new__(cls, value, stamp):
        return super().__new__(cls, (value, stamp))


CONTAINERS = {
    "nested": (lambda y: {"a": [Pair(y, None)]}, lambda out: out["a"][0].value),
    "dataclass": (Frozen, lambda out: out.value),
    "object": (lambda y: types.SimpleNamespace(value=y), lambda out: out.value),
    "user dict": (lambda y: collections.UserDict(value=y), lambda out: out["value"]),
    "default dict": (lambda y: collections.defaultdict(list, value=y), lambda out: out["value"]),
    "tuple subclass": (lambda y: Stamped(y, 3), lambda out: out[0]),
    "torch's tuples": (lambda y: y[None].max(0), lambda out: out.values),
    "closure": (lambda y: lambda: y, lambda out: out()),
    "distribution": (lambda y: torch.distributions.Normal(y, 1.0), lambda out: out.mean),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_outputs_inside_any_object(kind):
    wrap, unwrap = CONTAINERS[kind]

    class Wrapped(nn.Sequential):
        def forward(self, x):
            return wrap(super().forward(x))

    def loss(run, model):
        output = unwrap(model(run.randn(4, 5)))
        assert output.dtype == torch.float32 or kind in ("closure", "distribution")  # no way into those is known
        return F.mse_loss(output.float(), run.randn(4, 2))

    same_everywhere(lambda run: train(run, *prepared(run, Wrapped(*mlp())), loss, steps=2))


def test_layers_frozen_and_unfrozen_later():
    def loop(run):
        model = mlp()
        model[0].requires_grad_(False)
        model, optimizer = prepared(run, model)
        for frozen in (0, 2, 4, 3):
            model.requires_grad_(True)[frozen].requires_grad_(False)
            train(run, model, optimizer, steps=2)

    same_everywhere(loop)


def test_hooks_on_parameters():
    def loop(run):
        model, calls = mlp(), []
        model[0].weight.register_hook(lambda grad: grad * 0.5)
        model, optimizer = prepared(run, model)
        handle = model[2].weight.register_hook(lambda grad: grad @ eye(17).flip(0))
        model[4].bias.register_post_accumulate_grad_hook(lambda param: calls.append(param.grad.shape))
        model[4].weight.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
        train(run, model, optimizer, steps=2)
        handle.remove()
        return calls, train(run, model, optimizer, steps=1)

    same_everywhere(loop)


def test_an_optimizer_that_steps_within_backward():
    def loop(run):
        model, _ = run.prepare(mlp())
        optimizers = {param: torch.optim.SGD([param], lr=0.05, momentum=0.5) for param in model.parameters()}

        def step(param):
            optimizers[param].step()
            optimizers[param].zero_grad()

        for param in optimizers if run.sharded else ():
            param.register_post_accumulate_grad_hook(step)
        for _ in range(2):
            run.backward(loss_of(run, model))
            for param in () if run.sharded else optimizers:
                step(param)

    same_everywhere(loop)


class Trap(nn.Module):
    error, when = None, None

    def forward(self, x):
        if self.when == "forward":
            self.spring()
        if self.when == "backward":
            x.register_hook(self.spring)
        return x

    def spring(self, *_):
        raise self.error("sprung")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_training_goes_on_after_an_error(error, when):
    def loop(run):
        trap = Trap()
        model, optimizer = prepared(run, nn.Sequential(nn.Linear(5, 5), nn.Sequential(nn.Linear(5, 5), trap), mlp()))
        for _ in range(2):
            trap.error, trap.when = error, when
            with pytest.raises(error):
                loss_of(run, model).backward()
            trap.when = None
            optimizer.zero_grad()
            losses = train(run, model, optimizer, steps=2)
        assert not torch.is_autocast_enabled(DEVICE)
        return losses, isinstance(model[1][0].weight, nn.Parameter), model[0].weight.dtype.itemsize

    same_everywhere(loop)


def test_one_rank_retries_a_forward_pass_that_raised():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        with pytest.raises(RuntimeError, match="shapes") if run.rank else contextlib.nullcontext():
            model(ones(4, 5 + run.rank))
        return train(run, model, optimizer)

    same_everywhere(loop)


@pytest.mark.parametrize("change", ["step", "edit"])
def test_a_weight_changed_between_forward_and_backward_raises_as_in_torch(change):
    def loop(run):
        model, optimizer = prepared(run, mlp())
        run.backward(loss_of(run, model))
        stale = loss_of(run, model)
        with torch.no_grad():
            optimizer.step() if change == "step" else model[4].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        optimizer.zero_grad()
        return train(run, model, optimizer)

    same_everywhere(loop)


def test_torchs_own_autocast_and_scaler():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        scaler, norms = torch.amp.GradScaler(DEVICE, init_scale=2.0**19, growth_interval=2), []
        for _ in range(7):
            with torch.autocast(DEVICE, torch.float16):
                loss = loss_of(run, model)
            run.backward(scaler.scale(loss))
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).nan_to_num(0, 0))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return norms, scaler.get_scale()

    same_everywhere(loop, FP32, tolerance=2e-3)
