"""The ordinary loop gives the oracle's result, for the shapes of model that people build."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from support.models import Block, LanguageModel, adamw, loss_of, mlp, prepared, sgd, train
from support.oracle import STAGES, matches_oracle
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from zeroshard.comm import cpu


@pytest.fixture(params=[0, 2, 3])
def stage(request):
    """Stage 1 runs as stage 2 does."""
    return request.param


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_tied_language_model(stage, optimizer):
    matches_oracle(lambda run: train(run, *prepared(run, LanguageModel(tied=True), optimizer)), stage=stage)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("options", [{"units": None}, {"units": [Block]}, {"overlap": False}], ids=str)
def test_model_large_enough_for_kernels_and_shared_memory(stage, options):
    def loop(run):
        return train(run, *prepared(run, LanguageModel(width=301), functools.partial(adamw, lr=1e-3)))

    matches_oracle(loop, stage=stage, **options)


@pytest.mark.ranks(3)
def test_accumulation_needs_no_count(stage):
    def loop(run):
        model, optimizer = prepared(run, mlp())
        for passes, quiet, to_none in [
            (3, (), True),
            (3, (0, 1), False),
            (2, (0,), True),
            (3, (1,), True),
            (2, (0, 1), True),
        ]:
            for index in range(passes):
                with model.no_sync() if index in quiet else contextlib.nullcontext():
                    run.backward(loss_of(run, model))
            optimizer.step()
            optimizer.zero_grad(set_to_none=to_none)

    matches_oracle(loop, stage=stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("units", [[Block], [nn.Linear], None], ids=str)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_checkpointing_around_and_within_units(stage, reentrant, units, precision):
    class Inner(Block):
        def forward(self, x):
            return checkpoint(
                lambda x: super(Inner, self).forward(x) * self.up.weight.mean(), x, use_reentrant=reentrant
            )

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.twice, self.inner, self.last = nn.Linear(5, 6), Block(6), Inner(6), nn.Linear(6, 2)
            self.twice.up.requires_grad_(False)

        def forward(self, x):
            x = self.first(x)
            for _ in range(2):
                x = checkpoint(self.twice, x, use_reentrant=reentrant)
            return self.last(x + self.inner(x))

    tolerance = 1e-5 if precision == "fp32" else 0.03
    matches_oracle(
        lambda run: train(run, *prepared(run, Model())), tolerance, stage=stage, units=units, precision=precision
    )


@pytest.mark.ranks(2)
def test_both_handles_of_a_ddp_model_work(stage):
    def loop(run):
        inner = mlp().to(run.device)
        outer, optimizer = prepared(
            run, DistributedDataParallel(inner) if run.sharded else nn.ModuleDict({"module": inner})
        )
        assert type(outer) is (DistributedDataParallel if run.sharded else nn.ModuleDict)
        return [train(run, handle, optimizer) for handle in (outer if run.sharded else inner, inner)]

    matches_oracle(loop, stage=stage)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shard_size", [1, 2])
def test_sharding_within_sets_of_ranks(stage, shard_size):
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(width=151), functools.partial(adamw, lr=1e-3))
        optimizer.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_norm_(model.parameters(), 0.1, 1.0), None][1])
        return train(run, model, optimizer)

    matches_oracle(loop, stage=stage, shard_size=shard_size if stage else None)


@pytest.mark.ranks(4)
def test_scalars_and_empty_parameters(stage):
    class Crumbs(nn.Module):
        def __init__(self):
            super().__init__()
            self.values = nn.ParameterList([torch.tensor(0.3), torch.zeros(0), torch.ones(2), torch.zeros(3, 0)])

        def forward(self, x):
            return x[:, :2] * self.values[2] * self.values[0] + self.values[1].sum() + self.values[3].sum()

    for optimizer in (sgd, adamw):
        matches_oracle(lambda run, optimizer=optimizer: train(run, *prepared(run, Crumbs(), optimizer)), stage=stage)


@pytest.mark.ranks(2)
def test_every_rank_starts_from_the_first_ranks_weights_and_buffers(stage):
    def loop(run):
        torch.manual_seed(run.rank if run.sharded else 0)
        model = nn.Sequential(nn.BatchNorm1d(5), mlp())
        model[0].running_mean.normal_()
        return train(run, *prepared(run, model))

    matches_oracle(loop, stage=stage)


@pytest.mark.ranks(3)
def test_a_bucket_that_travels_in_pieces(stage):
    def loop(run):
        model, optimizer = prepared(run, LanguageModel(width=21))
        run.backward(loss_of(run, model))
        return [param.grad.norm() for param in model.parameters()], train(run, model, optimizer)

    with mock.patch.object(cpu, "_PIECE", 100):
        matches_oracle(loop, stage=stage, units=[Block])
