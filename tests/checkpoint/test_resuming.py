"""A resumed run is the run that never stopped, and a checkpoint loads anywhere."""

import collections
import copy
import functools
import math
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from support.checkpoints import Net, Training, assert_same, on_first_rank, rank_files, refused
from support.memory import PeakMemory
from support.models import adamw, mlp, prepared, sgd, train
from support.on_device import arange, linspace, ones
from support.oracle import STAGES, ShardedRun, matches_oracle
from support.paths import DEVICE
from support.ranks import on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import zeroshard
from zeroshard.checkpoint.tensorfile import BLOCK

DISK = {"offload_optimizer": "disk", "offload_params": "disk"}


def resumes_exactly(folder, background=False, **options):
    """Both into a new model, as after a restart, and back into the one that trained on."""
    first = Training(**options).steps(2)
    saving = first.save(folder, background=background)
    expected = first.steps(3).state()
    if background:
        saving.wait()
    assert_same(Training(seed=1, **options).load(folder).steps(3).state(), expected)
    assert_same(first.load(folder).steps(3).state(), expected)
    return expected


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_a_resumed_run_is_bit_for_bit_the_run_that_never_stopped(tmp_path, stage):
    resumes_exactly(tmp_path, stage=stage)
    resumes_exactly(tmp_path, stage=stage, precision="bf16", background=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("background", [False, True])
def test_shards_on_disk_resume_too(tmp_path, background):
    resumes_exactly(tmp_path / "checkpoint", background, offload_dir=tmp_path / "offload", **DISK)


@pytest.mark.ranks(2)
def test_the_loss_scale_resumes_with_its_count_of_clean_steps(tmp_path):
    def training(seed):
        return Training(seed, precision="fp16", loss_scale=zeroshard.DynamicGradScaler(4, growth_interval=3))

    first = training(0).steps(5)
    first.save(tmp_path)
    expected = first.steps(1).state()

    assert expected["scale"] == 16
    assert_same(training(1).load(tmp_path).steps(1).state(), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("random_state", [None, True, False])
@pytest.mark.parametrize("resumes", [True, False])
def test_only_a_load_that_resumes_replaces_the_seed_unless_it_is_told(tmp_path, resumes, random_state):
    training = Training()
    training.save(tmp_path)
    saved = torch.get_rng_state()
    seeded = torch.manual_seed(7).get_state()
    zeroshard.load(tmp_path, training.model, training.optimizer if resumes else None, random_state=random_state)
    restores = resumes if random_state is None else random_state
    assert torch.equal(torch.get_rng_state(), saved if restores else seeded)


class Averaging(torch.optim.SGD):
    """Keeps state outside `state`, and has `state_dict` methods of its own."""

    count = 0

    def step(self, closure):
        self.count += 1
        self.param_groups[0]["momentum"] = 1 / (1 + self.count)
        return super().step(closure)

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(copy.deepcopy(state))


class Narrow(torch.optim.Optimizer):
    """Its state has other dtypes than the parameters, and some of it is nested."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    def step(self, closure):
        closure()
        with torch.no_grad():
            for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
                state = self.state[param]
                state["mean"] = (state.get("mean", 0) * 0.5 + param.grad).bfloat16()
                state["past"], state["mode"] = [*state.get("past", [])[-1:], param.grad * 1], "narrow"
                param.sub_(state["mean"] + state["past"][0], alpha=self.param_groups[0]["lr"])


OPTIMIZERS = {
    "SGD": sgd,
    "NAdam": torch.optim.NAdam,
    "amsgrad": functools.partial(torch.optim.Adam, amsgrad=True),
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": lambda params: torch.optim.Adafactor([param for param in params if param.numel()]),
    "Muon": lambda params: torch.optim.Muon([param for param in params if param.ndim == 2 and param.numel()]),
    "own state_dict": functools.partial(Averaging, lr=0.02),
    "other dtypes": Narrow,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_resumes_exactly(tmp_path, name):
    resumes_exactly(tmp_path, make_optimizer=OPTIMIZERS[name])


@pytest.mark.ranks(2)
def test_lbfgs_resumes_with_its_history(tmp_path):
    def loop(run):
        def start():
            model, optimizer = prepared(run, mlp(), functools.partial(torch.optim.LBFGS, max_iter=3, lr=0.3))

            def closure():
                optimizer.zero_grad()
                loss = (model(linspace(-1, 1, 20).view(4, 5)) - arange(8).view(4, 2)).square().mean()
                run.backward(loss)
                return loss

            return model, optimizer, lambda: optimizer.step(closure)

        model, optimizer, step = start()
        step()
        if run.sharded:
            zeroshard.save(tmp_path, model, optimizer)
            run.models.clear()
            model, optimizer, step = start()
            zeroshard.load(tmp_path, model, optimizer)
        return [step()]

    matches_oracle(loop, tolerance=1e-3, stage=3)


def channels_last():
    return Net().to(memory_format=torch.channels_last)


def shared_state(training):
    state = training.state()
    weights = {name: state["model"][name] for name, _ in training.model.named_parameters(remove_duplicate=False)}
    return weights, state["optimizer"]


@pytest.mark.parametrize(
    ("optimizer", "saved", "loaded"),
    [
        ("amsgrad", (2, {}), (3, {"stage": 1})),
        ("Adafactor", (3, {"stage": 2, "precision": "bf16"}), (2, {})),
        ("Muon", (2, {"stage": 0}), (3, {"precision": "bf16"})),
        ("SGD", (3, {"make_model": channels_last}), (1, {})),
        ("SGD", (1, {"stage": 2}), (2, {"make_model": channels_last})),
    ],
)
def test_it_loads_at_other_ranks_stages_precisions_and_memory_formats(tmp_path, optimizer, saved, loaded):
    def save(options):
        training = Training(make_optimizer=OPTIMIZERS[optimizer], **options).steps(2)
        training.save(tmp_path)
        return shared_state(training), training.model.norm.running_mean.cpu()

    def load(options, expected):
        training = Training(seed=1, make_optimizer=OPTIMIZERS[optimizer], **options)
        own_random = torch.get_rng_state()
        assert_same(shared_state(training.load(tmp_path)), expected[0][0])
        is_new = dist.get_rank() >= len(expected)
        assert_same(training.model.norm.running_mean, expected[0 if is_new else dist.get_rank()][1])
        assert torch.equal(torch.get_rng_state(), own_random) == is_new
        assert all(weight.isfinite().all() for weight in shared_state(training.steps(1))[0].values())

    on_ranks(loaded[0], load, loaded[1], on_ranks(saved[0], save, saved[1]))


@pytest.mark.ranks(2)
def test_training_through_a_checkpoint_at_another_stage_gives_plain_pytorchs_result(tmp_path):
    def loop(run):
        model, optimizer = prepared(run, mlp(), adamw, stage=3)
        losses = train(run, model, optimizer)
        if run.sharded:
            zeroshard.save(tmp_path, model, optimizer)
            run.models.clear()
            model, optimizer = prepared(run, mlp(), lambda params: adamw(params, lr=5.0), stage=1)
            zeroshard.load(tmp_path, model, optimizer)
        return losses + train(run, model, optimizer)

    matches_oracle(loop)


def test_tensors_of_many_blocks_are_written_once_and_cut_anew(tmp_path):
    def wide(**options):
        return zeroshard.prepare(nn.Linear(BLOCK // 1024 + 3, 1031), device=DEVICE, **options)[0]

    def save():
        model = wide(stage=0)
        zeroshard.save(tmp_path / "checkpoint", model)
        return model.weight.double().square().sum(1).detach().cpu()

    def load():
        torch.manual_seed(1)
        model = wide(stage=3, offload_dir=tmp_path / "offload", **DISK)
        zeroshard.load(tmp_path / "checkpoint", model)
        return model.state_dict()["weight"].double().square().sum(1).cpu()

    expected = on_ranks(2, save)[0]

    assert all(2 * BLOCK < file.stat().st_size < 2.1 * BLOCK for file in rank_files(tmp_path / "checkpoint"))
    assert_same(on_ranks(3, load)[2], expected)


@pytest.mark.ranks(2)
def test_the_weights_load_without_the_optimizer_and_into_other_dtypes(tmp_path):
    first = Training().steps(2)
    first.save(tmp_path)
    model, _ = zeroshard.prepare(Net().bfloat16(), stage=2, device=DEVICE)
    before = torch.get_rng_state()

    zeroshard.load(tmp_path, model, random_state=False)

    assert_same(model.state_dict()["conv.weight"], first.state()["model"]["conv.weight"].bfloat16())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.ranks(2)
def test_a_checkpoint_from_before_the_first_step_clears_the_optimizer(tmp_path):
    training = Training()
    training.save(tmp_path)
    expected = training.state()

    assert_same(training.steps(2).load(tmp_path).state(), expected)


@pytest.mark.ranks(2)
def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    inner = nn.Sequential(collections.OrderedDict(module=nn.Linear(3, 3), head=nn.Linear(3, 2))).to(DEVICE)
    inner.head = torch.compile(inner.head, backend="eager")
    wrapped, _ = zeroshard.prepare(DistributedDataParallel(inner), stage=3)
    zeroshard.save(tmp_path, torch.compile(wrapped, backend="eager"))
    plain = nn.Sequential(collections.OrderedDict(module=nn.Linear(3, 3), head=nn.Linear(3, 2))).to(DEVICE)

    zeroshard.load(tmp_path, zeroshard.prepare(plain)[0])

    assert_same(list(plain.state_dict().values()), list(inner.state_dict().values()))
    with safe_open(rank_files(tmp_path)[0], "pt") as file:
        assert_same(file.get_tensor("model/module.weight"), plain.state_dict()["module.weight"].flatten())


@pytest.mark.ranks(2)
def test_several_models_and_optimizers_share_a_checkpoint(tmp_path):
    def build(run):
        (one, first), (other, _) = prepared(run, mlp(), adamw), run.prepare(mlp(), stage=1)
        weights, biases = ([param for param in other.parameters() if param.ndim == ndim] for ndim in (2, 1))
        second = adamw([{"params": weights[:1], "tag": ("first", 1)}, {"params": weights[1:], "lr": torch.tensor(0.1)}])
        return nn.ModuleDict({"one": one, "other": other}), [first, second, sgd(biases)]

    run = ShardedRun(stage=3)
    models, optimizers = build(run)
    for model, optimizer in zip((models.one, models.other, models.other), optimizers, strict=True):
        train(run, model, optimizer, steps=1)
    optimizers[1].param_groups[0]["tag"] = ("changed", 2)
    zeroshard.save(tmp_path, models, optimizers)
    new_models, new_optimizers = build(run)

    zeroshard.load(tmp_path, new_models, new_optimizers)

    assert_same(
        [each.state_dict() for each in (new_models, *new_optimizers)],
        [each.state_dict() for each in (models, *optimizers)],
    )


@pytest.mark.ranks(2)
def test_extra_comes_back_as_it_was_given_on_each_rank(tmp_path):
    model = Training().model
    extra = {
        "rank": dist.get_rank(),
        "milestones": collections.Counter([3, 3, 7]),
        (1, "a"): [None, True, 2**80, -0.0, math.inf, math.nan, 1 + 2j, "\ud800é", b"\0\xff", {1, 2}, frozenset()],
        1: torch.arange(6).view(2, 3).t(),
        "1": collections.OrderedDict(b=torch.tensor(1j, dtype=torch.complex128).conj(), a=torch.zeros(0, 2).bool()),
        "numpy": [np.float64(0.1), np.arange(6, dtype=np.int16)[::-2], np.bool_(True)],
        "torch": [torch.bfloat16, torch.Size([2]), torch.device("cpu"), torch.eye(3).to_sparse()],
        "others": [collections.deque([1], 4), collections.defaultdict(list, a=[1]), {"tensor": "model/gain"}],
    }
    zeroshard.save(tmp_path, model, extra=extra)
    assert_same(zeroshard.load(tmp_path, model), extra)

    zeroshard.save(tmp_path, model, extra=model.first.weight.detach() if dist.get_rank() == 0 else None)
    assert_same(zeroshard.load(tmp_path, model), model.state_dict()["first.weight"])


@pytest.mark.ranks(2)
def test_what_would_need_pickle_is_refused_on_all_ranks_by_its_key(tmp_path):
    training, loop = Training(), []
    loop.append(loop)
    for value, complaint in [
        ({"hooks": [0, print]}, "extra['hooks'][1] is a builtin_function_or_method"),
        ({3: np.array([None])}, "extra[3] is a ndarray"),
        ({"lazy": torch.empty(2, device="meta")}, "extra['lazy'] is a Tensor"),
        (loop, "holds itself"),
    ]:
        with refused(re.escape(complaint)):
            zeroshard.save(tmp_path / "new", training.model, extra=value if dist.get_rank() == 1 else None)
    training.optimizer.param_groups[0]["rule"] = object()
    with refused(re.escape("optimizer.param_groups[0]['rule']")):
        training.save(tmp_path / "new")

    assert not on_first_rank((tmp_path / "new").exists)


@pytest.mark.ranks(2)
def test_a_graph_from_before_a_load_is_refused_as_after_any_edit(tmp_path):
    model, _ = prepared(ShardedRun(stage=2), mlp())
    zeroshard.save(tmp_path, model)
    loss = model(ones(1, 5)).sum()
    zeroshard.load(tmp_path, model)

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.ranks(2, fresh=True)
def test_saving_loading_and_exporting_need_little_beyond_the_shards(tmp_path):
    with zeroshard.sharded_init(stage=3):
        model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(6)))
    model, optimizer = zeroshard.prepare(model, sgd(model.parameters()), stage=3)
    model(ones(1, 2048)).sum().backward()
    optimizer.step()
    layer = 2048 * 2048 * 4

    for call in (zeroshard.save, zeroshard.load, lambda path, model, _: zeroshard.export(path, model, dtype="bf16")):
        peak = PeakMemory()
        call(tmp_path, model, optimizer)
        assert peak.growth() < 2 * layer, peak.growth()  # a rank's weights and momenta are six layers' worth
