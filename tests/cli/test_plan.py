"""`zeroshard plan`. tests/engine/test_footprint.py holds its figures to those measured on real ranks."""

import json

import pytest

from zeroshard.cli.main import main

PAPER = ["--params", "7.5e9", "--ranks", "64", "--precision", "bf16"]


def plan(capsys, *arguments):
    assert main(["plan", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_agrees_with_the_zero_paper(capsys):
    stages = plan(capsys, *PAPER)["stages"]
    assert [row["model_state_bytes"] / 1e9 for row in stages[1:]] == pytest.approx([31.4, 16.6, 1.9], rel=0.03)
    # The paper sends gradients in 16 bits, as the CPU does. On GPUs they take 4 bytes, beside the weights' 2 or 4.
    on_cpus = plan(capsys, *PAPER, "--device", "cpu")["stages"]
    assert on_cpus[3]["traffic_bytes"] == pytest.approx(1.5 * on_cpus[2]["traffic_bytes"])
    assert [row["traffic_bytes"] for row in stages[2:]] == pytest.approx([n * 7.5e9 * 63 / 64 for n in (6, 8)], 1e-3)


@pytest.mark.parametrize(
    ("memory", "options"),
    [
        ("80GB", {"stage": 2}),
        ("16GB", {"stage": 3}),
        ("4GB", {"stage": 3, "offload_optimizer": "cpu"}),
        ("100MB", None),
    ],
)
def test_it_recommends_the_fastest_that_fits(capsys, memory, options):
    assert plan(capsys, *PAPER, "--memory", memory)["recommendation"] == options


def test_a_model_is_read_from_its_configuration_alone(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}))
    planned = plan(capsys, "--model", str(tmp_path), "--ranks", "4")
    assert planned["params"] == 124_439_808
    assert planned["stages"][3]["model_state_bytes"] == pytest.approx(4 * 124_439_808, rel=1e-3)


def test_a_files_account_is_printed_even_if_its_options_do_not_go_together(capsys, tmp_path):
    content = {"zero_optimization": {"stage": 2}, "zeroshard": {"offload_params": "cpu"}}
    (tmp_path / "ds.json").write_text(json.dumps(content))
    assert main(["plan", "--config", str(tmp_path / "ds.json"), "--params", "1B"]) != 0
    printed = capsys.readouterr()
    assert "zeroshard.offload_params = cpu" in printed.out and "needs stage=3" in printed.err


def test_a_config_file_gives_its_precision_and_its_account(capsys, tmp_path):
    (tmp_path / "ds.json").write_text('{"bf16": {"enabled": true}, "zero_optimization": {"overlap_comm": true}}')
    assert main(["plan", "--config", str(tmp_path / "ds.json"), "--params", "1B"]) == 0
    printed = capsys.readouterr().out
    assert "overlap_comm" in printed
    assert "1,000,000,000 parameters in bf16" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*PAPER, "--mesh", "tp=2", "--tokens", "8"], "Leave it out"),
        ([], "--params"),
        ([*PAPER, "--memory", "lots"], "no size"),
        ([*PAPER, "--shard-size", "7"], "does not divide"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, message):
    assert main(["plan", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_the_options_that_round_and_a_quantised_base_shrink_the_plan(capsys):
    def stage_3(*options):
        assert main(["plan", "--params", "7B", "--ranks", "8", "--precision", "bf16", "--json", *options]) == 0
        row = json.loads(capsys.readouterr().out)["stages"][3]
        return row["model_state_bytes"] * 8 / 7e9, row["traffic_bytes"] / 7e9 * 8 / 7

    assert stage_3("--compact-state") == pytest.approx((6.19, 8), abs=0.01)
    assert stage_3("--compress-traffic") == pytest.approx((17.06, 3.19), abs=0.01)
    assert 0.5625 < stage_3("--lora", "8", "--quantised", "4")[0] < 0.65


def test_a_mesh_divides_the_model_before_it_is_sharded(tmp_path, capsys):
    import transformers

    def state_at(stage, *arguments):
        assert main(["plan", "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)["stages"][stage]["model_state_bytes"]

    alone = state_at(0, "--params", "7B")
    assert state_at(0, "--params", "7B", "--mesh", "tp=4", "--ranks", "32") == pytest.approx(alone / 4, rel=0.01)
    assert state_at(3, "--params", "7B", "--mesh", "dp=8,tp=4,pp=2") == pytest.approx(alone / 64, rel=0.04)

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 8, "vocab_size": 128}
    config = transformers.MixtralConfig(num_hidden_layers=2, architectures=["MixtralForCausalLM"], **sizes)
    config.save_pretrained(tmp_path)
    experts = 2 * 8 * 3 * 64 * 256
    whole = state_at(0, "--model", str(tmp_path), "--ranks", "4")
    assert state_at(0, "--model", str(tmp_path), "--mesh", "dp=4,ep=4") == pytest.approx(whole - 12 * experts, rel=0.01)
    assert state_at(3, "--model", str(tmp_path), "--mesh", "dp=4,ep=2") == pytest.approx(whole / 4, rel=0.01)
    halved = state_at(0, "--model", str(tmp_path), "--mesh", "tp=2")  # its plan leaves the experts whole
    assert halved - 16 * experts == pytest.approx((whole - 16 * experts) / 2, rel=0.05)
    for arguments, cause in {"dp=3,tp=2 --ranks 8": "has 6 ranks", "dp=4,ep=2": "needs a --model with experts"}.items():
        assert main(["plan", "--params", "7B", "--mesh", *arguments.split()]) == 1
        assert cause in capsys.readouterr().err


LLAMA_8B = ["--params", "8.03B", "--precision", "bf16", "--memory", "80GB"]


@pytest.mark.parametrize(
    ("ranks", "tokens", "options"),
    [
        (8, 2048, {"stage": 2}),
        (8, 6144, {"stage": 3}),
        (8, 16384, {"stage": 3, "recompute": "auto"}),
        (1, 1024, {"stage": 2, "compact_state": True}),
        (8, 200_000, None),
    ],
)
def test_with_tokens_it_names_the_fastest_options_that_fit(capsys, ranks, tokens, options):
    """tests/nullcuda/test_programs.py holds the peaks to the real allocator's."""
    assert plan(capsys, *LLAMA_8B, "--ranks", str(ranks), "--tokens", str(tokens))["recommendation"] == options


def test_with_tokens_it_counts_the_host_and_the_gradients_of_earlier_passes(capsys):
    def set_ups(*arguments):
        found = plan(capsys, *LLAMA_8B, "--ranks", "8", "--tokens", "8192", *arguments)["set_ups"]
        return {tuple(each["options"].values()): each for each in found}

    once, twice = set_ups(), set_ups("--passes", "2")
    assert twice[3,]["peak_bytes"] - once[3,]["peak_bytes"] == pytest.approx(4 * 8.03e9 / 8, rel=0.01)
    assert once[3,]["host_bytes"] == 0
    assert once[3, "cpu"]["host_bytes"] == pytest.approx(18 * 8.03e9 / 8, rel=0.01)
    assert once[3, "offload"]["host_bytes"] == pytest.approx(32 * 8192 * 4096 * 2, rel=0.1)


def test_beside_compact_state_it_names_the_fastest_that_rounds_nothing(capsys):
    assert main(["plan", *LLAMA_8B, "--tokens", "1024"]) == 0
    assert "rounds no state: stage=3, offload_optimizer='cpu'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "by a trace"),
        ({"model_type": "vit"}, "by a formula"),
    ],
)
def test_it_says_whether_it_has_traced_the_model(capsys, tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", "--model", str(tmp_path), "--tokens", "512"]) == 0
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(("dtype", "nbytes"), [("bfloat16", 2), ("float32", 4)])
def test_a_frozen_base_keeps_its_checkpoints_dtype(capsys, tmp_path, dtype, nbytes):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "dtype": dtype}
    (tmp_path / "config.json").write_text(json.dumps(config))
    planned = plan(capsys, "--model", str(tmp_path), "--lora", "1", "--precision", "bf16")
    assert planned["stages"][3]["model_state_bytes"] == pytest.approx(nbytes * 124_439_808, rel=0.02)
