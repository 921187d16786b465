"""`save(frozen=False)`, and checkpoints within a framework's folder."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support.frameworks import assert_same
from support.paths import DEVICE
from torch import nn

import zeroshard
from zeroshard import ZeroshardWarning
from zeroshard.checkpoint.exporting import export_checkpoint

pytestmark = pytest.mark.ranks(2)


def adapted(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(5, 300).requires_grad_(False), nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 1)
    )
    model.to(DEVICE)
    return model, torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)


def train(model, optimizer):
    model(torch.ones(2, 5, device=DEVICE)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("stages", [(3, 2), (0, 3)], ids=str)
def test_frozen_weights_are_left_out_and_a_load_leaves_them_as_they_are(tmp_path, stages):
    plain = adapted(0)
    saved = zeroshard.prepare(*adapted(0), stage=stages[0])
    for pair in (plain, saved):
        train(*pair)
    zeroshard.save(tmp_path, *saved, frozen=False)
    resumed = zeroshard.prepare(*adapted(1), stage=stages[1])
    zeroshard.load(tmp_path, *resumed)
    plain[0][:2].load_state_dict(adapted(1)[0][:2].state_dict())
    for pair in (plain, resumed):
        train(*pair)

    assert_same(dict(resumed[0].state_dict()), dict(plain[0].state_dict()))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 100_000  # the frozen ones take 368,000
    assert json.loads((tmp_path / "zeroshard.json").read_text())["version"] == 4


def test_an_export_finds_the_shards_in_a_trainers_folder_and_says_what_they_lack(tmp_path):
    model, _ = zeroshard.prepare(*adapted(0), stage=3)
    zeroshard.save(tmp_path / "checkpoint-8" / "zeroshard", model, frozen=False)
    out = tmp_path / f"export-{torch.distributed.get_rank()}"
    with pytest.warns(ZeroshardWarning, match="without frozen weights"):
        export_checkpoint(tmp_path / "checkpoint-8", out)

    assert_same(
        load_file(out / "model.safetensors"), {f"2.{k}": v.cpu() for k, v in adapted(0)[0][2].state_dict().items()}
    )
