"""`recompute` saves activations and changes no result."""

import collections
import copy
import dataclasses
import gc
import itertools
import random
import types
import weakref

import numpy as np
import pytest
import torch
from support.models import Block, LanguageModel, adamw, prepared, sgd, train
from support.oracle import ShardedRun, matches_oracle
from torch import nn

import zeroshard


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("recompute", [True, "offload"])
def test_dropout_replays_and_statistics_count_once(stage, recompute):
    def loop(run):
        lasts = nn.Tanh(), nn.RReLU()
        blocks = [nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), last) for last in lasts]
        return train(run, *prepared(run, nn.Sequential(*blocks, nn.utils.spectral_norm(nn.Linear(5, 2)))))

    matches_oracle(loop, stage=stage, recompute=recompute, units=None)


@pytest.mark.ranks(2)
def test_a_cache_that_a_block_fills_is_filled_once():
    class Cached(nn.Linear):
        def forward(self, x, *, cache):
            cache.append(super().forward(x))
            return torch.stack(cache).square().mean(0)

    class Model(nn.ModuleList):
        def forward(self, x):
            cache = []
            for block in self:
                x = block(x, cache=cache)
            return x[:, :2]

    matches_oracle(lambda run: train(run, *prepared(run, Model([Cached(5, 5), Cached(5, 5)]))), stage=3, recompute=True)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("units", [None, [Block]], ids=str)
def test_only_each_blocks_input_is_kept(units):
    run, saved = ShardedRun(recompute=True, units=units), []
    model, _ = prepared(run, LanguageModel(width=7))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(tuple(t.shape)) or t, lambda t: t):
        model.hidden(run.tokens(9, 11))
    assert [shape for shape in saved if len(shape) == 2] == [(11, 7)] * 3
    plain = copy.deepcopy(model)
    zeroshard.release(model)
    tokens = run.tokens(9, 11)
    torch.testing.assert_close(plain(tokens), model(tokens))


class Stateful(nn.Linear):
    """Its input is multiplied by `factor(self, x)`."""

    def __init__(self, factor):
        super().__init__(5, 5)
        self.factor = factor

    def forward(self, x):
        return torch.tanh(super().forward(x * self.factor(self, x))) * self.factor(self, x)


def stack_of(factor, device, **attributes):
    blocks = [Stateful(factor).to(device) for _ in range(2)]
    for block in blocks:
        for name, make in attributes.items():
            setattr(block, name, make(device))
    return nn.Sequential(*blocks, nn.Linear(5, 2))


def two_passes(run, model):
    return model(run.randn(4, 5)).square().mean() + model(run.randn(3, 5)).mean()


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0


def count_in_containers(block, x):
    tally = block.state["tallies"][0]
    tally.count += 1
    block.state["space"].recent.append(tally.count)
    block.state["array"][0] += 0.1
    block.calls = getattr(block, "calls", 0) + 1
    return (tally.count + sum(block.state["space"].recent) + block.calls) / 30 + float(block.state["array"][0])


def containers(device):
    space = types.SimpleNamespace(recent=collections.deque(maxlen=2))
    return {"tallies": (Tally(),), "space": space, "array": np.zeros(1)}


def replace_a_tensor(block, x):
    block.state = 0.5 * block.state + x.detach().mean(0)
    return block.state


def edit_a_tensor(block, x):
    block.state.add_(x.detach().mean())
    return block.state[0, :5].clone()


def edit_through_data(block, x):
    block.state.data.add_(x.detach().mean())
    return block.state[0, :5].clone()


def edit_through_a_view(block, x):
    block.state[1].add_(0.1)
    return block.state[0][:5].clone()


STATES = {
    "python": (lambda block, x: random.uniform(0.5, 1.5), lambda device: None),
    "numpy": (lambda block, x: np.random.uniform(0.5, 1.5), lambda device: None),
    "Random": (lambda block, x: block.state() + random.random(), lambda device: random.Random(1).random),
    "default_rng": (lambda block, x: block.state.uniform(0.5, 1.5), lambda device: np.random.default_rng(1)),
    "Generator": (
        lambda block, x: torch.rand(5, generator=block.state).to(x.device),
        lambda device: torch.Generator().manual_seed(1),
    ),
    "containers": (count_in_containers, containers),
    "replaced": (replace_a_tensor, lambda device: torch.ones(5, device=device)),
    "edited": (edit_a_tensor, lambda device: torch.ones(1, 5, device=device)),
    "large": (edit_a_tensor, lambda device: nn.Buffer(torch.ones(300, 300, device=device))),
    "large through data": (edit_through_data, lambda device: nn.Buffer(torch.ones(300, 300, device=device))),
    "views": (edit_through_a_view, lambda device: (whole := torch.ones(9, device=device), whole[:3])),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", STATES)
def test_a_replay_finds_the_state_of_its_first_run_and_leaves_none_changed(kind):
    factor, state = STATES[kind]

    def loop(run):
        random.seed(0), np.random.seed(0)
        model, optimizer = prepared(run, stack_of(factor, run.device, state=state), sgd if len(kind) % 2 else adamw)
        return train(run, model, optimizer, two_passes), random.random(), np.random.rand(), torch.rand(1)

    matches_oracle(loop, stage=3, recompute="offload", units=None)


@pytest.mark.ranks(1)
def test_what_the_script_changes_before_backward_does_not_reach_the_replay():
    def factor(block, x):
        return block.temperature * block.table[0, :5].clone() * nn.functional.dropout(x, 0.5, block.training)

    def loop(run):
        attributes = {"temperature": lambda _: 1.0, "table": lambda device: torch.ones(300, 300, device=device)}
        model, optimizer = prepared(run, stack_of(factor, run.device, **attributes))
        seen = []

        def loss(run, model):
            with model.train()[0].register_forward_hook(lambda *_: None):
                value = two_passes(run, model)
            for block in model.eval()[:2]:
                block.temperature *= 0.8
                block.table.mul_(1.2)
            return value

        model[0].inner = nn.Identity()
        model[0].inner.register_forward_hook(lambda module, args, output: seen.append(output.detach().sum()))
        model[0].factor = lambda block, x: block.inner(factor(block, x))
        return train(run, model, optimizer, loss), seen

    matches_oracle(loop, stage=2, recompute=True, units=None)


CALLS = 0


def count_a_call():
    global CALLS
    CALLS += 1
    return CALLS


@pytest.mark.ranks(1)
def test_closures_and_globals_of_a_blocks_code_change_once():
    def loop(run):
        first, generator, extra = count_a_call(), random.Random(0), []

        class Drawing(nn.Linear):
            def draw(self):
                return generator.uniform(0.5, 1.5) + 0.1 * (count_a_call() - first)

            def forward(self, x):
                factor = self.draw()
                hidden = super().forward(x)
                extra.append(hidden.square().mean())
                return hidden.tanh() * factor

        def loss(run, model):
            value = two_passes(run, model) + sum(extra)
            extra.clear()
            return value

        losses = train(run, *prepared(run, nn.Sequential(Drawing(5, 5), Drawing(5, 5))), loss)
        return losses, count_a_call() - first, generator.random()

    matches_oracle(loop, stage=3, recompute=True, units=None)


def edit_a_weight(block, x):
    block.bias.data.add_(0.1)
    return 1.0


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*keeps its activations")
@pytest.mark.parametrize("factor", [edit_a_weight, lambda block, x: next(block.state)], ids=["weight", "iterator"])
def test_a_call_that_cannot_be_replayed_keeps_its_activations(factor):
    def loop(run):
        model = stack_of(factor, run.device, state=lambda _: itertools.cycle([0.5, 1.0, 1.5]))
        return train(run, *prepared(run, model))

    matches_oracle(loop, stage=3, recompute=True, units=None)


class Outside:
    generator = torch.Generator()
    noise = 0.0


@pytest.mark.ranks(1)
def test_a_replay_that_differs_is_refused_and_rounding_is_not():
    class Noisy(nn.Linear):
        def forward(self, x):
            noise = torch.rand(x.shape, generator=Outside.generator).to(x.device)
            return super().forward(x).tanh() * (1 + Outside.noise * noise)

    run = ShardedRun(recompute=True, units=None)
    model, _ = prepared(run, nn.Sequential(Noisy(5, 5), Noisy(5, 5)))
    Outside.noise = 1e-6
    model(run.randn(4, 5)).sum().backward()
    Outside.noise = 0.5
    with pytest.raises(zeroshard.ZeroshardError, match="When 1 was recomputed it gave other values"):
        model(run.randn(4, 5)).sum().backward()


@pytest.mark.ranks(1)
def test_a_weight_that_is_edited_before_backward_is_refused():
    run = ShardedRun(recompute=True, units=None)
    model, _ = prepared(run, LanguageModel())
    loss = model(run.tokens(9, 11)).sum()
    with torch.no_grad():
        model.blocks[1].up.bias.add_(1e-7)
    with pytest.raises(zeroshard.ZeroshardError, match=r"blocks\.1 has been modified"):
        loss.backward()


@pytest.mark.ranks(1)
def test_a_graph_can_be_used_twice_and_differentiated_again():
    def loss(run, model):
        x = run.randn(4, 5).requires_grad_()
        output = model(x).square().mean()
        (slope,) = torch.autograd.grad(output, x, create_graph=True)
        return output + slope.square().sum()

    def loop(run):
        return train(run, *prepared(run, nn.Sequential(Block(5), nn.GRUCell(5, 5), Block(5))), loss)

    matches_oracle(loop, stage=3, recompute=True, units=None)


@pytest.mark.ranks(1)
def test_a_large_constant_is_not_copied_and_a_graph_without_backward_is_freed():
    class Cache:
        pass

    class Masked(nn.Linear):
        def forward(self, x, cache):
            cache.keys = self.last = (super().forward(x) * self.mask[:4, :5]).tanh()
            return self.last

    run = ShardedRun(recompute=True, units=None)
    blocks = nn.ModuleList([Masked(5, 5)]).to(run.device)
    blocks[0].mask = torch.ones(1000, 1000, device=run.device)
    prepared(run, blocks)
    with torch.profiler.profile(profile_memory=True) as profile:
        blocks[0](run.randn(4, 5), Cache()).sum().backward()
    assert max(max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events()) < 1 << 20

    first = weakref.ref(blocks[0](run.randn(4, 5), Cache()))
    blocks[0](run.randn(4, 5), Cache())
    gc.collect()
    assert first() is None


@pytest.mark.ranks(1)
def test_a_blocks_input_is_freed_by_backward_and_not_by_the_garbage_collector():
    run = ShardedRun(recompute=True, units=None)
    model, _ = prepared(run, LanguageModel())
    inputs = []
    model.blocks[1].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    gc.disable()
    try:
        loss = model(run.tokens(9, 11)).sum()
        assert inputs[0]() is not None
        loss.backward()
        assert inputs[0]() is None
    finally:
        gc.enable()
