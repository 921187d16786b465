"""`recompute` saves activations and changes no result."""

import copy

import pytest
import torch
from support.models import Block, LanguageModel, prepared, train
from support.oracle import ShardedRun, matches_oracle
from torch import nn

import zeroshard


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("recompute", [True, "offload"])
def test_dropout_replays_and_statistics_count_once(stage, recompute):
    def loop(run):
        blocks = [nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Tanh()) for _ in range(2)]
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
