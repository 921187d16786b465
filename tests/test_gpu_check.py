"""`make gpu`, apart from its steps themselves, which `make gpu-sim` runs."""

import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import card, gpu
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
HANGS_WITH_A_CHILD = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
print(child.pid)
time.sleep(100)
"""


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.skipif(sys.platform != "linux", reason="finds the child through /proc")
def test_a_step_that_hangs_is_ended_with_its_ranks_and_the_later_ones_run(tmp_path):
    steps = gpu.Steps(tmp_path, seconds=100, machine="A machine.")
    show_summary = f"print(open({str(tmp_path / 'summary.md')!r}).read())"

    assert not steps.run("hangs", "first.log", 0.02, ["-c", HANGS_WITH_A_CHILD])
    assert not steps.run("fails", "second.log", 0.5, ["-c", "raise SystemExit(3)"])
    assert steps.run("looks", "third.log", 0.5, ["-c", show_summary])

    while is_running(int((tmp_path / "first.log").read_text().split()[0])):
        time.sleep(0.01)
    meanwhile = (tmp_path / "third.log").read_text()
    assert all(row in meanwhile for row in ("| hangs | ran out of time |", "| fails | failed |", "| looks | running |"))
    assert "| looks | passed |" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    ("gpus", "nccl_shares", "jobs"), [(1, True, "nccl-shared nccl"), (1, False, "gloo nccl"), (8, None, "nccl")]
)
def test_two_ranks_share_one_gpu_over_nccl_or_else_over_gloo(tmp_path, gpus, nccl_shares, jobs):
    given = {}

    def run(title, log, share, arguments, **variables):
        given[log] = variables
        return nccl_shares if log == "sharing.log" else True

    assert gpu.run_all(mock.Mock(run=run), gpus, tiny=False, folder=tmp_path)
    assert ("sharing.log" in given) == (gpus == 1)
    assert given["tests.log"]["ZEROSHARD_TEST_JOBS"] == jobs


@pytest.mark.parametrize(("ranks", "host", "billions"), [(1, 100e9, 2.8), (8, 1500e9, 7.9), (8, 50e9, 2.0)])
def test_the_benchmarks_model_fills_a_card_of_80_gb_unless_the_host_is_too_small(ranks, host, billions):
    workload = WORKLOADS["card"]
    with (
        mock.patch.object(torch.accelerator, "get_memory_info", return_value=(80e9, 80e9)),
        mock.patch.object(card.meter, "capacity", return_value=host),
    ):
        depth = card.depth_that_fills(workload, ranks)

    assert workload.parameters(workload.sizes | {"depth": depth}) == pytest.approx(billions * 1e9, rel=0.05)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no GPU")
def test_in_an_environment_with_torch_it_installs_nothing_and_says_that_there_is_no_gpu(tmp_path):
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"VENV={tmp_path / 'venv'}", "ARGS="]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)

    assert done.returncode and "finds no GPU" in done.stderr
    assert not (tmp_path / "venv").exists()
