"""The programs that use checkpoints: the restart example, the demo and the benchmark."""

import argparse
import contextlib
import io
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import refused
from support.paths import DEVICE, cpu_only
from support.ranks import on_ranks
from torch.optim.optimizer import register_optimizer_step_post_hook

from zeroshard.cli.main import main
from zeroshard.demo.messages import Job, Step
from zeroshard.demo.train import train
from zeroshard.process.hardware import local_device

ROOT = Path(__file__).parents[2]
EXAMPLE = str(ROOT / "examples" / "restart.py")
SHORT = ["--steps", "6", "--save-every", "2"]


@cpu_only("the example trains on the CPU")
@pytest.mark.long
def test_a_job_that_loses_a_rank_under_torchrun_ends_with_the_weights_of_one_that_does_not(tmp_path):
    def undisturbed():
        with mock.patch.object(sys, "argv", [EXAMPLE, str(tmp_path / "undisturbed"), *SHORT]):
            runpy.run_path(EXAMPLE)

    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--max-restarts", "1", *place]
    command = [*torchrun, EXAMPLE, tmp_path / "disturbed", *SHORT, "--die-at", "4"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            on_ranks(2, undisturbed)
            output = job.communicate(timeout=150)[0]
        finally:
            job.terminate()  # torchrun then ends its ranks

    assert job.returncode == 0, output
    assert "resumed after step 2" in output
    one, other = ((tmp_path / name / "weights.safetensors").read_bytes() for name in ("disturbed", "undisturbed"))
    assert one == other


@cpu_only("the example trains on the CPU")
@pytest.mark.ranks(2, fresh=True)
def test_the_example_stops_at_a_signal_and_goes_on_to_the_same_weights(tmp_path):
    def run(name):
        with mock.patch.object(sys, "argv", [EXAMPLE, str(tmp_path / name), *SHORT]):
            runpy.run_path(EXAMPLE)
        return (tmp_path / name / "weights.safetensors").read_bytes()

    undisturbed = run("undisturbed")
    hook = register_optimizer_step_post_hook(lambda *_: dist.get_rank() and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        run("stopped")
    hook.remove()
    assert run("stopped") == undisturbed


@pytest.mark.ranks(2)
def test_the_demo_resumes_with_the_losses_of_a_run_that_never_stopped(tmp_path):
    def losses(steps, **folders):
        job = Job(bytes(range(200)), steps, stage=3, ranks=2, precision="fp32", device=DEVICE, **folders)
        with mock.patch("zeroshard.demo.train.SAMPLE_BYTES", 1):
            messages = list(train(job, dist.get_rank(), local_device()))
        return [(message.number, message.loss_share) for message in messages if isinstance(message, Step)]

    assert losses(1, save=tmp_path) + losses(4, resume=tmp_path) == losses(4)
    with refused("has made 1 steps already"):
        losses(1, resume=tmp_path)


def test_the_demo_says_at_once_that_there_is_nothing_to_resume(tmp_path, capsys):
    assert main(["demo", "--resume", str(tmp_path)]) == 1
    assert "There is no checkpoint in" in capsys.readouterr().err


@cpu_only("the benchmark is run for the CPU")
@pytest.mark.ranks(2, fresh=True, seconds=120)
def test_the_benchmark_times_both_systems(tmp_path):
    sys.path.insert(0, str(ROOT))
    from benchmarks import checkpoints

    options = argparse.Namespace(ranks=2, width=8, depth=1, rounds=1, device="cpu", json=True)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        checkpoints.compare(options, tmp_path, torch.device("cpu"))

    if dist.get_rank() == 0:
        results = json.loads(output.getvalue())
        for name in ("zeroshard", "torch"):
            assert results[name]["bytes"] > 12 * results["parameters"]  # the weights and both moments
            assert [len(times) for times in results[name]["seconds"].values()] == [1] * 4
        assert "| save |" in checkpoints.table(results, results["parameters"], options)
