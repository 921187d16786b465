import lightning
import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy
from support.frameworks import assert_same, held, network, new_script, samples
from support.models import adamw, sgd
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from zeroshard.integrations.fabric import ZeroStrategy

pytestmark = pytest.mark.ranks(2, seconds=120)


def start(stage, make_optimizer=adamw, **settings):
    """A stage of None is Fabric's own DDP."""
    environment = {"cluster_environment": LightningEnvironment()}
    strategy = (
        DDPStrategy(**environment) if stage is None else ZeroStrategy(stage=stage, units=[nn.Linear], **environment)
    )
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy, **settings)
    fabric.launch()
    torch.manual_seed(0)
    with fabric.init_module():
        model = network()
    model, optimizer = fabric.setup(model, make_optimizer(model.parameters()))
    return fabric, model, optimizer


def epoch(fabric, model, optimizer):
    norms = []
    for number, (x, y) in enumerate(fabric.setup_dataloaders(DataLoader(samples(32), batch_size=4)), 1):
        with fabric.no_backward_sync(model, enabled=number % 2 == 1):
            fabric.backward(F.mse_loss(model(x), y))
        if number % 2 == 0:
            norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False))
            optimizer.step()
            optimizer.zero_grad()
    return norms, {name: param.detach().clone() for name, param in model.module.named_parameters()}


@pytest.mark.parametrize(("stage", "make_optimizer"), [(1, sgd), (3, sgd), (3, adamw)])
def test_a_loop_that_accumulates_and_clips_equals_ddp(stage, make_optimizer):
    with new_script():
        expected = epoch(*start(None, make_optimizer))
        fabric, model, optimizer = start(stage, make_optimizer)
        assert_same(epoch(fabric, model, optimizer), expected)
        assert held(model.module, "parameters") < 0.8 or stage < 3


@pytest.mark.parametrize(("saver", "loader"), [(3, None), (None, 3)])
def test_checkpoints_pass_between_it_and_ddp(tmp_path, saver, loader):
    with new_script():
        fabric, model, optimizer = start(saver)
        epoch(fabric, model, optimizer)
        fabric.save(tmp_path / "state.ckpt", {"model": model, "optimizer": optimizer})
        expected = epoch(fabric, model, optimizer)
        fabric, model, optimizer = start(loader)
        fabric.load(tmp_path / "state.ckpt", {"model": model, "optimizer": optimizer})
        assert_same(epoch(fabric, model, optimizer), expected)


def test_mixed_precision_follows_fp32_on_fp32_masters():
    with new_script():
        expected = epoch(*start(None, sgd))
        assert_same(epoch(*start(3, sgd, precision="bf16-mixed")), expected, tolerance=0.03)
