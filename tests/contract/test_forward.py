"""Whatever forward does with its views of the weights, its own or not, has the effect that it has unsharded."""

import copy
from unittest import mock

import pytest
import torch
from support.compare import FP32, same_everywhere
from support.models import adamw, loss_of, mlp, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import cpu_only
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import zeroshard
from zeroshard.engine.engine import engine_of
from zeroshard.layout import splits

pytestmark = pytest.mark.ranks(2)


class Around(nn.Module):
    def __init__(self, idiom):
        super().__init__()
        self.inner, self.idiom = mlp(), idiom
        self.inner[2].bias.requires_grad_(False)

    def forward(self, x):
        return self.idiom(self.inner, x)


def replaced_for_one_call(inner, x):
    halved = {name: param / 2 for name, param in inner.named_parameters()}
    return inner(x) + torch.func.functional_call(inner, halved, x) * inner(x)


def replaced_by_hand(inner, x):
    before, weight = inner(x), inner[0]._parameters["weight"]
    inner[0]._parameters["weight"] = weight * 3
    after = inner(x)
    inner[0]._parameters["weight"] = weight
    return before + after


def unfrozen_halfway(inner, x):
    first = inner(x)
    inner.requires_grad_(True)
    return first * inner(x)


def frozen_halfway(inner, x):
    first = inner(x)
    for param in inner[0].parameters():
        param.requires_grad = False
    second = inner(x)
    inner[0].requires_grad_(True)
    return first * second


def edited_long_after_its_unit_ran(inner, x):
    with torch.no_grad():
        hidden, weight, row = inner[0](x), inner[0].weight, inner[0].weight[1]
        inner[1:](hidden)
        weight.mul_(0.9), row.zero_()
    return inner(x)


def copied(inner, x):
    output, twin = inner(x), copy.deepcopy(inner)
    assert twin[4].weight is twin[4]._parameters["weight"] and type(twin[4]._parameters) is dict
    return output + twin(x).detach()


def hooked(inner, x):
    output = inner(x)
    if not hasattr(inner, "handle"):
        inner.handle = inner[4].weight.register_hook(lambda grad: 3 * grad)
    return output


def edited_through_parameters(inner, x):
    with torch.no_grad():
        before = inner(x)
        inner[4].bias.add_(0.1)
        for param in inner.parameters():
            param.mul_(0.9)
    return before * inner(x)


def read_within_gathered(inner, x):
    with torch.no_grad(), zeroshard.gathered(inner[0]):
        plain = inner(x)
    return plain * inner(x)


IDIOMS = [
    *(replaced_for_one_call, replaced_by_hand, unfrozen_halfway, frozen_halfway),
    *(edited_long_after_its_unit_ran, edited_through_parameters, read_within_gathered, copied, hooked),
]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_within_forward(idiom):
    settings = [*FP32, {"stage": 3, "units": None}, {"stage": 3, "precision": "bf16"}]
    same_everywhere(lambda run: train(run, *prepared(run, Around(idiom))), settings)


def test_whole_steps_within_forward():
    def loop(run):
        def steps(inner, x):
            return train(run, inner, optimizer)

        model, optimizer = prepared(run, Around(steps), adamw)
        return model(None)

    same_everywhere(loop, [*FP32, {"stage": 3, "units": None}, {"stage": 2, "precision": "bf16"}])


def test_reentrant_checkpoints_that_share_a_bucket_send_it_once():
    def idiom(inner, x):
        for layer in inner:
            x = checkpoint(layer, x.requires_grad_(), use_reentrant=True)
        return x

    run = ShardedRun(stage=2, units=None)
    with mock.patch.object(splits, "by_blocks", splits.search):  # one bucket, on a device too
        model, _ = prepared(run, Around(idiom))
    p2p = engine_of(model, "").context.transport.connection.p2p
    before = p2p.messages
    run.backward(loss_of(run, model))
    assert p2p.messages - before == 1


class Lookup(nn.Module):
    """Its table is large enough for the gradient to be kept as rows."""

    def __init__(self, tied=False, **options):
        super().__init__()
        self.table, self.head, self.tied = nn.Embedding(30_011, 37, **options), nn.Linear(37, 1), tied

    def forward(self, tokens):
        hidden = self.table(tokens) * self.table(tokens.flip(0)).tanh()
        return self.head(hidden) + (F.linear(hidden, self.table.weight[::5000]).mean() if self.tied else 0)


def lookup_loss(run, model):
    return model(torch.cat([run.tokens(30_011, 40), run.tokens(3, 9), 15_005 + run.tokens(2, 3)])).square().mean()


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"tied": True}, {"scale_grad_by_freq": True}], ids=str)
def test_a_large_embedding(options):
    def loop(run):
        model, optimizer = prepared(run, Lookup(**options), lambda params: sgd(params, lr=0.3))
        weight = model.table.weight
        seen = [
            train(run, model, optimizer, lookup_loss, steps=1),
            torch.autograd.grad(lookup_loss(run, model), weight),
        ]
        with model.no_sync():
            lookup_loss(run, model).backward(), lookup_loss(run, model).backward()
        (slope,) = torch.autograd.grad(lookup_loss(run, model), weight, create_graph=True)
        run.backward(slope.square().sum() + lookup_loss(run, model))
        with weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01)):
            seen.append(train(run, model, optimizer, lookup_loss, steps=1))
        assert not model.table.sparse
        return seen

    same_everywhere(loop, [FP32[0], {"stage": 0}, {"stage": 3, "precision": "bf16"}], narrow=0.08)


@cpu_only("only on the CPU is it kept as rows")
@pytest.mark.ranks(3)
def test_a_large_embeddings_gradient_is_never_whole():
    def loop(run):
        model, optimizer = prepared(run, Lookup(), adamw)
        loss = lookup_loss(run, model)
        with torch.profiler.profile(profile_memory=True) as trace:
            run.backward(loss)
        largest = max(event.self_cpu_memory_usage for event in trace.events())  # of one operation
        assert (largest < model.table.weight.nbytes / 2) == run.sharded
        return train(run, model, optimizer, lookup_loss, steps=2)

    matches_oracle(loop, stage=3)


def test_units_and_messages_have_names_in_a_profile():
    run = ShardedRun()
    with torch.profiler.profile() as trace:
        for stage in (2, 3):
            train(run, *prepared(run, mlp(), adamw, stage=stage), steps=2)
    names = {event.name for event in trace.events()}
    kinds = ("gather", "reduce", "share", "wait")
    assert {"zeroshard unit 2", *(f"zeroshard {kind} 2.weight" for kind in kinds)} <= names
    assert names.isdisjoint({"gloo:send", "gloo:recv"}), (
        "one that ended later would write to the profiler's freed memory"
    )


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"compact_state": True}], ids=str)
@pytest.mark.parametrize("shard_size", [1, 2])
def test_a_part_that_ran_in_inference_mode_trains_afterwards(options, shard_size):
    """Its bucket is still unsharded when training begins, so its buffer must be an ordinary tensor."""

    def loop(run):
        model, _ = prepared(run, mlp(), adamw)
        with torch.inference_mode():
            model[2](run.randn(3, 17))
        loss = model[2:](run.randn(3, 17).requires_grad_()).square().mean()
        run.backward(loss)
        return loss, model[2].weight.grad

    matches_oracle(loop, 0.03, stage=3, shard_size=shard_size, **options)
