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


def test_a_pickled_wrapper_calls_its_module():
    forward = named("zeroshard.engine.engine", "_forward_of")(nn.ReLU())
    assert forward(torch.tensor([-1.0, 2.0])).tolist() == [0.0, 2.0]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("zeroshard.optim.scaler", "DynamicGradScaler"),
        ("zeroshard.optim.adam", "HybridAdam"),
        ("zeroshard.config", "Config"),
    ],
)
def test_public_classes_are_found_under_their_old_names(module, name):
    assert named(module, name) is getattr(zeroshard, name)
