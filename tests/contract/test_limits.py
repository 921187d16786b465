"""What cannot be done raises, and what is slow warns. Each says what to do instead."""

import warnings

import pytest
import torch
from support.compare import same_everywhere
from support.models import loss_of, mlp, prepared, train
from support.on_device import eye, ones
from support.oracle import ShardedRun
from support.paths import cpu_only
from torch import nn

import zeroshard

pytestmark = pytest.mark.ranks(2)


def added_layer(run, model, optimizer):
    model.append(nn.Linear(2, 2))
    loss_of(run, model).backward()


def every_layer_replaced(run, model, optimizer):
    model[0], model[2], model[3], model[4] = nn.Linear(5, 2), nn.Tanh(), nn.Tanh(), nn.Tanh()
    loss_of(run, model).backward()


def edited_local_gradient(run, model, optimizer):
    loss_of(run, model).backward()
    with model.no_sync():
        loss_of(run, model).backward()
    model[0].weight.grad.clamp_(-1, 1)


def differentiated_grad(run, model, optimizer):
    with warnings.catch_warnings(action="ignore"):
        loss_of(run, model).backward(create_graph=True)
    model[0].weight.grad.square().sum().backward()


def trained_within_gathered(run, model, optimizer):
    with zeroshard.gathered(model):
        loss_of(run, model).backward()


def released_within_gathered(run, model, optimizer):
    with zeroshard.gathered(model):
        zeroshard.release(model)


def graph_from_before_release(run, model, optimizer):
    loss = model[0].weight.sum()
    zeroshard.release(model)
    loss.backward()


def differing_rates(run, model, optimizer):
    optimizer.param_groups[0]["lr"] *= 1 + run.rank
    train(run, model, optimizer)


REFUSED = {
    added_layer: r"5\.weight joined the model after prepare",
    every_layer_replaced: r"0\.weight joined the model after prepare",
    edited_local_gradient: r"0\.weight\.grad .* outside no_sync",
    differentiated_grad: r"torch\.autograd\.grad",
    trained_within_gathered: "Train outside it",
    released_within_gathered: "Call it afterwards",
    graph_from_before_release: "Run forward again",
    differing_rates: "learning rates .* different values",
}
REFUSED_LINES = {
    "convert": (lambda run, model: model.half(), "`precision` option"),
    "resize": (lambda run, model: model[0].weight.data.resize_(3), r"0\.weight.* before prepare"),
    "resize by out": (lambda run, model: torch.mm(eye(2), eye(2), out=model[0].weight.data), "resize"),
    "rebind a view": (lambda run, model: setattr(model[0].weight.data[0], "data", ones(5)), "copy_"),
    "share": (lambda run, model: model.share_memory(), "Share a deepcopy"),
    "differing edits": (lambda run, model: model[0].weight.data.add_(run.randn(5)), "one seed"),
    "prepare twice": (lambda run, model: zeroshard.prepare(model), "already prepared"),
    "release a copy": (lambda run, model: zeroshard.release(mlp()), "is not prepared"),
    "scripted": (lambda run, model: zeroshard.prepare(torch.jit.script(nn.Linear(2, 2))), "TorchScript"),
    "lazy": (lambda run, model: zeroshard.prepare(nn.LazyLinear(2)), "Run one batch"),
}


@pytest.mark.parametrize("lines", REFUSED)
def test_refused_loops(lines):
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp())
    with pytest.raises(zeroshard.ZeroshardError, match=REFUSED[lines]):
        lines(run, model, optimizer)


def test_training_goes_on_unharmed_after_a_refused_line():
    def loop(run):
        model, optimizer = prepared(run, mlp())
        for line, message in REFUSED_LINES.values() if run.sharded and run.options["stage"] else ():
            with warnings.catch_warnings(action="ignore"), pytest.raises(zeroshard.ZeroshardError, match=message):
                line(ShardedRun(), model)
        return train(run, model, optimizer)

    same_everywhere(loop, [{"stage": 1}, {"stage": 3}])


@cpu_only("a tensor on a device has no array")
def test_an_array_of_a_weight_cannot_be_edited():
    model, _ = zeroshard.prepare(mlp())
    with pytest.raises(ValueError, match="read-only"):
        model[0].weight.detach().numpy()[0] = 1


def test_a_line_that_gathers_on_every_step_warns_once():
    def loss(run, model):
        return loss_of(run, model) + model[0].weight.abs().sum() + model[2].weight.norm()

    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp())
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", zeroshard.ZeroshardWarning)
        for _ in range(4):
            train(run, model, optimizer, steps=1)
            model[0].weight.data.mul_(0.99).norm(), model.state_dict(), model[0].weight[0, 0].item()
        assert not caught, caught[0]
        train(run, model, optimizer, loss, steps=5)
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (__file__, loss.__code__.co_firstlineno + 1)
    assert warning.category is zeroshard.ZeroshardWarning and "0.weight on every step" in str(warning.message)
