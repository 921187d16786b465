"""Fused losses and kernels take a weight outside its module, a chunk at a time or by its address."""

import ctypes
import functools
import inspect
import warnings

import pytest
import torch
from support.models import VOCABULARY, Block, LanguageModel, prepared, train
from support.oracle import ShardedRun, matches_oracle
from support.paths import DEVICE, cpu_only
from torch import nn
from torch.nn import functional as F

import zeroshard

pytestmark = pytest.mark.ranks(2)


class InChunks(torch.autograd.Function):
    """Saves the weight, and computes each chunk's logits again in backward, as TRL's loss does."""

    @staticmethod
    def forward(ctx, hidden, weight, targets):
        ctx.save_for_backward(hidden, weight, targets)
        logits = torch.cat([hidden.to(rows.dtype) @ rows.t() for rows in weight.split(8)], 1)
        return F.cross_entropy(logits.float(), targets)

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, targets = ctx.saved_tensors
        narrow = hidden.to(weight.dtype)
        logits = torch.cat([narrow @ rows.t() for rows in weight.split(8)], 1)
        errors = (logits.float().softmax(1) - F.one_hot(targets, len(weight))) * grad / len(targets)
        errors = errors.to(weight.dtype)
        pairs = zip(errors.split(8, 1), weight.split(8), strict=True)
        return sum(part @ rows for part, rows in pairs).to(hidden.dtype), errors.t() @ narrow, None


def read(tensor):
    """A copy of what lies at a tensor's address."""
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).clone()


class ByAddress(torch.autograd.Function):
    """Reads the weight as a kernel does, in forward and in backward."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden @ read(weight).t()

    @staticmethod
    def backward(ctx, grad):
        hidden, weight = ctx.saved_tensors
        return (grad.to(weight.dtype) @ read(weight)).to(hidden.dtype), grad.t() @ hidden.to(grad.dtype)


bound_before_any_prepare = ByAddress.apply


def torchs(hidden, weight, targets, chunks=None):
    options = chunks and nn.LinearCrossEntropyOptions(batch_chunk_size=chunks)
    return F.linear_cross_entropy(hidden, weight, targets, options=options)


LOSSES = {
    "torch's": torchs,
    "torch's in chunks": functools.partial(torchs, chunks=4),
    "in chunks": lambda *arguments: InChunks.apply(*arguments),
    "by address": lambda hidden, weight, targets: F.cross_entropy(ByAddress.apply(hidden, weight), targets),
    "bound early": lambda hidden, weight, targets: F.cross_entropy(bound_before_any_prepare(hidden, weight), targets),
}
_HAS_TORCHS = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has none")
_MARKS = {
    "torch's": _HAS_TORCHS,
    "torch's in chunks": _HAS_TORCHS,
    "by address": cpu_only("it reads the host's memory"),
    "bound early": [
        cpu_only("it reads the host's memory"),
        pytest.mark.skipif(not inspect.ismethod(bound_before_any_prepare), reason="this torch's `apply` is native"),
    ],
}
each_loss = pytest.mark.parametrize("name", [pytest.param(name, marks=_MARKS.get(name, ())) for name in LOSSES])


class Fused(LanguageModel):
    def forward(self, tokens, targets=None, loss=None):
        hidden = self.hidden(tokens)
        return hidden if loss is None else loss(hidden, self.head.weight, targets)


def loss_for(name, where):
    def loss(run, model):
        tokens, targets = run.tokens(VOCABULARY, 9), run.tokens(VOCABULARY, 9)
        if where == "within forward":
            return model(tokens, targets, LOSSES[name])
        return LOSSES[name](model(tokens), model.head.weight, targets)

    return loss


@each_loss
@pytest.mark.parametrize("where", ["within forward", "after it"])
@pytest.mark.parametrize(("stage", "precision", "tied"), [(3, "fp32", False), (3, "bf16", True), (2, "bf16", False)])
def test_it_gives_the_unsharded_result_and_no_advice(name, where, stage, precision, tied):
    def loop(run):
        return [each.float() for each in train(run, *prepared(run, Fused(tied=tied)), loss_for(name, where), steps=4)]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*gathers the whole")
        matches_oracle(loop, 1e-5 if precision == "fp32" else 0.03, stage=stage, precision=precision)


@each_loss
@pytest.mark.parametrize("where", ["within forward", "after it"])
@pytest.mark.parametrize(("stage", "precision"), [(3, "fp32"), (3, "bf16"), (2, "bf16")])
def test_it_gathers_the_head_once(name, where, stage, precision, monkeypatch):
    """It sends what the head's own forward would. After forward the weight and its gradient are in fp32."""
    prepared(ShardedRun(), nn.Linear(1, 1))  # connects the ranks as the path says
    monkeypatch.setenv("ZEROSHARD_SHARED_MEMORY", "0")

    def sent(model, loss):
        def together(run, model):
            torch.distributed.barrier()  # or what a faster rank reads for this step counts in the step before
            return loss(run, model)

        run = ShardedRun(stage=stage, precision=precision, units=[Block, nn.Embedding, nn.Linear])
        model, optimizer = prepared(run, model)
        train(run, model, optimizer, together, steps=5)
        own = torch.tensor(zeroshard.step_report(model).steps[-2].bytes_sent, device=DEVICE)
        torch.distributed.all_reduce(own)
        return own.item()

    def ordinary(run, model):
        return F.cross_entropy(model(run.tokens(VOCABULARY, 9)), run.tokens(VOCABULARY, 9))

    usual = sent(LanguageModel(width=64), ordinary)
    head = VOCABULARY * 64
    more = 0
    if where == "after it" and precision == "bf16":
        more = 6 * head if stage < 3 else 4 * head
    assert sent(Fused(width=64), loss_for(name, where)) <= usual + more + head // 2


def test_a_custom_function_may_still_edit_a_weight_and_one_rank_may_call_it_alone():
    class Decaying(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight):
            weight.mul_(0.9)
            return hidden @ weight.t()

    def loop(run):
        model, _ = prepared(run, Fused())
        with torch.no_grad():
            tokens = run.tokens(VOCABULARY, 9)
            hidden = model(tokens)
            seen = [Decaying.apply(hidden, model.head.weight)]
            return seen + [InChunks.apply(hidden, model.head.weight, tokens)] * (run.rank == 0)

    matches_oracle(loop, stage=3)
