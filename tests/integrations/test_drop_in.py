"""`zeroshard launch --drop-in`, and what the launcher says when nothing is sharded."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.frameworks import assert_same
from support.launching import SCRIPTS, launch, stage_3

SCRIPT = SCRIPTS / "for_stock.py"


@pytest.fixture(scope="module")
def under_ddp(tmp_path_factory):
    """The pretrained model's folder, the job's, and what it printed. It is given a file that it cannot use."""
    folder = tmp_path_factory.mktemp("ddp")
    sizes = {"vocab_size": 29, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    model.save_pretrained(folder / "pretrained")
    return (
        folder / "pretrained",
        folder,
        launch("--config", stage_3(folder), SCRIPT, folder / "pretrained", folder=folder),
    )


@pytest.mark.long
def test_a_config_that_the_script_never_uses_is_named_once(under_ddp):
    assert under_ddp[2].count("zero3.json has not been used. It has sharded nothing. Add --drop-in") == 1


@pytest.mark.parametrize("source", ["the launcher's", "the script's"])
@pytest.mark.long
def test_stock_trainer_and_accelerator_shard_and_give_ddps_weights(tmp_path, under_ddp, source):
    pretrained, theirs, _ = under_ddp
    file = stage_3(tmp_path, gradient_accumulation_steps="auto")
    arguments = ["--config", file, SCRIPT, pretrained] if source == "the launcher's" else [SCRIPT, pretrained, file]
    printed = launch("--drop-in", *arguments, folder=tmp_path)

    for name in ("trainer", "accelerate"):
        assert_same(*(load_file(folder / name / "model.safetensors") for folder in (tmp_path, theirs)))
    assert printed.count("stage 3 on 2 ranks") == 2 and "warning: " not in printed
    # Loaded in shards; but whole if it is never prepared, or if one rank loads it alone.
    assert "kinds: StagedParameter StagedParameter StagedParameter Parameter Parameter" in printed
    assert b"zeroshard" not in (tmp_path / "trainer" / "training_args.bin").read_bytes()


def test_with_nothing_to_take_over_it_says_so_and_imports_nothing(tmp_path):
    (tmp_path / "plain.py").write_text("import sys\nassert 'torch' not in sys.modules\n")

    assert "the drop-in has found nothing to take over" in launch("--drop-in", "plain.py", folder=tmp_path, ranks=1)


def test_what_deepspeed_has_beyond_that_imports_and_raises_by_name_when_it_is_used(tmp_path):
    lines = [
        "import argparse, deepspeed",
        "from deepspeed.pipe import PipelineModule",
        "from deepspeed.ops.adam import FusedAdam",
        "parser = argparse.ArgumentParser()",
        "parser.add_argument('--local_rank', type=int, default=-1)",
        "assert parser.parse_args().local_rank == 0 and not isinstance(parser, PipelineModule)",
        "PipelineModule([])",
    ]
    (tmp_path / "script.py").write_text("\n".join(lines))

    printed = launch("--drop-in", "script.py", folder=tmp_path, ranks=1, check=False)
    assert "deepspeed.pipe.PipelineModule is not among the parts of DeepSpeed that zeroshard has" in printed
