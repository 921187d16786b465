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
    [([], "--params"), ([*PAPER, "--memory", "lots"], "no size"), ([*PAPER, "--shard-size", "7"], "does not divide")],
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
