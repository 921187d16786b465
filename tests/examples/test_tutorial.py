"""Follows the tutorial: saves its script, applies its changes and runs its commands, in their order.

The model is a tiny GPT-2. With ZEROSHARD_TEST_PRETRAINED=1 it is the tutorial's own, which is downloaded.
"""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs" / "guides" / "tutorial.md"
PRETRAINED = "distilbert/distilgpt2"


def tiny_model_in(folder):
    import transformers

    words = ["[UNK]", "[CLS]", "[SEP]", "the", "a", "of", "is", "in", "object", "."]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=16, n_layer=2, n_head=2, initializer_range=0.3)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


def changed(script, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] in f" {sign}") for sign in "-+")
    assert script.count(old) == 1, old
    return script.replace(old, new)


def run(commands, folder):
    """Commands for several hosts run at once, and others one after another. Returns what each has printed."""
    if "node0" in commands:
        with socket.create_server(("127.0.0.1", 0)) as free:
            commands = commands.replace("--address node0", f"--address 127.0.0.1 --port {free.getsockname()[1]}")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    jobs, printed = [], []
    for command in commands.splitlines():
        jobs.append(subprocess.Popen(command, shell=True, cwd=folder, env=environment, stdout=subprocess.PIPE))
        if "--host-rank 0" not in command:
            printed += [job.communicate(timeout=200)[0].decode() for job in jobs]
            assert [job.returncode for job in jobs] == [0] * len(jobs), command
            jobs = []
    return printed


@pytest.mark.long
@pytest.mark.timeout(900)
def test_every_run_of_the_tutorial_has_the_plain_scripts_norms(tmp_path):
    text = TUTORIAL.read_text()
    if not os.environ.get("ZEROSHARD_TEST_PRETRAINED"):
        text = text.replace(PRETRAINED, tiny_model_in(tmp_path / "tiny"))
    script, printed = "", []
    for language, block in re.findall(r"^```(python|diff|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "sh":
            (tmp_path / "train.py").write_text(script)
            printed += run(block, tmp_path)
        else:
            script = block if language == "python" else changed(script, block)

    print(*printed, sep="\n")
    found = [re.findall(r"step (\d+): gradient norm (\S+)", each) for each in printed]
    plain, *later = [{int(step): float(norm) for step, norm in norms} for norms in found if norms]
    assert [list(norms) for norms in later] == [list(plain), list(plain), [0, 1, 2], [3, 4], [5, 6, 7]]
    for norms in later:
        assert norms == pytest.approx({step: plain[step] for step in norms}, abs=0.011)
    assert (tmp_path / "finetuned" / "model.safetensors").exists()
