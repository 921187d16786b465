"""What a pickle from an earlier release may name must stay where that release had it."""

import pickle

import pytest
import torch
from torch import nn

import zeroshard


def named(module, name):
    return pickle.loads(f"c{module}\n{name}\n.".encode())


def test_a_pickled_models_hooks_do_nothing():
    assert named("zeroshard.engine.attachments", "Inert")()(nn.Identity(), ()) is None


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("zeroshard.engine.engine", "_forward_of"),
        ("zeroshard.engine.interop.ddp", "forward_of"),
        ("zeroshard.engine.attachments", "forward_of"),
    ],
)
def test_a_pickled_wrapper_calls_its_module(module, name):
    forward = named(module, name)(nn.ReLU())
    assert forward(torch.tensor([-1.0, 2.0])).tolist() == [0.0, 2.0]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("zeroshard.optim.scaler", "DynamicGradScaler"),
        ("zeroshard.scaler", "DynamicGradScaler"),
        ("zeroshard.optim.adam", "HybridAdam"),
        ("zeroshard.config", "Config"),
    ],
)
def test_public_classes_are_found_under_their_old_names(module, name):
    assert named(module, name) is getattr(zeroshard, name)


def test_a_pickled_config_finds_the_classes_of_its_file(tmp_path):
    """Trainer pickles its arguments into each checkpoint."""
    (tmp_path / "config.json").write_text('{"zero_optimization": {"stage": 2}}')
    file = zeroshard.Config.from_file(tmp_path / "config.json").file
    assert type(file) is named("zeroshard.configfile.record", "ConfigFile")
    assert type(file.account) is named("zeroshard.configfile.account", "Account")
