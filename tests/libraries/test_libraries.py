"""TRL, sentence-transformers and diffusers under `--drop-in` at stage 3, against the same script under DDP."""

import functools
import json
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support.frameworks import assert_same
from support.launching import launch
from support.models import prepared, train
from support.oracle import ShardedRun, matches_oracle

import zeroshard

SCRIPT = Path(__file__).with_name("script.py")
CASES = ["sft", "sft-lora", "dpo", "dpo-lora", "grpo", "grpo-lora", "embeddings", "diffusion"]
pytestmark = pytest.mark.timeout(700)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    runpy.run_path(str(SCRIPT))["make_models"](folder)
    launch(SCRIPT, folder, *CASES, folder=folder / "ddp", seconds=300)
    printed = launch("--drop-in", "--set", "stage=3", SCRIPT, folder, *CASES, folder=folder / "ours", seconds=300)
    assert printed.count("stage 3 on 2 ranks") == len(CASES) + 2  # DPO and GRPO have a reference model too
    return folder


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_under_ddp(folder, case):
    files = [path.relative_to(folder / "ddp") for path in (folder / "ddp" / case / "final").rglob("*.safetensors")]
    assert files
    for file in files:
        assert_same(load_file(folder / "ours" / file), load_file(folder / "ddp" / file))


@pytest.mark.parametrize("case", CASES[:-1])
def test_the_losses_and_norms_are_those_under_ddp(folder, case):
    def logged(side):
        history = json.loads((folder / side / case / "trainer_state.json").read_text())["log_history"]
        return [entry[key] for entry in history for key in ("loss", "grad_norm", "eval_loss") if key in entry]

    assert_same(logged("ours"), logged("ddp"), tolerance=1e-4)
    assert any(logged("ours"))


@pytest.mark.ranks(2, seconds=120)
def test_an_export_of_a_diffusers_model_is_what_save_pretrained_writes(tmp_path):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    torch.manual_seed(0)
    model = diffusers.UNet2DModel(**blocks, block_out_channels=[8], norm_num_groups=2)
    theirs = tmp_path / f"theirs-{torch.distributed.get_rank()}"
    model.save_pretrained(theirs)
    zeroshard.prepare(model, stage=3)
    zeroshard.export(tmp_path / "one", model)
    zeroshard.export(tmp_path / "several", model, max_shard_size=10_000)

    weights = "diffusion_pytorch_model.safetensors"
    assert_same(load_file(tmp_path / "one" / weights), load_file(theirs / weights), tolerance=0)
    assert json.loads((tmp_path / "one" / "config.json").read_text()) == json.loads(
        (theirs / "config.json").read_text()
    )
    assert_same(dict(type(model).from_pretrained(tmp_path / "several").state_dict()), load_file(theirs / weights))


@pytest.mark.ranks(2, seconds=120)
@pytest.mark.parametrize(("stage", "precision"), [(3, "fp32"), (3, "bf16"), (2, "bf16")])
def test_trls_chunked_loss_gives_the_unsharded_result_and_gathers_the_head_once(stage, precision):
    import transformers
    from trl.trainer.utils import add_fused_lm_head

    def loss(run, model, **fused):
        torch.distributed.barrier()  # or what a faster rank reads for this step counts in the step before
        tokens = run.tokens(60, 2, 6)
        return model(input_ids=tokens, labels=tokens, **fused).loss

    def loop(run, is_fused=True):
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=60, use_cache=False, **sizes))
        add_fused_lm_head(model)
        fused = functools.partial(loss, fused_lm_head=is_fused and run.sharded)
        return train(run, *prepared(run, model), fused, steps=4)

    def sent(run):
        return zeroshard.step_report(run.models[0]).steps[-1].bytes_sent

    with mock.patch.dict(os.environ, ZEROSHARD_SHARED_MEMORY="0"):
        fused = matches_oracle(loop, 1e-5 if precision == "fp32" else 0.02, stage=stage, precision=precision)
        loop(ordinary := ShardedRun(stage=stage, precision=precision), is_fused=False)
    assert sent(fused) <= 1.02 * sent(ordinary)
