"""`zeroshard run`, the `deepspeed` command within it, and `--set`."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support.frameworks import assert_same
from support.launching import SCRIPTS, launch, stage_3, zeroshard_command

import zeroshard
from zeroshard import Config, ZeroshardError
from zeroshard.cli import deepspeed
from zeroshard.cli.main import main
from zeroshard.configfile import hand_on_options

BIN = Path(sys.executable).parent
SCRIPT = SCRIPTS / "for_any_launcher.py"
YAML = """
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: 2, offload_optimizer_device: none}
"""


def run(*arguments, folder, **options):
    return zeroshard_command("run", *arguments, folder=folder, **options)


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "deepspeed"])
@pytest.mark.long
def test_each_launcher_gives_the_weights_of_plain_pytorch_with_deepspeeds_clipping(tmp_path, launcher):
    (tmp_path / "job.yaml").write_text(YAML)
    file = stage_3(tmp_path, gradient_accumulation_steps=2)
    command = {
        "torchrun": [
            "--config",
            file,
            BIN / "torchrun",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ],
        "accelerate": [BIN / "accelerate", "launch", "--config_file", "job.yaml", "--main_process_port=0"],
        "deepspeed": ["--config", file, "deepspeed", "--num_gpus", "2"],
    }[launcher]
    printed = run("--set", "offload_optimizer=cpu", *command, SCRIPT, folder=tmp_path)

    assert "stage 3 on 2 ranks, fp32, offload_optimizer=cpu. Not stated, and so by default: clipping at 1.0" in printed
    assert "warning" not in printed
    result = torch.load(tmp_path / "result.pt")
    assert_same(result["weights"], result["plain"])
    assert result["arguments"] == ["--local_rank=0"] * (launcher == "deepspeed")


TRAINER = [
    *(SCRIPTS / "with_parsed_arguments.py", "--output_dir=out", "--max_steps=2", "--per_device_train_batch_size=2"),
    *("--gradient_accumulation_steps=2", "--max_grad_norm=0.1", "--learning_rate=0.05", "--adam_epsilon=0.01"),
]


@pytest.fixture(scope="module")
def under_ddp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    launch(*TRAINER, "--use_cpu", folder=folder)
    return load_file(folder / "out" / "model.safetensors")


@pytest.mark.parametrize("source", ["a YAML's own keys", "a YAML's file", "flags", "the script's argument"])
@pytest.mark.long
def test_trainer_finds_deepspeeds_settings_wherever_its_launcher_has_them(tmp_path, under_ddp, source):
    file = stage_3(tmp_path, gradient_accumulation_steps="auto", train_batch_size="auto")
    (tmp_path / "keys.yaml").write_text(YAML + "mixed_precision: 'no'")
    (tmp_path / "file.yaml").write_text(YAML.partition("{")[0] + f"{{deepspeed_config_file: {file}}}")
    accelerate = [BIN / "accelerate", "launch", "--main_process_port=0"]
    command = {
        "a YAML's own keys": [*accelerate, "--config_file=keys.yaml", *TRAINER],
        "a YAML's file": [*accelerate, "--config_file=file.yaml", *TRAINER],
        "flags": [*accelerate, "--use_deepspeed", "--zero_stage=3", "--num_processes=2", *TRAINER],
        "the script's argument": ["deepspeed", "--include=localhost:0,1", *TRAINER, "--deepspeed", file],
    }[source]

    assert "stage 3 on 2 ranks" in run(*command, folder=tmp_path)
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), under_ddp)


def test_the_drop_in_reaches_spawned_processes_and_nothing_outside(tmp_path):
    own = tmp_path / "site"
    own.mkdir()
    (own / "sitecustomize.py").write_text("mark = 'the user\\'s own'")
    child = "import sys, sitecustomize, importlib.metadata as m"
    child += "; print(m.version('deepspeed'), sitecustomize.mark, 'torch' in sys.modules)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}]); sys.exit(7)"
    command = [sys.executable, "-m", "zeroshard", "run", sys.executable, "-c", parent, "--set", "$(not ours)"]

    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(own)}, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (7, "0.20.4 the user's own False\n")
    outside = subprocess.run(
        [sys.executable, "-c", "import sys; print('zeroshard_drop_in' in sys.modules)"], capture_output=True
    )
    assert outside.stdout == b"False\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "There is no command"),
        (["run", "--set", "compact-stat=true", "true"], "Did you mean `compact_state`"),
        (["run", "--set", "stage=4", "true"], "--set stage=4 is refused: it must be a whole number from 0 to 3"),
        (["run", "--set", "stage", "true"], "Write stage=VALUE"),
        (["run", "--set", "units=Block", "true"], "Pass it to prepare()"),
        (["run", "--set", "stage=2", "--set", "offload_params=cpu", "true"], "offload_params needs stage=3"),
        (["launch", "--nproc_per_node", "2", "train.py"], "Use --ranks"),
        (["launch", "--num-processes=2", "train.py"], "Use --ranks"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_before_anything_runs(capsys, arguments, message):
    with mock.patch.dict(os.environ):
        assert main(arguments) == 1
    assert message in capsys.readouterr().err


def test_a_missing_command_is_named(tmp_path):
    assert "For a script, write: zeroshard run python train.py" in run("train.py", folder=tmp_path, check=False)


def job_of(*arguments, tmp_path):
    """The job that the `deepspeed` command would start, and the devices that it would leave visible."""
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfnode0 slots=4  # the first\r\n\r\nnode1 slots=4\r\n")
    options = [each.replace("HOSTS", str(tmp_path / "hosts")) for each in arguments]
    with mock.patch.object(deepspeed, "run_job") as start, mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="all"):
        deepspeed.run(deepspeed.build_parser().parse_args([*options, __file__, "--num_gpus", "9"]))
        job, command = start.call_args.args
        assert command == [__file__, "--num_gpus", "9"]
        return job.local_ranks, job.hosts, job.host_rank, job.address, job.port, os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--num_gpus=3 --master_port 1234", (3, 1, 0, "127.0.0.1", 1234, "all")),
        ("--include localhost:2,0", (2, 1, None, "127.0.0.1", 0, "0,2")),
        ("-H HOSTS --num_nodes 1", (4, 1, None, "127.0.0.1", 0, "all")),
        ("-H HOSTS --no_ssh --node_rank 1", (4, 2, 1, "node0", 29500, "all")),
        (
            "-H HOSTS --no_ssh --node_rank 1 -e node0:0@node1:3 --master_addr 10.0.0.1",
            (3, 2, 1, "10.0.0.1", 29500, "0,1,2"),
        ),
    ],
)
def test_deepspeeds_options_place_the_job(tmp_path, arguments, expected):
    assert job_of(*arguments.split(), tmp_path=tmp_path) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-H HOSTS", "no remote shell is started"),
        ("--autotuning run", "`deepspeed --autotuning` is not supported"),
        ("--bind_cores_to_rank", "`deepspeed --bind_cores_to_rank` is not supported"),
        ("--include node7:0", "names no devices of localhost"),
        ("--num_nodes 2", "needs a hostfile"),
        ("-H HOSTS --no_ssh --node_rank 0 -e node0:1", "different numbers of slots"),
    ],
)
def test_what_the_deepspeed_command_cannot_serve_is_refused_by_name(tmp_path, arguments, message):
    with pytest.raises(ZeroshardError, match=message):
        job_of(*arguments.split(), tmp_path=tmp_path)


def test_the_section_overrides_deepspeeds_keys_and_set_overrides_both(tmp_path):
    section = {
        "compact_state": True,
        "memory_budget": "20GB",
        "recompute": "offload",
        "reduce_dtype": "bf16",
        "stage": 2,
    }
    file = stage_3(tmp_path, zeroshard=section)
    stated = {"compact_state": True, "memory_budget": "20GB", "recompute": "offload", "reduce_dtype": torch.bfloat16}

    assert Config.from_file(file) == Config(stage=2, **stated)
    with mock.patch.dict(os.environ, hand_on_options(["stage=1", "Memory-Budget=none", "timeout=9"])):
        assert Config.from_file(file) == Config(**stated | {"stage": 1, "memory_budget": None, "timeout": 9})


def test_an_option_outside_the_section_is_refused_and_a_section_alone_is_no_deepspeed_config(tmp_path):
    with pytest.raises(ZeroshardError, match="Move it under `zeroshard`"):
        Config.from_file(stage_3(tmp_path, compact_state=True))
    (tmp_path / "own.yaml").write_text("zeroshard:\n  stage: 3\n")
    config = Config.from_file(tmp_path / "own.yaml")
    assert config == Config(stage=3) and not config.file.is_deepspeeds


def test_plan_takes_set(capsys):
    states = []
    for more in ([], ["--set", "compact_state=true"]):
        main(["plan", "--params", "1B", "--ranks", "4", "--json", *more])
        states.append(json.loads(capsys.readouterr().out)["stages"])
    main(["plan", "--params", "1B", "--ranks", "4", "--json", "--compact-state"])
    assert states[0] != states[1] == json.loads(capsys.readouterr().out)["stages"]


@pytest.mark.ranks(1)
def test_the_breakdown_keys_print_the_reports_every_few_steps(tmp_path):
    file = stage_3(tmp_path, wall_clock_breakdown=True, memory_breakdown=True, steps_per_print=3)
    model = torch.nn.Linear(2, 2)
    model, optimizer = zeroshard.prepare(model, torch.optim.SGD(model.parameters()), config=file)
    with mock.patch.object(sys, "stderr") as stream:
        for _ in range(4):
            model(torch.ones(2)).sum().backward()
            optimizer.step()

    printed = [call.args[0] for call in stream.write.call_args_list if call.args[0].strip()]
    assert [text.splitlines()[0] for text in printed] == [f"zeroshard: after step {step}" for step in (1, 1, 3, 3)]
    assert printed[-1].endswith(str(zeroshard.memory_report(model)))
