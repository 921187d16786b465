"""DeepSpeed's interface. The results that DeepSpeed itself gave are in tests/checkpoint/deepspeed."""

import os
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support import models
from support.frameworks import assert_same, held, samples
from support.launching import SCRIPTS, launch
from torch.nn import functional as F

from zeroshard import ZeroshardError, ZeroshardWarning
from zeroshard.integrations import deepspeed

DEEPSPEEDS = Path(__file__).parent.parent / "checkpoint" / "deepspeed"
CASES = ["1-AdamW", "2-SGD", "3-AdamW"]
SCRIPT = SCRIPTS / "for_deepspeed.py"
needs_deepspeed = pytest.mark.skipif(find_spec("deepspeed") is None, reason="`make deepspeed` installs it")


def assert_deepspeeds_results(folder, recorded=DEEPSPEEDS):
    for case in CASES:
        ours, theirs = (torch.load(each / f"{case}.pt") for each in (folder, recorded))
        later = {key: value[-len(ours[key]) :] for key, value in theirs.items() if isinstance(value, list)}
        assert_same(ours, {key: theirs[key] for key in ours} | later)


@pytest.mark.long
def test_a_script_runs_unchanged_with_deepspeeds_results_and_resumes_its_own_checkpoints(tmp_path):
    printed = launch("--drop-in", SCRIPT, *CASES, folder=tmp_path / "first")
    launch("--drop-in", SCRIPT, *CASES, "--resume", tmp_path / "first", folder=tmp_path / "second", ranks=1)

    assert printed.splitlines()[-1] == "zeroshard: Model, 245 parameters of which 189 train: stage 3 on 2 ranks, fp32"
    assert_deepspeeds_results(tmp_path / "first")
    assert_deepspeeds_results(tmp_path / "second")


def test_a_run_begun_under_deepspeed_goes_on_with_its_results(tmp_path):
    launch("--drop-in", SCRIPT, *CASES, "--resume", DEEPSPEEDS, folder=tmp_path)

    assert_deepspeeds_results(tmp_path)


@needs_deepspeed
def test_the_installed_deepspeed_gives_the_same_results(tmp_path):
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        launch(SCRIPT, *CASES, folder=tmp_path / "theirs")
    launch("--drop-in", SCRIPT, *CASES, "--resume", tmp_path / "theirs", folder=tmp_path / "ours")

    assert_deepspeeds_results(tmp_path / "ours", tmp_path / "theirs")


@needs_deepspeed
def test_trainer_and_accelerate_go_on_from_what_they_saved_under_the_installed_deepspeed(tmp_path):
    script = SCRIPTS / "with_a_deepspeed_config.py"
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):  # where Accelerate gives DeepSpeed only one rank
        launch(script, folder=tmp_path / "theirs", ranks=1)
    launch("--drop-in", script, tmp_path / "theirs", folder=tmp_path / "ours", ranks=1)

    for name in ("trainer", "accelerate"):
        assert_same(*(load_file(tmp_path / side / name / "model.safetensors") for side in ("ours", "theirs")))


def mlp():
    torch.manual_seed(0)
    return models.mlp()


def engine_for(stage=3, **changes):
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
    config |= {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}, "zero_optimization": {"stage": stage}} | changes
    return deepspeed.initialize(model=mlp(), config=config, training_data=samples(32))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("way", ["engine", "plain backward", "own boundary", "late boundary"])
def test_accumulation_gives_the_mean_over_micro_batches_and_ranks(stage, way):
    engine, _, loader, _ = engine_for(stage)
    plain = mlp()
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for number, (x, y) in enumerate(loader, 1):
        if way == "own boundary":
            engine.set_gradient_accumulation_boundary(number % 2 == 0)
        loss = F.mse_loss(engine(x), y)
        loss.backward() if way == "plain backward" else engine.backward(loss)
        if way == "late boundary":
            engine.set_gradient_accumulation_boundary(number % 2 == 0)
        engine.step()
        assert engine.was_step_applied() == (number % 2 == 0)
        if way == "late boundary":
            engine.set_gradient_accumulation_boundary(False)

        (F.mse_loss(plain(x), y) / 4).backward()
        if number % 2 == 0:
            for param in plain.parameters():
                dist.all_reduce(param.grad)
            optimizer.step()
            optimizer.zero_grad()

    assert_same(dict(engine.module.state_dict()), dict(plain.state_dict()))
    assert (engine.global_steps, engine.global_samples) == (2, 32)
    assert held(engine.module, "parameters") < 0.8 or stage == 0


@pytest.mark.ranks(2)
def test_an_overflow_skips_the_update_and_the_scheduler(tmp_path):
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 5}}
    engine, _, _, scheduler = engine_for(fp16={"enabled": True}, gradient_accumulation_steps=1, scheduler=schedule)
    for factor in (torch.inf, 1e-4):
        engine.backward(engine(torch.ones(2, 5).half()).float().sum() * factor)
        engine.step()
    engine.save_16bit_model(tmp_path)
    dist.barrier()

    assert (engine.global_steps, engine.skipped_steps, scheduler.last_batch_iteration) == (2, 1, 0)
    assert {value.dtype for value in torch.load(tmp_path / "pytorch_model.bin").values()} == {torch.float16}


@pytest.mark.parametrize("cls", [deepspeed.ops.adam.FusedAdam, deepspeed.ops.adam.DeepSpeedCPUAdam])
def test_its_adam_classes_decay_nothing_by_default_and_decouple_what_they_are_given(cls):
    for settings in ({}, {"weight_decay": 0.3}):
        pair = mlp(), mlp()
        optimizers = (
            cls(pair[0].parameters(), **settings),
            torch.optim.AdamW(pair[1].parameters(), **{"weight_decay": 0} | settings),
        )
        for model, optimizer in zip(pair, optimizers, strict=True):
            model(torch.ones(2, 5)).sum().backward()
            optimizer.step()
        torch.testing.assert_close(*(model.state_dict() for model in pair), rtol=0, atol=1e-7)


@pytest.mark.ranks(2)
def test_an_edit_on_the_modifier_rank_reaches_every_rank_and_a_missing_checkpoint_is_none(tmp_path):
    engine, *_ = engine_for()
    with deepspeed.zero.GatheredParameters(engine.module[0].weight, modifier_rank=1):
        if dist.get_rank() == 1:
            engine.module[0].weight.data.fill_(3)

    assert engine.module[0].weight.eq(3).all()
    with pytest.warns(ZeroshardWarning, match="nothing is loaded"):
        assert engine.load_checkpoint(tmp_path) == (None, None)


@pytest.mark.ranks(2)
def test_anything_else_raises_by_name():
    engine, *_ = engine_for()
    for name, use in {
        "deepspeed.init_inference": lambda: deepspeed.init_inference(engine),
        "deepspeed.zero.TiledLinear": lambda: deepspeed.zero.TiledLinear(2, 2),
        "DeepSpeedEngine.train_batch": lambda: engine.train_batch(),
        "mpu=": lambda: deepspeed.initialize(model=mlp(), config={}, mpu=object()),
        "amsgrad=True": lambda: deepspeed.ops.adam.FusedAdam([], amsgrad=True),
    }.items():
        with pytest.raises(ZeroshardError, match=name):
            use()
    assert not hasattr(engine, "generate")
