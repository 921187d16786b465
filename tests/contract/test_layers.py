"""Layers that do something unusual with their weights."""

import copy
import functools

import pytest
import torch
from support.compare import FP32, NARROW, same_everywhere
from support.models import LanguageModel, adamw, loss_of, mlp, prepared, sgd, train
from support.on_device import arange, eye, tensor
from support.oracle import matches_oracle
from support.paths import DEVICE, marked, not_simulated
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune

pytestmark = pytest.mark.ranks(2)

REPARAMETRIZED = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "hooked weight_norm": nn.utils.weight_norm,
    "hooked spectral_norm": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.4),
}


@pytest.mark.parametrize("kind", REPARAMETRIZED)
def test_reparametrized_weights(kind):
    def loop(run):
        model = mlp()
        REPARAMETRIZED[kind](model[0])
        model, optimizer = prepared(run, model)
        with parametrize.cached():
            losses = train(run, model, optimizer, steps=1)
        return losses, train(run, model, optimizer), model[0].weight.detach()

    same_everywhere(loop)


@pytest.mark.parametrize("kind", ["spectral_norm", "hooked spectral_norm", "pruned"])
def test_weights_reparametrized_after_prepare(kind):
    def loop(run):
        model, optimizer = prepared(run, mlp())
        REPARAMETRIZED[kind](model[0])
        losses = train(run, model, optimizer)
        if kind == "pruned":
            prune.remove(model[0], "weight")
        elif kind == "spectral_norm":
            parametrize.remove_parametrizations(model[0], "weight")
        return losses, train(run, model, optimizer)

    same_everywhere(loop)


class Around(nn.Module):
    """A layer between two linear ones, called as `call(layer, x)`."""

    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.first, self.layer, self.last, self.call = nn.Linear(5, 6), layer, nn.Linear(6, 2), call

    def forward(self, x):
        return self.last(self.call(self.layer, self.first(x)))


def recurrent(layer, x):
    layer.flatten_parameters()
    return layer(x[:, None])[0][:, 0]


def packed(layer, x):
    sequences = nn.utils.rnn.pack_sequence([x[:3], x[3:]])
    return layer(sequences)[0].data


def in_fp32(layer, x):
    with torch.autocast(DEVICE, enabled=False):
        x = x.float()
        return layer(x) + F.normalize(x) @ F.normalize(layer.weight).t() + x @ layer.weight.T


class Cube(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type=DEVICE)
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight**3

    @staticmethod
    @torch.amp.custom_bwd(device_type=DEVICE)
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ (weight**3).T, x.T @ grad * 3 * weight**2


LAYERS = {
    "lstm": lambda: (nn.LSTM(6, 3, 2, bidirectional=True), recurrent),
    "gru": lambda: (nn.GRU(6, 6), recurrent),
    "packed": lambda: (nn.LSTM(6, 8, proj_size=6), packed),
    "rnn of fp32 input": lambda: (nn.RNN(6, 6), lambda layer, x: recurrent(layer, x.float())),
    "lstm of fp32 input": lambda: (nn.LSTM(6, 6), lambda layer, x: recurrent(layer, x.float())),
    "cell": lambda: (nn.LSTMCell(6, 6), lambda layer, x: layer(x, layer(x.float()))[0]),
    "normed lstm": lambda: (parametrizations.weight_norm(nn.LSTM(6, 6), "weight_hh_l0"), recurrent),
    "attention": lambda: (nn.MultiheadAttention(6, 2), lambda layer, x: layer(x, x, x)[0]),
    "encoder": lambda: (nn.TransformerEncoderLayer(6, 2, 9, 0.0, batch_first=True), lambda f, x: f(x[None])[0]),
    "bilinear": lambda: (nn.Bilinear(6, 6, 6), lambda layer, x: layer(x, x.float())),
    "prelu": lambda: (nn.PReLU(6),),
    "batch norm": lambda: (nn.BatchNorm1d(6),),
    "2-d layer norm": lambda: (nn.LayerNorm((4, 6)),),
    "bag": lambda: (
        nn.EmbeddingBag(9, 6, mode="sum"),
        lambda f, x: f(arange(24).view(4, 6) % 9, None, x.float()),
    ),
    "sparse": lambda: (nn.Embedding(9, 6, sparse=True), lambda layer, x: x + layer(tensor([1, 1, 8, 0]))),
    "max_norm": lambda: (nn.Embedding(9, 6, max_norm=1.0), lambda layer, x: x + layer(tensor([1, 1, 8, 0]))),
    "autocast off": lambda: (nn.Linear(6, 6), in_fp32),
    "sparse product": lambda: (nn.Linear(6, 4), lambda f, x: x + torch.sparse.mm(eye(4).to_sparse(), f.weight)),
    "interpolated": lambda: (nn.Linear(6, 4), lambda f, x: torch.lerp(x.float(), f.weight, 0.3)),
    "function": lambda: (nn.Linear(6, 6), lambda layer, x: Cube.apply(x, layer.weight)),
    "forward itself": lambda: (nn.Linear(6, 6), lambda layer, x: layer.forward(x)),
    "by keyword": lambda: (nn.Linear(6, 6), lambda layer, x: F.linear(x, weight=layer.weight, bias=layer.bias)),
    "moved in forward": lambda: (nn.Linear(6, 6), lambda layer, x: layer.to(x.device).float()(x)),
    "vmap": lambda: (nn.Linear(6, 6), lambda layer, x: torch.vmap(layer)(x)),
    "jacobian": lambda: (nn.Linear(6, 6), lambda layer, x: torch.func.jvp(layer, (x,), (x,))[1]),
    "scripted activation": lambda: (torch.jit.script(nn.Tanh()),),
    "traced by fx": lambda: (torch.fx.symbolic_trace(nn.Sequential(nn.Linear(6, 6), nn.Tanh())),),
}


@pytest.mark.parametrize(
    "kind", marked(LAYERS, not_simulated("the simulator has no sparse tensors"), "sparse", "sparse product")
)
def test_layers(kind):
    def loop(run):
        model, optimizer = prepared(run, Around(*LAYERS[kind]()))
        losses = train(run, model, optimizer)
        with torch.no_grad():
            return losses, loss_of(run, model.eval()), loss_of(run, copy.deepcopy(model))

    same_everywhere(loop)


def test_func_grad_within_forward_below_stage_3():
    def slope(layer, x):
        return torch.func.grad(lambda x: layer(x).tanh().sum())(x)

    def loop(run):
        return train(run, *prepared(run, Around(nn.Linear(6, 6), slope)))

    matches_oracle(loop, stage=2)


def test_moving_a_layer_within_forward_keeps_the_masters_exact():
    def loop(run):
        model, _ = prepared(run, Around(*LAYERS["moved in forward"]()))
        loss_of(run, model)

    same_everywhere(loop, NARROW, narrow=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_other_dtypes(dtype, optimizer):
    def loss(run, model):
        return (model(run.randn(4, 5).to(dtype)) - 1).abs().square().mean()

    def loop(run):
        model = nn.Sequential(nn.Linear(5, 7, dtype=dtype), nn.Linear(7, 2, dtype=dtype))
        model.count = nn.Parameter(arange(3), requires_grad=False)
        model, stepper = prepared(run, model, optimizer)
        stepper.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_norm_(model.parameters(), 1.0), None][1])
        return train(run, model, stepper, loss), model[0].weight.conj().resolve_conj().detach().clone()

    same_everywhere(loop, FP32, tolerance={torch.float64: 1e-12, torch.complex64: 1e-5, torch.bfloat16: 0.02}[dtype])


@pytest.mark.parametrize("optimizer", [sgd, adamw, functools.partial(torch.optim.RMSprop, eps=0.1, foreach=True)])
@pytest.mark.parametrize("when", ["before", "after"])
def test_channels_last(optimizer, when):
    def loop(run):
        model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.GroupNorm(1, 5), nn.Conv2d(5, 2, 1))
        model.to(memory_format=torch.channels_last if when == "before" else torch.contiguous_format)
        model, stepper = prepared(run, model, optimizer)
        model.to(memory_format=torch.channels_last)
        losses = train(run, model, stepper, lambda run, model: model(run.randn(2, 3, 5, 5)).square().mean())
        return losses, model[0].weight.flatten().detach(), stepper.state_dict()["state"]

    same_everywhere(loop)


def test_weights_used_outside_the_model():
    def loss(run, model):
        hidden = model.hidden(run.tokens(29, 9))
        penalty = sum(p.norm() + p.square().sum() + p.abs().mean() for p in model.parameters())
        logits = F.linear(hidden, model.embed.weight) + hidden @ model.head.weight.T + model.head.weight[3].sum()
        return F.cross_entropy(logits, run.tokens(29, 9)) + 0.01 * penalty + model.embed.weight[run.rank].mean()

    same_everywhere(lambda run: train(run, *prepared(run, LanguageModel()), loss))


def test_a_module_that_returns_its_weight():
    class Table(nn.Embedding):
        def forward(self):
            return self.weight, self.weight[1:5]

    def loop(run):
        model = Around(Table(6, 6), lambda layer, x: x @ layer()[0] + layer()[1])
        return train(run, *prepared(run, model), lambda run, model: loss_of(run, model) + model.layer()[0].mean())

    same_everywhere(loop)


def test_the_users_forward_hooks_see_weights_and_activations():
    def loop(run):
        model, seen = mlp(), []
        model[0].register_forward_pre_hook(lambda layer, args: (args[0] * layer.weight.mean(),))
        model, optimizer = prepared(run, model)
        model[2].register_forward_hook(lambda layer, args, output: output + layer.weight.sum(1))
        model[2].register_full_backward_hook(lambda layer, _, grads: seen.append(grads[0].float().norm()))
        for _ in range(2):
            run.backward(loss_of(run, model))
            optimizer.step()
        return seen

    same_everywhere(loop)
