"""Run whole programs on null GPUs, from their command lines."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.launching import launch, stage_3

from nullcuda import runtime

HERE = Path(__file__).parent
LLAMA_8B_PARAMETERS, LLAMA_8B_EMBEDDING = 8_030_261_248, 128256 * 4096


def python(*arguments, seconds=150, folder=None, **environment):
    """Run Python to its end, and return its standard output."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=seconds)
    assert ended.returncode == 0, (ended.stdout + ended.stderr)[-6000:]
    return ended.stdout


def test_the_demo_trains_to_its_end_on_two_gpus():
    without_cudnn = {"TORCH_CUDNN_SDPA_DEPRIORITIZED": "1"}
    result = json.loads(python("-m", "zeroshard", "demo", "--ranks", 2, "--steps", 4, "--json", **without_cudnn))

    assert (result["device"], result["precision"], result["stage"], result["ranks"]) == ("cuda", "bf16", 3, 2)
    assert len(result["losses"]) == 4 and result["sample"]
    for rank in result["memory"]:
        assert rank["model_state_bytes"] < 0.6 * result["unsharded_model_state_bytes"]
        assert rank["model_state_bytes"] < rank["peak_bytes"]


def train_with_the_trainer(folder, *checkpoint):
    """Return what each rank saw."""
    folder.mkdir()
    file = stage_3(folder, bf16={"enabled": "auto"}, gradient_accumulation_steps="auto")
    launch("--drop-in", HERE / "scripts" / "for_trainer.py", file, *checkpoint, folder=folder)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.timeout(320)
def test_the_stock_trainer_shards_on_gpus_saves_resumes_and_generates(tmp_path):
    from safetensors.torch import load_file

    first = train_with_the_trainer(tmp_path / "first")
    resumed = train_with_the_trainer(tmp_path / "resumed", tmp_path / "first" / "out" / "checkpoint-2")

    for rank in range(2):
        assert first[rank]["steps"] == [1, 2, 3, 4] and resumed[rank]["steps"] == [3, 4]
        assert first[rank]["at the start"] == {"has moments": False, "scheduler's step": 0}
        assert resumed[rank]["at the start"] == {"has moments": True, "scheduler's step": 2}
        for seen in (first[rank], resumed[rank]):
            assert "nccl" in seen["backend"] and seen["stage"] == 3 and seen["devices"] == [f"cuda:{rank}"]
            for kind, whole_bytes in {"parameters": 4, "optimizer": 8}.items():
                half = whole_bytes * seen["parameters"] / 2
                assert seen["bytes"][kind] == pytest.approx({"device": half, "cpu": 0, "disk": 0}, rel=0.02)
            assert seen["generated"] == [[2, length, f"cuda:{rank}"] for length in (6, 7, 8)]
    saved = load_file(tmp_path / "resumed" / "out" / "model.safetensors")
    assert sum(tensor.numel() for tensor in saved.values()) == resumed[0]["parameters"]


def test_llama_8b_steps_at_stage_3_in_little_more_than_its_share_of_the_model_state():
    printed = python(HERE / "peak.py", "llama8b", 8, 128)
    allocated, products = re.fullmatch(r"(\S+) GB allocated, .* (\d+) products\n", printed).groups()

    # An fp32 weight, its gradient and Adam's two moments take 16 bytes.
    share = 16 * LLAMA_8B_PARAMETERS / 8
    # The largest layer is whole for a moment: its weight and gradient in bf16, and that gradient in fp32 to be summed.
    in_flight = (2 + 2 + 4) * LLAMA_8B_EMBEDDING
    # For each token, a block keeps fewer than 30 times its width in bf16, and the loss has the logits thrice in fp32.
    activations = 128 * (32 * 30 * 4096 * 2 + 3 * 128256 * 4)
    assert share < float(allocated) * 1e9 < share + in_flight + activations
    assert int(products) == 3 * (32 * 7 + 1), "each linear layer takes one product in forward, and two in backward"


@pytest.mark.parametrize(
    ("model", "ranks", "tokens", "options"),
    [
        ("qwen0.6b", 8, 8192, {"stage": 2}),
        pytest.param("llama8b", 8, 4096, {"stage": 3}, marks=pytest.mark.long),
        pytest.param("llama8b", 64, 16384, {"stage": 3, "recompute": "offload"}, marks=pytest.mark.long),
        pytest.param("llama3b", 1, 1024, {"stage": 3, "compact_state": True}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_the_plan_is_within_a_tenth_of_the_allocators_peak(model, ranks, tokens, options, tmp_path):
    saving = "c.architectures = [type(c).__name__.replace('Config', 'ForCausalLM')]; c.save_pretrained(sys.argv[2])"
    python("-c", f"import sys, models; c = models.CONFIGS[sys.argv[1]]; {saving}", model, tmp_path, folder=HERE)
    arguments = "--model", tmp_path, "--ranks", ranks, "--tokens", tokens, "--precision", "bf16", "--json"
    set_ups = json.loads(python("-m", "zeroshard", "plan", *arguments))["set_ups"]
    (planned,) = (each["peak_bytes"] for each in set_ups if each["options"] == options)
    printed = python(HERE / "peak.py", model, ranks, tokens, *(f"{name}={value!r}" for name, value in options.items()))
    assert planned == pytest.approx(1e9 * float(printed.split()[0]), rel=0.1)


@pytest.mark.long
def test_a_budget_leaves_room_for_the_allocators_gaps():
    """The logits are an eighth of this card, and a few kept tensors can cut up their cached block."""
    printed = python(HERE / "peak.py", "qwen0.6b", 8, 4096, "recompute='auto'", NULL_GB="14")
    assert re.search(r"on the device: \d+; blocks kept: \d+, recomputed: \d+", printed), printed


def test_a_recording_has_a_steps_collectives_costs_and_waits(tmp_path):
    """record.py reaches into the engine, so a change there can break it."""
    if not runtime.costs_path().exists():
        pytest.skip("needs the null runtime to be built with COSTS=1")
    sizes = {"vocab_size": 512, "hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 2}
    (tmp_path / "small").mkdir()
    (tmp_path / "small" / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes))

    python(HERE / "record.py", ".", "ours-3:small:16:16:64", "fsdp-3:small:16:16:64", folder=tmp_path)

    ours, theirs = (np.load(tmp_path / f"{system}_small_16_16_64.npy") for system in ("ours-3", "fsdp-3"))
    in_linear_layers = 2 * (4 * 4096 * 4096 + 3 * 4096 * 8192) + 4096 * 512
    for calls in (ours, theirs):
        kinds = calls[:, runtime.KIND]
        assert calls[kinds == runtime.BLAS, runtime.B].sum() == pytest.approx(6 * 64 * in_linear_layers, rel=0.01)
        assert calls[kinds == runtime.ALL_GATHER, runtime.A].sum() >= 2 * in_linear_layers
    assert runtime.EXCHANGE in ours[ours[:, runtime.KIND] == runtime.MARK, runtime.A]
