"""Where srun's variables put a rank, or a launcher. tests/cluster has the same under a real Slurm."""

import argparse
import os
from unittest import mock

import pytest

from zeroshard import ZeroshardError
from zeroshard.cli.launch import stated_places
from zeroshard.configfile import Launch
from zeroshard.process import slurm


def step(names="gpu[08-10]", by_host="1(x3)", tasks=3, task=2, local=0, host=2, **more):
    variables = {"STEP_NODELIST": names, "STEP_TASKS_PER_NODE": by_host, "STEP_NUM_TASKS": tasks, "PROCID": task}
    variables |= {"LOCALID": local, "NODEID": host, "JOB_ID": 4711, "STEP_ID": 0}
    environment = {f"SLURM_{name}": str(value) for name, value in variables.items()} | more
    return mock.patch.dict(os.environ, environment, clear=True)


def places(in_file=None, **given):
    options = dict.fromkeys(("ranks", "hosts", "host_rank", "address", "port")) | given
    return stated_places(argparse.Namespace(**options), in_file or Launch())


@pytest.mark.parametrize(
    ("names", "first"),
    [("gpu[08-11,14],big1", "gpu08"), ("a,b[1-2]", "a"), ("rack[2,4]-n[007-009].lab", "rack2-n007.lab"), ("x", "x")],
)
def test_the_address_is_the_first_hosts_name(names, first):
    with step(names):
        assert slurm.current_step().address == first


def test_each_task_becomes_a_rank_and_the_users_address_stays():
    with step(by_host="4(x2),2", tasks=10, task=9, local=1, MASTER_ADDR="10.0.0.1"):
        slurm.set_torchruns_variables()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
        assert [os.environ[name] for name in names] == ["9", "10", "1", "2", "10.0.0.1"]


@pytest.mark.parametrize(
    "changes", [{"RANK": "5"}, {"WORLD_SIZE": "1"}, {"tasks": 1, "by_host": "1", "host": 0}], ids=str
)
def test_a_launchers_rank_and_a_lone_task_are_left_alone(changes):
    with step(**changes):
        before = dict(os.environ)
        slurm.set_torchruns_variables()
        assert dict(os.environ) == before


def test_a_batch_script_is_no_task():
    with mock.patch.dict(os.environ, {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"}, clear=True):
        assert slurm.current_step() is None


def test_a_launcher_takes_its_options_first_then_sruns_hosts_and_then_the_file():
    with step():
        port = slurm.current_step().port
        file = Launch(ranks=24, hosts=3, host_rank=0, address="stale")
        assert places(file) == Launch(ranks=24, hosts=3, host_rank=2, address="gpu08", port=port)
        assert places(address="10.0.0.1", port=1234) == Launch(hosts=3, host_rank=2, address="10.0.0.1", port=1234)
        assert places(hosts=1) == Launch(hosts=1)
        with pytest.raises(ZeroshardError, match="num_machines: 1, but srun has 3 hosts"):
            places(Launch(hosts=1))


def test_several_launchers_on_a_host_are_refused_unless_they_are_separate_jobs():
    with step("gpu08", by_host="8", tasks=8, host=0):
        with pytest.raises(ZeroshardError, match="--ntasks-per-node=1"):
            places()
        assert places(hosts=1) == Launch(hosts=1)
