"""Jobs under a real Slurm and a real Ray. Each starts its servers in namespaces of its own, which needs root."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
APART = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Name lookups need an address besides loopback's. It leads nowhere.
NETWORK = 'ip link set lo up && ip link add own type veth && ip address add 10.9.9.1/24 dev own && exec "$@"'
needs_slurm = pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs Debian's slurmctld, slurmd, slurm-client")


def run_apart(folder, *command):
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*APART, "true"]).returncode:
        pytest.skip("needs `unshare`, `ip` and root")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    command = [*APART, "sh", "-c", NETWORK, "sh", *command]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_slurm
@pytest.mark.parametrize(
    ("tasks", "launcher", "ranks"), [(3, [], 3), (2, ["-m", "zeroshard", "launch", "--ranks", "4"], 4)], ids=str
)
def test_under_srun_prepare_and_launch_find_the_other_ranks(tasks, launcher, ranks, tmp_path):
    srun = ["srun", "--nodes=2", f"--ntasks={tasks}", sys.executable, *launcher, HERE / "job.py"]
    printed = run_apart(tmp_path, "bash", HERE / "slurm.sh", *srun)
    assert sorted(re.findall(rf"rank (\d) of {ranks} has trained", printed)) == list(map(str, range(ranks)))


@needs_slurm
def test_under_srun_the_check_passes_on_both_hosts(tmp_path):
    srun = ["srun", "--nodes=2", sys.executable, "-m", "zeroshard", "check"]
    printed = run_apart(tmp_path, "bash", HERE / "slurm.sh", *srun)
    assert printed.count("on 2 rank(s) and 2 host(s)") == printed.count("The check has passed.") == 2


def test_prepare_works_within_a_ray_actor(tmp_path):
    assert "the actors have trained" in run_apart(tmp_path, sys.executable, HERE / "actors.py")
