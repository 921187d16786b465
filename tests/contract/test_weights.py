"""Within forward and backward a weight behaves as its parameter, and what asks for fp32 gets it."""

import copy
import io
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load, save
from support import idioms
from support.compare import same_everywhere
from support.idioms import Square
from support.models import loss_of, mlp, prepared, train
from support.on_device import ones
from support.oracle import ShardedRun, matches_oracle
from support.paths import DEVICE, cpu_only
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import zeroshard
from zeroshard.engine.engine import engine_of

pytestmark = pytest.mark.ranks(2)
BOTH_STAGES = [{"stage": 2, "units": None}, {"stage": 3}]


def stack(layer):
    return nn.Sequential(layer(5), nn.Tanh(), layer(5), layer(5), nn.Linear(5, 2))


class EditsASlice(Square):
    def forward(self, x):
        self.weight[1:3].data.mul_(0.9)
        return super().forward(x)


class EditsByOperators(Square):
    """An operator's overload has a name of its own, such as `mul_.Scalar`."""

    def forward(self, x):
        with torch.no_grad(), torch.autocast(DEVICE, enabled=False):
            torch.ops.aten.mul_.Scalar(torch.ops.aten.t.default(self.weight), 0.8)
        return super().forward(x)


class HoldsStatistics(Square):
    def __init__(self, width):
        super().__init__(width)
        self.mean, self.variance = (nn.Parameter(torch.ones(width), requires_grad=False) for _ in range(2))

    def forward(self, x):
        F.batch_norm(self.weight.detach().float(), self.mean, self.variance, training=True)
        return super().forward(x) - self.mean.clone()


class _WritesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        weight.grad = grad.T @ x
        return grad @ weight, None


class WritesItsGradient(Square):
    def forward(self, x):
        return _WritesGradient.apply(x, self.weight) + self.bias


@pytest.mark.parametrize("layer", [*idioms.READING, EditsASlice, HoldsStatistics, WritesItsGradient, EditsByOperators])
def test_an_idiom_of_forward(layer):
    same_everywhere(lambda run: train(run, *prepared(run, stack(layer)), steps=4), BOTH_STAGES)


@pytest.mark.parametrize("layer", [idioms.KeepsIt, idioms.PutsItBack, idioms.LooksItUp, EditsByOperators])
def test_an_idiom_of_forward_in_16_bits(layer):
    same_everywhere(lambda run: train(run, *prepared(run, stack(layer)), steps=4), [{"stage": 3, "precision": "bf16"}])


def test_a_change_of_shape_within_forward_is_named():
    class Squeezes(Square):
        def forward(self, x):
            with torch.no_grad():
                self.bias.unsqueeze_(0)
            return super().forward(x)

    run = ShardedRun(stage=3)
    with pytest.raises(zeroshard.ZeroshardError, match=r"shape of 0\.bias in place"):
        loss_of(run, prepared(run, stack(Squeezes))[0])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_dispatch_mode_sees_the_models_products_and_nothing_of_ours(stage):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    def loop(run):
        model, _ = prepared(run, mlp())
        seen.clear()
        with Noting():
            loss_of(run, model).backward()
        ours = {torch.ops.aten.cat.out, torch.ops.aten.view.dtype, torch.ops.aten.copy_.default}
        return seen.count(torch.ops.aten.mm.default), len(ours.intersection(seen))

    seen = []
    matches_oracle(loop, stage=stage)


class Exact(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.layer, self.compute = nn.Linear(5, 5), compute

    def forward(self, x):
        with torch.autocast(DEVICE, enabled=False):
            return self.compute(self.layer, x)


EXACT = {
    "a call": lambda layer, x: F.linear(x, layer.weight),
    "float": lambda layer, x: x @ layer.weight.float(),
    "to": lambda layer, x: x @ layer.weight.to(torch.float32).exp(),
    "type": lambda layer, x: x @ layer.weight.type(torch.float32),
}


@pytest.mark.parametrize("how", [*EXACT, "keep_fp32", "marked"])
@pytest.mark.parametrize("stage", [2, 3])
def test_what_asks_for_fp32_has_every_digit(how, stage):
    def loop(run):
        model = Exact(EXACT.get(how, lambda layer, x: layer(x)))
        if how == "marked":
            model._keep_in_fp32_modules = ["layer"]
        model, optimizer = prepared(run, model, keep_fp32=[nn.Linear] if how == "keep_fp32" else None)
        if run.sharded:  # each line warns once, and earlier tests have run these
            engine_of(model, "").context.shared.gathering_lines.clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            losses = train(run, model, optimizer, lambda run, model: model(run.randn(4, 5)).square().mean(), steps=4)
        assert any("keep_fp32" in str(each.message) for each in caught) == (run.sharded and how in EXACT)
        return losses

    matches_oracle(loop, stage=stage, precision="bf16")


def test_options_that_name_nothing_are_refused():
    for option in ("keep_fp32", "ignore"):
        with pytest.raises(zeroshard.ZeroshardError, match=f"`{option}` names Conv2d"):
            prepared(ShardedRun(), mlp(), **{option: nn.Conv2d})
        with pytest.raises(zeroshard.ZeroshardError, match="modules, their classes or parameters"):
            prepared(ShardedRun(), mlp(), **{option: ["0.weight"]})


def test_training_16_bit_weights_without_masters_warns():
    with pytest.warns(zeroshard.ZeroshardWarning, match='0.weight trains in .* precision="bf16"'):
        prepared(ShardedRun(), mlp().bfloat16())


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("taken", ["once", "each time"])
def test_a_moving_average_through_state_dicts(stage, taken):
    def loop(run):
        (model, optimizer), (average, _) = prepared(run, mlp()), run.prepare(mlp().requires_grad_(False))
        kept = average.state_dict()
        for _ in range(3):
            train(run, model, optimizer, steps=1)
            slow = kept if taken == "once" else average.state_dict()
            for name, fast in model.state_dict().items():
                slow[name].lerp_(fast, 0.25)
            del slow
        for values in [values.data for values in model.state_dict().values()]:
            values.mul_(0.5)
        del values
        return loss_of(run, average), model[0].weight.norm()

    matches_oracle(loop, stage=stage)


def test_a_detached_tensor_can_be_saved_by_a_library_that_reads_its_memory():
    def loop(run):
        model, _ = prepared(run, mlp())
        return load(save({name: param.detach().cpu() for name, param in model.named_parameters()}))

    matches_oracle(loop, stage=3)


def test_sharing_memory_with_a_sharded_tensor_is_refused():
    run = ShardedRun(stage=3)
    model, _ = prepared(run, stack(Square))
    with pytest.raises(zeroshard.ZeroshardError, match=r"cannot share memory with 0\.weight"):
        ones(5, 5).data = model[0].weight.data
    model[2].weight.data = model[0].weight.data
    with pytest.raises(zeroshard.ZeroshardError, match="Tie them before prepare"):
        loss_of(run, model)
    aliased = mlp().to(DEVICE)
    aliased[0].register_buffer("row", aliased[0].weight.detach()[1])
    with pytest.raises(zeroshard.ZeroshardError, match=r"0\.row shares its memory with 0\.weight"):
        zeroshard.prepare(aliased)


def test_a_copy_can_be_scripted_and_the_model_itself_is_not_traced():
    run = ShardedRun(stage=3)
    model, _ = prepared(run, mlp())
    x = run.randn(2, 5)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(copy.deepcopy(model).cpu()), file := io.BytesIO())
        torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x.cpu()), model(x).cpu())
        with pytest.raises(zeroshard.ZeroshardError, match="Trace a copy"):
            torch.jit.trace(model, x)


def test_a_large_buffer_is_updated_once_under_recompute():
    class Counting(Square):
        def __init__(self, width):
            super().__init__(width)
            self.register_buffer("calls", torch.zeros(300, 300))

        def forward(self, x):
            self.calls += 1
            return super().forward(x).tanh()

    matches_oracle(lambda run: train(run, *prepared(run, stack(Counting))), stage=3, recompute=True, units=None)


@pytest.mark.parametrize("stage", [2, 3])
def test_threads_evaluate_at_once_and_read_while_the_loop_trains(stage):
    class Meeting(Square):
        def forward(self, x):
            if not self.training:
                both.wait(20)
            return super().forward(x)

    def loop(run):
        model, optimizer = prepared(run, stack(Meeting))
        done = threading.Event()

        def watch():
            while not done.wait(0.001):
                assert model[0].weight.detach().abs().max().isfinite()

        with ThreadPoolExecutor(2) as pool, warnings.catch_warnings(action="ignore"):
            watcher = pool.submit(watch if run.rank == 0 and DEVICE == "cpu" else int)
            train(run, model, optimizer, steps=6)
            done.set()
            watcher.result()
            return list(pool.map(torch.no_grad()(model.eval()), [run.randn(2, 5) for _ in range(4)]))

    both = threading.Barrier(2)
    matches_oracle(loop, stage=stage)


@cpu_only("a device cannot be used after a fork")
def test_a_forked_process_is_told_that_it_cannot_gather():
    run = ShardedRun(stage=3, precision="bf16")
    model, _ = prepared(run, mlp())
    if (child := os.fork()) == 0:
        try:
            model[2].weight.sum()
        except zeroshard.ZeroshardError as error:
            os._exit(7 if "forked process" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    train(run, model, torch.optim.SGD(model.parameters(), 0.1), steps=1)
