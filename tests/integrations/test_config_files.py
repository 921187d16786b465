"""A config file all the way to the engine: through `prepare`, and through `zeroshard launch`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.frameworks import assert_same, held, written
from support.models import loss_of, mlp, train
from support.oracle import Run, ShardedRun

import zeroshard

RATES = [0, 0, 0.025, 0.05, 0.05, 0.05]  # WarmupLR over two steps, whose first two share a rate
SCHEDULE = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 2, "warmup_type": "linear"}}
OPTIMIZERS = {
    "SGD": ({"lr": 0.05, "momentum": 0.8}, torch.optim.SGD),
    "Adam": ({"lr": 0.05, "eps": 0.03, "weight_decay": 0.1}, torch.optim.AdamW),  # DeepSpeed's Adam decouples
}


def by_hand(kind):
    run, losses = Run(), []
    model, _ = run.prepare(mlp())
    optimizer = OPTIMIZERS[kind][1](model.parameters(), **OPTIMIZERS[kind][0])
    for rate in RATES:
        optimizer.param_groups[0]["lr"] = rate
        run.backward(loss := loss_of(run, model))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # DeepSpeed's default
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses, dict(model.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("kind", "stage", "offload"), [("SGD", 1, "none"), ("Adam", 2, "cpu"), ("Adam", 3, "none")])
def test_prepare_builds_clips_and_schedules_as_the_file_says_and_resumes(tmp_path, kind, stage, offload):
    file = written(
        tmp_path / "ds.json",
        zero_optimization={"stage": stage, "offload_optimizer": {"device": offload}},
        optimizer={"type": kind, "params": OPTIMIZERS[kind][0]},
        scheduler=SCHEDULE,
    )
    run = ShardedRun()
    model, optimizer = run.prepare(mlp(), config=file)
    losses = train(run, model, optimizer, steps=2)
    zeroshard.save(tmp_path / "checkpoint", model, optimizer)
    model, optimizer = run.prepare(mlp(), config=file)
    zeroshard.load(tmp_path / "checkpoint", model, optimizer)
    losses += train(run, model, optimizer, steps=4)
    assert (held(model, "parameters") < 0.8) == (stage == 3)
    assert_same((losses, dict(model.state_dict())), by_hand(kind))


@pytest.mark.ranks(2)
def test_a_files_fp16_section_sets_the_scale_and_skipped_steps_do_not_move_its_schedule(tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 30, "hysteresis": 1}
    run, model = ShardedRun(), mlp()
    file = written(tmp_path / "ds.json", zero_optimization={"stage": 3}, fp16=fp16, scheduler=SCHEDULE)
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters()), config=file)
    train(run, model, optimizer, steps=3)
    assert (optimizer.step_was_skipped, optimizer.loss_scale, optimizer.param_groups[0]["lr"]) == (True, 2**27, 0)


@pytest.mark.long
def test_launch_hands_its_file_to_prepare_and_to_each_framework_without_deepspeed(tmp_path):
    optimizer = {"type": "SGD", "params": {"lr": 0.05}}
    content = {"zero_optimization": {"stage": 3}, "gradient_clipping": 0.25, "optimizer": optimizer}
    (tmp_path / "ds.json").write_text(json.dumps(content))
    (tmp_path / "job.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 2\nuse_cpu: true\n"
        "deepspeed_config:\n  deepspeed_config_file: ds.json\n"
    )
    script = Path(__file__).with_name("launched.py")
    command = [sys.executable, "-m", "zeroshard", "launch", "--config", "job.yaml", str(script)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr

    results = torch.load(tmp_path / "results.pt")
    expected = results.pop("plain PyTorch")
    assert sorted(results) == ["accelerate", "lightning", "prepare", "transformers"]
    for name, result in results.items():
        assert 0 < result.pop("share held") < 0.6, name
        assert_same(result, expected)
