"""Whole scripts, from start to exit status."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from support.paths import DEVICE, PATH

SCRIPT = f"""
import os, sys, time, torch, torch.distributed as dist, zeroshard

DEVICE, BACKEND = {DEVICE!r}, {PATH.backend!r}

def main(rank, size, ending, store):
    if store:
        os.environ["LOCAL_RANK"] = str(rank)
        dist.init_process_group(BACKEND, init_method="file://" + store, rank=rank, world_size=size)
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    zeroshard.prepare(model, optimizer, stage=3, units=[torch.nn.Linear], timeout=3, device=DEVICE)
    for step in range(1 if ending in ("short", "raise") and rank == 1 else 2):
        if ending == "cut" and step == 1:
            dist.barrier()
        loss = model(torch.ones(300, device=DEVICE)).sum()
        if ending == "cut" and step == 1 and rank == 1:
            os.system("ip link set link1 down")
        loss.backward()
        optimizer.step()
    if ending == "raise":
        raise ValueError("a bad batch")
    if ending == "destroy":
        dist.destroy_process_group()
    if rank == 0:
        time.sleep(1)
        print("read", model.state_dict()["2.bias"].numel(), flush=True)
"""


# Ranks are forked from one process that has imported torch, and leave through the usual exit handlers.
LAUNCHER = """
import torch._dynamo
for ending, size in [("plain", 3), ("destroy", 2), ("short", 3), ("raise", 3)]:
    for rank in range(size):
        if os.fork() == 0:
            os.dup2(os.open(f"{ending}-{rank}", os.O_WRONLY | os.O_CREAT), 1)
            os.dup2(1, 2)
            main(rank, size, ending, os.path.abspath(ending + ".store"))
            sys.exit()
    with open(ending, "w") as file:
        file.write(str(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(size))))
torch.multiprocessing.start_processes(main, (2, "plain", os.path.abspath("store")), 2, start_method="fork")
"""


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """For each ending: the ranks' exit statuses, and what each printed."""
    folder = tmp_path_factory.mktemp("exits")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = ["timeout", "-s", "KILL", "150", sys.executable, "-c", SCRIPT + LAUNCHER]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    def outcome(ending):
        if ending == "multiprocessing":
            return done.returncode, done.stdout, done.stderr
        return (folder / ending).read_text(), [log.read_text() for log in sorted(folder.glob(f"{ending}-*"))]

    return outcome


@pytest.mark.parametrize(("ending", "size"), [("plain", 3), ("destroy", 2)])
@pytest.mark.long
def test_finished_ranks_serve_a_late_reader_and_all_exit_cleanly(ended, ending, size):
    assert ended(ending) == (str([0] * size), ["read 300\n", *[""] * (size - 1)])


def test_ranks_started_by_multiprocessing_serve_until_the_end_too(ended):
    assert ended("multiprocessing") == (0, "read 300\n", "")


@pytest.mark.parametrize(
    ("ending", "expected", "message"),
    [("short", [0, 1, 1], "rank 1 has left its loop"), ("raise", [1, 1, 1], "rank 1 has died of ValueError: a bad")],
)
def test_a_rank_that_ends_early_is_named(ended, ending, expected, message):
    statuses, logs = ended(ending)
    assert statuses == str(expected), logs
    for rank in (0, 2):
        assert f"ZeroshardError: {message}" in logs[rank], logs


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a link that reaches nothing else."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    names = [f"zeroshard-{os.getpid()}-{host}" for host in range(2)]
    if subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespaces")
    try:
        commands = [
            f"netns add {names[1]}",
            f"link add link0 netns {names[0]} type veth peer name link1 netns {names[1]}",
        ]
        for host, name in enumerate(names):
            commands += [f"-n {name} addr add 10.77.0.{host + 1}/24 dev link{host}"]
            commands += [f"-n {name} link set {link} up" for link in ("lo", f"link{host}")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.long
def test_a_link_cut_in_mid_step_is_named_on_both_hosts(two_hosts, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT + "main(int(os.environ['RANK']), 2, 'cut', None)")
    logs, launchers = [tmp_path / f"{host}.log" for host in range(2)], []
    for host, name in enumerate(two_hosts):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {host} --master-addr 10.77.0.1 --master-port 29500"
        with logs[host].open("w") as log:
            launchers.append(
                subprocess.Popen(
                    ["ip", "netns", "exec", name, sys.executable, *torchrun.split(), tmp_path / "train.py"],
                    env=os.environ | {"GLOO_SOCKET_IFNAME": f"link{host}", "OMP_NUM_THREADS": "1"},
                    stdout=log,
                    stderr=log,
                )
            )
    try:
        deadline = time.monotonic() + 120
        # torchrun reports a worker's failure once the worker has exited.
        while time.monotonic() < deadline and not all("exitcode" in log.read_text() for log in logs):
            time.sleep(0.2)
    finally:
        for launcher in launchers:
            launcher.terminate()
            try:
                launcher.wait(3)
            except subprocess.TimeoutExpired:
                launcher.kill()
                launcher.wait()
    for host, log in enumerate(logs):
        assert f"ZeroshardError: rank {1 - host} is unreachable" in log.read_text(), log.read_text()
        assert "exitcode: 1" in log.read_text()
