import os

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import (
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    ProjectConfiguration,
)
from packaging.version import Version
from safetensors.torch import load_file
from support.frameworks import assert_same, held, network, new_script, samples, written
from support.models import adamw, mlp, sgd
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import zeroshard
from zeroshard import Config, ZeroshardError, ZeroshardWarning
from zeroshard.integrations.accelerate import Accelerator, DummyOptim, DummyScheduler

pytestmark = pytest.mark.ranks(2)


def ours(stage=3, **kwargs):
    return Accelerator(zero=Config(stage=stage, units=[nn.Linear]), **kwargs)


def ddp(**kwargs):
    return accelerate.Accelerator(cpu=True, **kwargs)


def set_up(accelerator, make_optimizer=adamw, make_model=network):
    model = make_model()
    optimizer = make_optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return accelerator.prepare(model, optimizer, DataLoader(samples(), batch_size=4), scheduler)


def epoch(accelerator, model, optimizer, loader, scheduler=None, clip=0.5):
    seen = []
    for x, y in loader:
        with accelerator.accumulate(model):
            seen.append(loss := F.mse_loss(model(x), y))
            accelerator.backward(loss)
            if accelerator.sync_gradients and clip:
                seen.append(accelerator.clip_grad_norm_(model.parameters(), clip))
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
            optimizer.zero_grad()
    return [value.detach() for value in seen]


def outcome(accelerator, model, loader):
    model.eval()
    with torch.no_grad():
        predictions = [accelerator.gather_for_metrics(model(x)) for x, _ in loader]
    return predictions, dict(accelerator.get_state_dict(model))


@pytest.mark.parametrize(("stage", "make_optimizer"), [(0, adamw), (1, sgd), (2, adamw), (3, sgd), (3, adamw)])
def test_a_loop_that_accumulates_and_clips_equals_ddp(stage, make_optimizer):
    results = []
    for make in (lambda **kwargs: ours(stage, **kwargs), ddp):
        with new_script():
            accelerator = make(gradient_accumulation_steps=2)  # five batches a rank, so the last step is short
            model, *rest = set_up(accelerator, make_optimizer)
            seen = [epoch(accelerator, model, *rest) for _ in range(2)]
            results.append((seen, outcome(accelerator, model, rest[1]), rest[2].get_last_lr()))
    assert_same(*results)


def test_state_is_sharded_even_while_accumulating():
    with new_script():
        accelerator = ours(gradient_accumulation_steps=2)
        model, optimizer, loader, _ = set_up(accelerator)
        epoch(accelerator, model, optimizer, loader)
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.randn(4, 5)).sum())
        assert not accelerator.sync_gradients
        assert 0 < held(model, "gradients") < 0.8 and 0 < held(model, "parameters") < 0.8
        assert 0 < held(model, "optimizer") < 1.6
        assert accelerator.unwrap_model(model) is model and type(model) is nn.Sequential


@pytest.mark.parametrize("order", ["model first", "optimizer first", "optimizer built later", "two models"])
def test_objects_may_be_prepared_in_any_order(order):
    results = []
    for make in (ours, ddp):
        with new_script():
            accelerator, first, second = make(), mlp(outputs=5), mlp()
            model = nn.Sequential(first, second)
            optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05, eps=0.01)  # it has state from the start
            if order == "two models":
                optimizer, first, second = accelerator.prepare(optimizer, first, second)
                model = nn.Sequential(first, second)
            elif order == "optimizer first":
                optimizer, model = accelerator.prepare(optimizer), accelerator.prepare(model)
            else:
                model = accelerator.prepare(model)
                optimizer = accelerator.prepare(optimizer if order == "model first" else sgd(model.parameters()))
            loader = accelerator.prepare(DataLoader(samples(24), batch_size=4))
            results.append(epoch(accelerator, model, optimizer, loader))
            if make is ours:
                assert 0 < held(first if order == "two models" else model, "optimizer") < 0.8
    assert_same(*results)


@pytest.mark.parametrize(
    ("saver", "options", "loader"),
    [(ours, {}, ours), (ours, {}, lambda: ours(1)), (ours, {"sharded": False}, ddp), (ddp, {}, ours)],
    ids=["sharded", "at another stage", "to ddp", "from ddp"],
)
def test_load_state_goes_on_where_save_state_was(tmp_path, saver, options, loader):
    with new_script():
        accelerator = saver()
        model, *rest = set_up(accelerator)
        epoch(accelerator, model, *rest)
        accelerator.save_state(tmp_path, **options)
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            assert_same(load_file(tmp_path / "model.safetensors"), dict(accelerator.get_state_dict(model)))
            assert (tmp_path / "optimizer.bin").exists() != (tmp_path / "zeroshard").exists()
        expected = epoch(accelerator, model, *rest), outcome(accelerator, model, rest[1])
    with new_script():
        accelerator = loader()
        model, *rest = set_up(accelerator)
        accelerator.load_state(tmp_path)
        assert_same((epoch(accelerator, model, *rest), outcome(accelerator, model, rest[1])), expected)


def test_automatic_checkpoints_rotate_and_the_last_is_loaded(tmp_path):
    with new_script():
        project = ProjectConfiguration(project_dir=str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
        accelerator = ours(project_config=project)
        model, *rest = set_up(accelerator)
        for _ in range(2):
            accelerator.save_state()
            expected = epoch(accelerator, model, *rest)
        assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]
        accelerator.load_state()
        assert_same(epoch(accelerator, model, *rest), expected)


def test_one_rank_alone_evaluates_and_saves_the_model(tmp_path):
    with new_script():
        accelerator = ours()
        model, *rest = set_up(accelerator)
        epoch(accelerator, model, *rest)
        if accelerator.is_main_process:
            accelerator.save_model(model, tmp_path)
            plain, x = network().eval(), torch.randn(3, 5)
            plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
            assert_same(accelerator.unwrap_model(model).eval()(x), plain(x))
        accelerator.wait_for_everyone()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_take_fp32_inputs_and_stay_near_fp32(precision):
    results = []
    for make in (lambda: ours(mixed_precision=precision, kwargs_handlers=[GradScalerKwargs(init_scale=256)]), ddp):
        with new_script():
            accelerator = make()
            results.append(epoch(accelerator, *set_up(accelerator, sgd, mlp)))
    assert_same(*results, tolerance=0.03)
    assert (torch.stack(results[0]) - torch.stack(results[1])).abs().max() > 1e-5, "it computed in fp32"


def test_an_overflow_on_one_rank_skips_the_step_and_the_scheduler_and_the_scale_is_saved(tmp_path):
    with new_script():
        accelerator = ours(mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(init_scale=256)])
        model, optimizer, loader, scheduler = set_up(accelerator, sgd, mlp)
        before = accelerator.get_state_dict(model), scheduler.get_last_lr()
        x, y = next(iter(loader))
        epoch(accelerator, model, optimizer, [(x, y * (1e6 if dist.get_rank() else 1))], scheduler)
        assert accelerator.optimizer_step_was_skipped and accelerator.scaler.get_scale() == 128
        assert_same((accelerator.get_state_dict(model), scheduler.get_last_lr()), before, tolerance=0)
        accelerator.save_state(tmp_path)
    with new_script():
        accelerator = ours(mixed_precision="fp16")
        _, optimizer, *_ = set_up(accelerator, sgd, mlp)
        accelerator.load_state(tmp_path)
        assert optimizer.loss_scale == 128
        theirs = torch.amp.GradScaler("cpu")
        theirs.load_state_dict(torch.load(tmp_path / "scaler.pt"))
        assert theirs.get_scale() == 128


def deepspeed_file(folder, warmup="auto", lr="auto"):
    schedule = {"warmup_max_lr": "auto", "warmup_num_steps": warmup, "warmup_type": "linear"}
    return written(
        folder / "ds.json",
        zero_optimization={"stage": 3},
        train_batch_size=16,
        train_micro_batch_size_per_gpu="auto",
        gradient_clipping=0.5,
        optimizer={"type": "SGD", "params": {"lr": lr, "momentum": 0.8}},
        scheduler={"type": "WarmupLR", "params": schedule},
    )


def the_file_by_hand():
    with new_script():
        like_deepspeed = DistributedDataParallelKwargs(broadcast_buffers=False)
        # Before Accelerate 1.8, DeepSpeed's window of micro-batches runs on past the end of an epoch.
        windows = GradientAccumulationPlugin(2, sync_with_dataloader=Version(accelerate.__version__) >= Version("1.8"))
        accelerator = ddp(gradient_accumulation_plugin=windows, kwargs_handlers=[like_deepspeed])
        model, optimizer, loader, _ = set_up(accelerator, sgd)
        steps = iter([0, *range(99)])  # DeepSpeed's first two steps share a rate

        def set_rate(inner, *_):
            inner.param_groups[0]["lr"] = 0.03 * min(next(steps) / 4, 1)

        optimizer.optimizer.register_step_pre_hook(set_rate)
        for _ in range(2):
            epoch(accelerator, model, optimizer, loader)
        return outcome(accelerator, model, loader)


@pytest.mark.parametrize("dummies", [True, False], ids=["dummies", "the script's optimizer"])
def test_a_file_gives_the_optimizer_the_schedule_the_clipping_and_the_accumulation(tmp_path, dummies):
    with new_script():
        accelerator, model = Accelerator(zero=deepspeed_file(tmp_path, "auto" if dummies else 4)), network()
        optimizer = DummyOptim(model.parameters(), lr=0.03) if dummies else sgd(model.parameters())
        scheduler = DummyScheduler(optimizer, warmup_num_steps=4) if dummies else None
        model, *rest = accelerator.prepare(model, optimizer, DataLoader(samples(), batch_size=4), scheduler)
        for _ in range(2):
            epoch(accelerator, model, *rest, clip=None)
        result = outcome(accelerator, model, rest[1])
    assert_same(result, the_file_by_hand())


def test_a_script_with_its_own_optimizer_and_scheduler_hears_what_is_passed_over(tmp_path):
    with new_script(), pytest.warns(ZeroshardWarning) as caught:
        set_up(Accelerator(zero=deepspeed_file(tmp_path, warmup=4)), adamw)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "AdamW, not SGD" in messages and "scheduler is not run" in messages


def test_a_deepspeed_plugin_gives_its_settings():
    with new_script():
        plugin = accelerate.DeepSpeedPlugin(zero_stage=1, gradient_accumulation_steps=3, gradient_clipping=0.5)
        accelerator = Accelerator(deepspeed_plugin=plugin, mixed_precision="bf16")
        assert accelerator.zero == Config(stage=1, precision="bf16", max_grad_norm=0.5)
        assert accelerator.gradient_accumulation_steps == 3 and accelerator.num_processes == 2


def test_contradictions_and_rivals_are_refused(tmp_path):
    stated = written(tmp_path / "stated.json", bf16={"enabled": True}, gradient_accumulation_steps=4)
    refusals = {
        "contradicts the argument precision='fp16'": {"zero": stated, "mixed_precision": "fp16"},
        "contradicts the argument accumulation_steps=2": {"zero": stated, "gradient_accumulation_steps": 2},
        "precision='bf16', but the framework": {"zero": Config(precision="bf16"), "mixed_precision": "fp16"},
        "'fp4' is not supported": {"mixed_precision": "fp4"},
        "`fsdp_plugin` cannot be combined": {"fsdp_plugin": object()},
    }
    for message, arguments in refusals.items():
        with new_script(), pytest.raises(ZeroshardError, match=message):
            Accelerator(**arguments)
    with new_script(), pytest.raises(ZeroshardError, match=r"contradicts the argument lr=0\.2"):
        model = network()
        Accelerator(zero=deepspeed_file(tmp_path, lr=0.1)).prepare(model, DummyOptim(model.parameters(), lr=0.2))
    with new_script(), pytest.raises(ZeroshardError, match="is not a multiple of 6"):
        model = network()
        Accelerator(zero=tmp_path / "ds.json").prepare(model, sgd(model.parameters()), DataLoader(samples(), 3))


@pytest.mark.parametrize(("stage", "make_optimizer"), [(2, adamw), (3, sgd)])
def test_the_stock_accelerator_trains_a_prepared_model(stage, make_optimizer):
    results = []
    for make_model in (lambda: zeroshard.prepare(network(), stage=stage, units=[nn.Linear])[0], network):
        with new_script():
            accelerator = ddp(gradient_accumulation_steps=2)
            model, optimizer, loader, scheduler = set_up(accelerator, make_optimizer, make_model)
            assert isinstance(model, nn.parallel.DistributedDataParallel)
            results.append(
                (epoch(accelerator, model, optimizer, loader, scheduler), outcome(accelerator, model, loader))
            )
    assert_same(*results)


def test_without_settings_those_of_sharded_init_apply():
    with new_script():
        accelerator = Accelerator()
        with zeroshard.sharded_init(offload_optimizer="cpu"):
            model = network()
        model, *rest = set_up(accelerator, make_model=lambda: model)
        epoch(accelerator, model, *rest)
        assert (accelerator.zero.stage, accelerator.zero.offload_optimizer) == (3, "cpu")
        assert held(model, "parameters") < 0.8


def test_the_main_process_may_save_the_state_alone_while_the_others_train_on(tmp_path):
    with new_script():
        accelerator = ours()
        model, *rest = set_up(accelerator)
        epoch(accelerator, model, *rest)
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path)
        expected = epoch(accelerator, model, *rest)
        accelerator.load_state(tmp_path)
        assert_same(epoch(accelerator, model, *rest), expected)
