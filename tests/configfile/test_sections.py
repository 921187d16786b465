"""Filling "auto", and the optimizer, scheduler and batch sections."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn

from zeroshard import Config, ZeroshardError, ZeroshardWarning, configfile
from zeroshard.config import fill, resolve
from zeroshard.configfile import Arguments

ALL_AUTO = {
    "fp16": {"enabled": "auto", "initial_scale_power": 8},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "train_batch_size": "auto",
}
LINEAR = {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear", "warmup_max_lr": "auto"}}


def rates(optimizer, steps, scheduler=None):
    """The rate at which each step is taken."""
    seen = []
    for _ in range(steps):
        optimizer.step()
        seen.append(optimizer.param_groups[0]["lr"])
        if scheduler is not None:
            scheduler.step()
    return seen


def sgd(lr=1.0):
    return torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=lr)


def test_auto_is_filled_from_the_arguments_in_as_many_rounds_as_it_takes(write):
    arguments = Arguments(precision="fp16", max_grad_norm=0.3, accumulation_steps=2, lr=0.5, betas=(0.8, 0.9), ranks=2)
    config = fill(Config.from_file(write(ALL_AUTO)), arguments)
    assert (config.precision, config.max_grad_norm, config.loss_scale.get_scale()) == ("fp16", 0.3, 256)
    assert config.file.accumulation_steps == 2
    optimizer = config.file.build_optimizer(nn.Linear(1, 1).parameters())
    assert (optimizer.defaults["lr"], optimizer.defaults["betas"]) == (0.5, (0.8, 0.9))
    with pytest.raises(ZeroshardError, match=r"warmup_num_steps.*total_num_steps"):
        config.file.build_scheduler(optimizer)
    scheduler = fill(config, Arguments(warmup_steps=2, total_steps=4)).file.build_scheduler(optimizer)
    assert rates(optimizer, 6, scheduler) == pytest.approx([0, 0, 0.5, 0.5, 0.25, 0])


def test_every_contradiction_is_named_at_once(write):
    content = {"bf16": {"enabled": False}, "gradient_clipping": 1, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
    with pytest.raises(ZeroshardError) as caught:
        fill(Config.from_file(write(content)), Arguments(precision="bf16", max_grad_norm=0, lr=0.2))
    for key, argument in [("bf16.enabled", "precision='bf16'"), ("gradient_clipping", "=0"), ("params.lr", "lr=0.2")]:
        assert any(key in line and argument in line for line in str(caught.value).splitlines())


def test_an_argument_replaces_a_default_but_not_a_keyword(write):
    path = write({"zero_optimization": {"stage": 1}})
    assert fill(Config.from_file(path), Arguments(max_grad_norm=0, precision="bf16")) == Config(
        stage=1, precision="bf16"
    )
    assert fill(resolve(path, {"max_grad_norm": 5.0}), Arguments(max_grad_norm=2)).max_grad_norm == 5


def test_the_batch_sizes_are_solved_and_checked(write):
    file = configfile.read(write({"train_batch_size": 48}))
    assert file.fill(Arguments(ranks=2, micro_batch_size=8)).accumulation_steps == 3
    assert file.fill(Arguments(ranks=2, accumulation_steps=4)).micro_batch_size == 6
    with pytest.raises(ZeroshardError, match=r"train_batch_size.* is not 16"):
        file.fill(Arguments(ranks=2, micro_batch_size=8, accumulation_steps=1))
    with pytest.raises(ZeroshardError, match="not a multiple of 5"):
        file.fill(Arguments(ranks=5))


@pytest.mark.parametrize(
    ("kind", "params", "cls", "defaults"),
    [
        ("Adam", {"weight_decay": 0.1}, torch.optim.AdamW, {"lr": 1e-3, "weight_decay": 0.1}),
        ("adam", {"adam_w_mode": False}, torch.optim.Adam, {"weight_decay": 0}),
        ("AdamW", {"adam_w_mode": False}, torch.optim.AdamW, {"weight_decay": 0}),
        (
            "AdamW",
            {"torch_adam": True, "betas": ["0.5", 0.6]},
            torch.optim.AdamW,
            {"weight_decay": 0.01, "betas": (0.5, 0.6)},
        ),
        ("SGD", {"lr": "1e-2", "momentum": 0.9, "nesterov": True}, torch.optim.SGD, {"lr": 0.01, "nesterov": True}),
    ],
)
def test_the_optimizer_has_deepspeeds_meaning(write, kind, params, cls, defaults):
    file = Config.from_file(write({"optimizer": {"type": kind, "params": params}})).file
    optimizer = file.build_optimizer(nn.Linear(1, 1).parameters())
    assert type(optimizer) is cls
    assert optimizer.defaults.items() >= defaults.items()


def test_lion_steps_by_the_sign_of_the_blend(write):
    section = {"type": "Lion", "params": {"lr": 0.1, "betas": [0.9, 0.5], "weight_decay": 1}}
    weight = torch.ones(2, requires_grad=True)
    optimizer = configfile.read(write({"optimizer": section})).build_optimizer([weight])
    for gradient in ([4.0, 4.0], [-1.0, -30.0]):  # The second blend is 0.9 * 2 + 0.1 * gradient.
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    assert weight.tolist() == pytest.approx([0.8 * 0.9 - 0.1, 0.8 * 0.9 + 0.1])


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 0.5, math.log(3, 4), 1, 1]),
        ("WarmupLR", {"warmup_num_steps": 2, "warmup_type": "linear", "warmup_min_lr": 0.5}, [0.5, 0.5, 0.75, 1]),
        ("WarmupDecayLR", {"warmup_num_steps": 2, "total_num_steps": 4}, [0, 0, 1e-3, 1e-3, 5e-4, 0, 0]),
        (
            "WarmupCosineLR",
            {"warmup_num_steps": 2, "total_num_steps": 4, "warmup_min_ratio": 0.1, "cos_min_ratio": 0.2},
            [0, 0.1, 1, 0.6, 0.2, 0.2],
        ),
        (
            "OneCycle",
            {
                "cycle_min_lr": 1,
                "cycle_max_lr": 3,
                "cycle_first_step_size": 2,
                "decay_step_size": 1,
                "decay_lr_rate": 1,
            },
            [1, 2, 3, 2, 1, 1 / 2, 1 / 3],
        ),
        ("LRRangeTest", {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2}, [1, 1.5, 2]),
        ("CosineAnnealingLR", {"T_max": 2}, [1, 0.5, 0]),
    ],
)
def test_the_scheduler_has_deepspeeds_meaning(write, kind, params, expected):
    optimizer = sgd()
    scheduler = Config.from_file(write({"scheduler": {"type": kind, "params": params}})).file.build_scheduler(optimizer)
    assert rates(optimizer, len(expected), scheduler) == pytest.approx(expected)


def test_one_cycle_moves_adams_first_beta_against_the_rate(write):
    section = {"type": "OneCycle", "params": {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2}}
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    scheduler, betas = configfile.read(write({"scheduler": section})).build_scheduler(optimizer), []
    for _ in range(4):
        rates(optimizer, 1, scheduler)
        betas.append(optimizer.param_groups[0]["betas"][0])
    assert betas == pytest.approx([0.85, 0.8, 0.85, 0.9])


class TestWithoutAFramework:
    @pytest.fixture
    def honour(self, write):
        def honour(content, optimizer=None):
            return configfile.apply_sections(Config.from_file(write(content)).file, nn.Linear(1, 1), optimizer, ranks=2)

        with warnings.catch_warnings():
            warnings.simplefilter("error")
            yield honour

    def test_the_files_optimizer_is_built_and_follows_the_files_schedule(self, honour):
        optimizer = honour({"optimizer": {"type": "SGD", "params": {"lr": 4}}, "scheduler": LINEAR})
        assert rates(optimizer, 6) == [0, 1, 2, 3, 4, 4]  # Read after each step, so each is the next step's.

    @pytest.mark.parametrize("section", [LINEAR, {"type": "ExponentialLR", "params": {"gamma": 0.5}}])
    def test_the_schedule_resumes_from_the_optimizers_state(self, honour, section):
        first, second = (honour({"scheduler": section}, sgd()) for _ in range(2))
        rates(first, 2)
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        assert rates(second, 3) == rates(first, 3)

    def test_a_skipped_step_does_not_move_the_schedule(self, honour):
        optimizer = honour({"scheduler": LINEAR}, sgd(4.0))
        rates(optimizer, 2)
        optimizer.step_was_skipped = True
        assert rates(optimizer, 2) == [1, 1]

    def test_a_second_scheduler_is_an_error(self, honour):
        optimizer = honour({"scheduler": LINEAR}, sgd())
        with pytest.raises(ZeroshardError, match="script has changed it too"):
            rates(optimizer, 3, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step))

    def test_an_optimizer_that_agrees_passes_in_silence(self, honour):
        optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters(), lr=0.3)
        assert honour({"optimizer": ALL_AUTO["optimizer"]}, optimizer) is optimizer

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "SGD, not AdamW; lr=1.0, not 0.1"),
            ({"scheduler": ALL_AUTO["scheduler"]}, "scheduler is not run.*total_num_steps"),
            ({"gradient_accumulation_steps": 4}, "after every 4 backward"),
            ({"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2}, "after every 3 backward"),
            ({"train_batch_size": 7}, "not a multiple of 2"),
        ],
    )
    def test_whatever_is_passed_over_gets_a_warning(self, honour, content, message):
        with pytest.warns(ZeroshardWarning, match=message):
            assert rates(honour(content, sgd()), 2) == [1, 1]

    def test_an_optimizer_without_a_rate_is_not_built(self, honour):
        with pytest.warns(ZeroshardWarning, match="optimizer is not built"):
            assert honour({"optimizer": ALL_AUTO["optimizer"]}) is None

    def test_a_file_that_a_framework_has_filled_is_left_to_it(self, honour, write):
        file = configfile.read(write(ALL_AUTO)).fill(Arguments(lr=0.1, accumulation_steps=4))
        assert configfile.apply_sections(file, nn.Linear(1, 1), None, ranks=2) is None
