"""What one rank does alone to a framework's model, and what a model holds that nothing trains."""

import os

import accelerate
import pytest
import torch
import torch.distributed as dist
from support.frameworks import assert_same, held, network, new_script
from support.models import mlp, sgd
from torch import nn

from zeroshard import Config, ZeroshardError
from zeroshard.integrations.accelerate import Accelerator
from zeroshard.integrations.deepspeed.zero import GatheredParameters
from zeroshard.integrations.transformers import Trainer, TrainingArguments

pytestmark = pytest.mark.ranks(2)


def ours(**kwargs):
    return Accelerator(zero=Config(stage=3, units=[nn.Linear]), **kwargs)


def step(accelerator, model, optimizer, number=0):
    inputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(2 * number + dist.get_rank()))
    accelerator.backward(model(inputs).square().mean())
    optimizer.step()
    optimizer.zero_grad()


def test_a_16_bit_model_that_nothing_trains_holds_no_fp32_masters():
    with new_script():
        accelerator = ours(mixed_precision="bf16")
        trained, reference = (nn.Linear(256, 256, dtype=torch.bfloat16) for _ in range(2))
        trained, _ = accelerator.prepare(trained, sgd(trained.parameters()))
        reference = accelerator.prepare(reference)

        assert held(reference, "parameters") + held(reference, "masters") == pytest.approx(1 / 4, rel=0.05)
        assert held(trained, "parameters") + held(trained, "masters") >= 1 / 2


def test_a_rank_that_evaluates_alone_gets_the_first_ranks_buffers_when_it_trains_again():
    results = []
    for make in (ours, lambda: accelerate.Accelerator(cpu=True)):
        with new_script():
            accelerator, model = make(), network()
            wrapped, optimizer = accelerator.prepare(model, sgd(model.parameters()))
            step(accelerator, wrapped, optimizer)
            if dist.get_rank() == 0:
                with torch.no_grad():  # DDP's wrapper would wait for the others
                    (wrapped if make is ours else model).eval()(torch.ones(2, 5))
                wrapped.train()
            dist.barrier()
            step(accelerator, wrapped, optimizer, 1)
            results.append(dict(model.named_buffers()))
    assert_same(*results)


@pytest.mark.ranks(2, seconds=40)  # less than a rank waits for one that may still come
def test_ranks_that_make_different_calls_each_go_on_alone(tmp_path):
    with new_script():
        accelerator, model = ours(), mlp(5, 2)
        expected = model[0].weight.detach().clone()
        accelerator.prepare(model, sgd(model.parameters()))
        if dist.get_rank() == 0:
            accelerator.save_state(tmp_path)
        else:
            with GatheredParameters([model[0].weight]):
                assert_same(model[0].weight.detach().clone(), expected)
        dist.barrier()
        assert (tmp_path / "optimizer.bin").exists()


@pytest.mark.ranks(2, fresh=True)
def test_training_on_is_refused_on_every_rank_after_an_edit_that_one_made():
    with pytest.raises(ZeroshardError, match=r"0\.weight was cast, resized, or edited"), new_script():
        accelerator, model = ours(), mlp(5, 2)
        wrapped, optimizer = accelerator.prepare(model, sgd(model.parameters()))
        step(accelerator, wrapped, optimizer)
        if dist.get_rank() == 0:
            model[0].weight.data.add_(1)
        dist.barrier()
        step(accelerator, wrapped, optimizer)


def test_fsdp_is_refused_with_the_stage_that_replaces_it(tmp_path):
    with new_script(), pytest.raises(ZeroshardError, match=r"`fsdp` cannot be combined.*stage=2"):
        Trainer(mlp(5, 2), TrainingArguments(tmp_path, fsdp="shard_grad_op", use_cpu=True))
    with new_script(), pytest.raises(ZeroshardError, match=r"ACCELERATE_USE_FSDP.*stage=3"):
        os.environ["ACCELERATE_USE_FSDP"] = "true"
        Accelerator()
