import copy
import dataclasses
import math
import pickle

import pytest
from torch import nn

from zeroshard import Config, ZeroshardError, configfile
from zeroshard.config import resolve


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "ds.json"
    path.write_text('{"zero_optimization": {"stage": 3}, "fp16": {"enabled": true, "loss_scale": 8}}')
    return path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": 3}, "no option `stages`. Did you mean `stage`"),
        ({"file": "ds.json"}, "Config.from_file"),
        ({"device": "gpu"}, 'such as "cuda"'),
        ({"device": "meta"}, "device='meta'"),
        ({"device": True}, "device=True"),
        ({"stage": 4}, "one of 0, 1, 2, 3"),
        ({"stage": True}, "stage=True"),
        ({"precision": "bfloat16"}, "Did you mean 'bf16'"),
        ({"overlap": 1}, "overlap=1"),
        ({"recompute": "ofload"}, "Did you mean 'offload'"),
        ({"timeout": 0}, "timeout=0"),
        ({"max_grad_norm": -1}, "above 0"),
        ({"max_grad_norm": math.nan}, "above 0"),
        ({"loss_scale": math.inf}, "finite"),
        ({"shard_size": 2.0}, "number of ranks"),
        ({"stage": 0, "shard_size": 2}, "contradicts stage=0"),
        ({"units": ["Block"]}, "module classes"),
        ({"units": []}, "module classes"),
        ({"process_group": 0}, "process group"),
        ({"memory_budget": "lots"}, "300MB"),
        ({"offload_dir": 3}, "folder"),
        ({"offload_params": "cpu"}, "needs stage=3"),
        ({"offload_optimizer": "disk"}, "Set offload_dir"),
        ({"offload_optimizer": "cpu", "memory_budget": "1GB"}, "contradicts memory_budget"),
    ],
)
def test_a_bad_option_is_refused_with_the_fix(options, message):
    with pytest.raises(ZeroshardError, match=message):
        Config(**options)


def test_a_config_is_a_frozen_value(file):
    assert Config(units=nn.Linear) == Config(units=[nn.Linear])
    config = Config.from_file(file)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.stage = 1
    plain = Config(stage=3, precision="fp16", loss_scale=8.0, max_grad_norm=1.0)
    assert (config, hash(config), repr(config)) == (plain, hash(plain), repr(plain))
    for twin in (copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert (twin, twin.file) == (config, config.file)


def test_keywords_override_a_config_or_a_path(file):
    assert resolve(None, {"stage": 1}) == Config(stage=1)
    assert resolve(Config(stage=3, overlap=False), {"stage": 1}) == Config(stage=1, overlap=False)
    assert resolve(str(file), {"stage": 1}) == dataclasses.replace(Config.from_file(file), stage=1)
    with pytest.raises(ZeroshardError, match="config is a dict"):
        resolve({"stage": 1}, {})


def test_a_files_loss_scale_comes_and_goes_with_fp16(file):
    assert resolve(file, {"precision": "bf16"}).loss_scale is None
    assert resolve(file, {"precision": "bf16", "loss_scale": 2}).loss_scale == 2
    file.write_text('{"fp16": {"enabled": "auto", "loss_scale": 8}}')
    assert resolve(file, {}).loss_scale is None
    assert resolve(file, {"precision": "fp16"}).loss_scale == 8


def test_the_launchers_file_is_used_when_no_config_is_given(file, monkeypatch):
    for name, value in configfile.hand_on(configfile.read(file)).items():
        monkeypatch.setenv(name, value)
    assert resolve(None, {}) == Config.from_file(file)
    assert resolve(None, {"stage": 1}).stage == 1
    assert resolve(Config(), {}) == Config()
