import contextlib
import functools
import io
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from support.frameworks import held, new_script

pytestmark = pytest.mark.ranks(2, seconds=120)
EXAMPLES = Path(__file__).parents[2] / "examples"


def lenet(arguments, **replaced):
    """The model that the example trains when it is launched with the YAML file."""
    with new_script(), mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        os.environ["ZEROSHARD_CONFIG"] = str(EXAMPLES / "zero3.yaml")
        main = runpy.run_path(str(EXAMPLES / "lenet_accelerate.py"))["main"]
        training, test = main.__globals__["digits"]()
        few = {"digits": lambda: (training, [part[:4] for part in test])}  # 16 bits are slow on some CPUs
        with mock.patch.dict(main.__globals__, few | replaced):
            return main(f"--batch 4 {arguments}".split())


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("fp16", 0.1), ("bf16", 0.3)])
def test_lenet_trains_from_the_yaml_file_as_under_ddp_in_fp32(precision, error):
    ddp = functools.partial(accelerate.Accelerator, cpu=True)
    start, plain = (lenet(f"--steps {steps}", Accelerator=ddp) for steps in (0, 3))
    sharded = lenet(f"--steps 3 --precision {precision}")
    assert 0 < held(sharded, "parameters") + held(sharded, "masters") < 0.6
    start, plain, sharded = (
        torch.cat([value.flatten() for value in model.state_dict().values()]) for model in (start, plain, sharded)
    )
    assert (sharded - plain).norm() < error * (plain - start).norm()


def test_gpt2_is_fine_tuned_and_saved(tmp_path):
    if dist.get_rank() == 0:
        tokenizer = transformers.GPT2Tokenizer(vocab={letter: at for at, letter in enumerate("abc")}, merges=[])
        sizes = {"vocab_size": 4, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=3, eos_token_id=3))
        for part in (tokenizer, model):
            part.save_pretrained(tmp_path / "start")
        (tmp_path / "text").write_text("aaab" * 100)
    dist.barrier()
    arguments = f"--model {tmp_path}/start --text {tmp_path}/text --output {tmp_path}/out --steps 20 --length 8"
    command = ["finetune_gpt2.py", *arguments.split(), "--eval-samples", "4"]
    with new_script(), mock.patch.object(sys, "argv", command), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / command[0]), run_name="__main__")
    if dist.get_rank() == 0:
        before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed.getvalue()).groups())
        assert after < before
        start, end = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("start", "out"))
        assert not torch.equal(start.lm_head.weight, end.lm_head.weight)
