"""Exports open without zeroshard."""

import copy
import json
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.checkpoints import Net, Training, assert_same, names_in, on_first_rank, refused
from support.models import LanguageModel, mlp, prepared, train
from support.on_device import arange
from support.oracle import ShardedRun
from support.paths import DEVICE
from support.ranks import Job, on_ranks

import zeroshard
from zeroshard.checkpoint import first_rank
from zeroshard.cli.main import main


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{"stage": 0}, {"precision": "bf16"}, {"offload_params": "disk"}], ids=str)
def test_an_export_is_the_state_dict_and_the_command_writes_the_same(tmp_path, options):
    options = options | ({"offload_dir": tmp_path / "offload"} if "offload_params" in options else {})
    training = Training(make_model=lambda: Net().to(memory_format=torch.channels_last), **options).steps(1)
    training.model.counting = torch.nn.Identity()
    training.save(tmp_path / "checkpoint")

    zeroshard.export(tmp_path / "live", training.model)

    exported = load_file(tmp_path / "live" / "model.safetensors")  # on every rank: none returns early
    assert_same(exported, on_first_rank(lambda: dict(training.model.state_dict())))
    assert on_first_rank(lambda: main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "later")])) == 0
    assert contents(tmp_path / "later") == contents(tmp_path / "live")


@pytest.mark.ranks(1)
def test_extra_state_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(zeroshard.ZeroshardWarning, match=r"leaves out counting\._extra_state"):
        zeroshard.export(tmp_path / "net.safetensors", Training().model, dtype=torch.float16)

    exported = load_file(tmp_path / "net.safetensors")
    assert names_in(tmp_path) == ["net.safetensors"]
    assert {tensor.dtype for tensor in exported.values()} == {torch.float16, torch.int8, torch.int64}


@pytest.mark.ranks(2)
def test_rank_0_may_export_alone_and_training_goes_on(tmp_path):
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, LanguageModel(tied=True))
    expected = copy.deepcopy(dict(model.state_dict()))

    if run.rank == 0:
        zeroshard.export(tmp_path / "alone", model)
    zeroshard.export(tmp_path / "together", model)
    train(run, model, optimizer, steps=1)

    for name in ("alone", "together"):
        assert_same(load_file(tmp_path / name / "model.safetensors"), expected)


@pytest.mark.ranks(2)
def test_another_rank_alone_is_told_so_but_waits_for_a_slow_rank_0(tmp_path):
    run = ShardedRun(stage=3)
    model, optimizer = prepared(run, mlp())

    with mock.patch.object(first_rank, "_SECONDS_ELSEWHERE", 0.3):
        if run.rank == 1:
            with refused("rank 0 has not called it"):
                zeroshard.export(tmp_path, model)
        train(run, model, optimizer, steps=1)
        time.sleep(0 if run.rank else 1)
        zeroshard.export(tmp_path, model)

    assert_same(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


def test_it_works_after_the_process_group_is_destroyed(tmp_path):
    def script():
        model, _ = zeroshard.prepare(mlp(), stage=3, device=DEVICE)
        expected = dict(model.state_dict())
        dist.destroy_process_group()
        zeroshard.export(tmp_path, model)
        assert_same(load_file(tmp_path / "model.safetensors"), expected)

    with Job(2) as job:
        job.run(script)


@pytest.mark.ranks(2)
def test_a_new_export_replaces_the_old_whole_or_not_at_all(tmp_path):
    model, _ = zeroshard.prepare(mlp(), stage=3, device=DEVICE)
    on_first_rank(lambda: (tmp_path / "tokenizer.json").write_text("{}"))
    zeroshard.export(tmp_path, model)
    zeroshard.export(tmp_path, model, max_shard_size="1KB")
    index, split = json.loads((tmp_path / "model.safetensors.index.json").read_text()), contents(tmp_path)

    assert set(split) == {*index["weight_map"].values(), "model.safetensors.index.json", "tokenizer.json"}
    assert len(split) > 3
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert_same({k: load_file(tmp_path / file)[k] for k, file in index["weight_map"].items()}, dict(model.state_dict()))

    model[4].bias.data.fill_(1e6)
    for options, complaint in [
        ({"dtype": "fp16"}, r"4\.bias has values too large for fp16"),
        ({"dtype": torch.int8}, "cannot be exported as torch.int8"),
        ({"max_shard_size": "big"}, "is no size"),
    ]:
        with refused(complaint):
            zeroshard.export(tmp_path, model, **options)
    assert on_first_rank(lambda: contents(tmp_path)) == split

    zeroshard.export(tmp_path, model)
    assert names_in(tmp_path) == ["model.safetensors", "tokenizer.json"]


SIZES = {"vocab_size": 31, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MIXTURE = {"intermediate_size": 24, "num_key_value_heads": 2, "num_local_experts": 3}


@pytest.mark.parametrize(("family", "settings"), [("gpt2", {}), ("mixtral", MIXTURE)])
def test_from_pretrained_gives_the_same_logits(tmp_path, family, settings):
    def script():
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(family, **SIZES, **settings, bos_token_id=0, eos_token_id=0)
        model, tokens = AutoModelForCausalLM.from_config(config).to(DEVICE), arange(7)[None]
        model.generation_config.max_new_tokens = 5
        model, optimizer = zeroshard.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5), stage=3)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        zeroshard.save(tmp_path / "checkpoint", model, optimizer)
        zeroshard.export(tmp_path / "live", model, max_shard_size="10KB")
        expected = model.eval()(tokens).logits.detach()

        opened, report = AutoModelForCausalLM.from_pretrained(tmp_path / "live", output_loading_info=True)
        assert not any(report.values()), report
        torch.testing.assert_close(opened(tokens.cpu()).logits, expected.cpu())
        assert (opened.lm_head.weight is opened.get_input_embeddings().weight) == config.tie_word_embeddings
        assert opened.generation_config.max_new_tokens == 5

        on_first_rank(lambda: main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "half"), "--dtype", "bf16"]))
        halved = AutoModelForCausalLM.from_pretrained(tmp_path / "half", dtype="auto")
        assert_same(dict(halved.state_dict()), {key: value.bfloat16() for key, value in opened.state_dict().items()})
        assert ("lm_head.weight" in load_file(tmp_path / "half" / "model.safetensors")) != config.tie_word_embeddings

    on_ranks(2, script, seconds=150)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_a_save_and_an_export_keep_the_permissions_of_what_they_replace(tmp_path, mode):
    model, optimizer = prepared(ShardedRun(stage=3), mlp())

    def write(max_shard_size):
        zeroshard.save(tmp_path / "checkpoint", model, optimizer)
        zeroshard.export(tmp_path / "export", model, max_shard_size=max_shard_size)
        return [path for path in tmp_path.glob("*/*") if not path.name.endswith("index.json")]

    earlier = write("1GB")
    on_first_rank(lambda: [path.chmod(mode) for path in earlier])
    later = write(1000)  # under other names
    assert len(later) > len(earlier) and {path.stat().st_mode & 0o777 for path in later} == {mode}
