"""`zeroshard launch`, with real processes that meet on loopback."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import textwrap
import time
import warnings
from pathlib import Path

import pytest

from zeroshard import ZeroshardError
from zeroshard.cli.launch import place
from zeroshard.cli.launch_job import Job
from zeroshard.cli.main import main
from zeroshard.configfile import Launch

# Most scripts here import no torch, which would take longer than the rest of the test.
PRELUDE = """
import json, os, pathlib, signal, sys, time
RANK = int(os.environ["RANK"])
def mark(name, text=""):
    pathlib.Path(f".{name}{RANK}").write_text(text)
    os.rename(f".{name}{RANK}", f"{name}{RANK}")
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


class Launcher:
    """The command in a process of its own. It is forked, because a fresh one spends seconds importing torch."""

    names_the_interface = True

    def __init__(self, folder, name, arguments):
        self.logs = [folder / f"{name}.{stream}" for stream in ("out", "err")]
        self.process = multiprocessing.get_context("fork").Process(target=self._run, args=(folder, arguments))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
            self.process.start()

    def _run(self, folder, arguments):
        os.chdir(folder)
        if sys.platform == "linux" and self.names_the_interface:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        tempfile.tempdir = str(folder)  # A killed launcher cannot remove its own.
        with self.logs[0].open("a", buffering=1) as sys.stdout, self.logs[1].open("a", buffering=1) as sys.stderr:
            os.dup2(sys.stdout.fileno(), 1)
            os.dup2(sys.stderr.fileno(), 2)
            status = main(["launch", *map(str, arguments)])
        sys.exit(status)

    def send_signal(self, number):
        os.kill(self.process.pid, number)


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(script, *arguments):
        if script is not None:
            (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(script))
        started.append(Launcher(tmp_path, len(started), arguments))
        return started[-1]

    yield start
    for launcher in started:
        launcher.process.kill()
        launcher.process.join(60)


def finish(launcher):
    launcher.process.join(120)
    return launcher.process.exitcode, *(log.read_text() for log in launcher.logs)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_script_starts_as_under_python_with_its_arguments_untouched(launch, tmp_path):
    (tmp_path / "sibling.py").write_text("VALUE = 7")
    arguments = ["--ranks", "9", "--ho", "--", "two words", "", "-m", "--help", "--version"]
    script = """
        import sibling
        os.write(1, json.dumps([RANK, __name__, sys.argv[1:], sibling.VALUE, "torch" in sys.modules]).encode() + b"\\n")
    """
    status, out, err = finish(launch(script, "--ranks", 2, "train.py", *arguments))
    assert (status, err) == (0, "")
    assert sorted(map(json.loads, out.splitlines())) == [[rank, "__main__", arguments, 7, False] for rank in (0, 1)]


def test_two_hosts_take_their_ranks_and_options_from_a_file(launch, tmp_path):
    port = free_port()
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}}')
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.yaml").write_text(
        "distributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config: {deepspeed_config_file: ds.json}\n"
        f"num_processes: 2\nnum_machines: 2\nmachine_rank: 0\nmain_process_ip: 127.0.0.1\nmain_process_port: {port}\n"
    )
    script = """
        import torch, torch.distributed as dist
        from zeroshard.config import resolve
        os.chdir("/")
        config = resolve(None, {})
        dist.init_process_group("gloo")
        total = torch.tensor(RANK + 1)
        dist.all_reduce(total)
        print(RANK, total.item(), config.stage, config.precision)
        dist.destroy_process_group()
    """
    first = launch(script, "--config", "jobs/job.yaml", "train.py")
    second = launch(None, "--config", "jobs/job.yaml", "--host-rank", 1, "-m", "train")
    assert [finish(host)[:2] for host in (first, second)] == [(0, "0 3 3 bf16\n"), (0, "1 3 3 bf16\n")]


def test_hosts_without_numbers_get_them_from_the_rendezvous(launch, tmp_path):
    (tmp_path / "job.yaml").write_text("num_processes: 4\nnum_machines: 2\nrdzv_backend: c10d\n")
    arguments = ["--config", "job.yaml", "--address", "127.0.0.1", "--port", free_port(), "train.py"]
    hosts = [launch('mark("world", os.environ["WORLD_SIZE"])', *arguments), launch(None, *arguments)]
    assert [finish(host)[0] for host in hosts] == [0, 0]
    assert [(tmp_path / f"world{rank}").read_text() for rank in range(4)] == ["4"] * 4


def test_the_first_error_is_shown_last_and_once(launch):
    script = """
        import atexit
        mark("up")
        for rank in range(4):
            wait_for(f"up{rank}")
        if RANK == 0:  # The earliest by the clock, but only an echo of another rank's failure.
            atexit.register(lambda: (mark("failed"), wait_for("failed3")))
            raise RuntimeError("Connection closed by peer")
        wait_for({1: "failed2", 2: "failed0", 3: "failed1"}[RANK])
        atexit.register(lambda: (mark("failed"), wait_for("failed3")))
        raise KeyError("an" + "other") if RANK == 3 else ValueError("the " + "cause")
    """
    status, _, err = finish(launch(script, "--ranks", 4, "train.py"))
    assert status == 1
    assert err.endswith("ValueError: the cause\n")
    assert (err.count("the cause"), err.count("Traceback")) == (1, 1)
    assert "rank 2 failed first: it exited with status 1 (so did rank 1)" in err
    assert "later, on rank 3: KeyError: 'another'" in err
    assert "peer" not in err
    assert "runpy" not in err


@pytest.mark.parametrize(
    ("death", "status", "message"),
    [("sys.exit(7)", 7, "exited with status 7"), ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL")],
)
def test_a_ranks_exit_status_is_the_jobs(launch, death, status, message):
    result = finish(launch(f"{death} if RANK == 1 else time.sleep(100)", "--ranks", 2, "train.py"))
    assert result[0] == status
    assert result[2].startswith(f"zeroshard: rank 1 failed first: it {message}")


def test_signals_reach_every_rank(launch, tmp_path):
    script = """
        signal.signal(signal.SIGUSR1, lambda *_: mark("notice"))
        signal.signal(signal.SIGTERM, lambda *_: (mark("saved"), sys.exit()))
        mark("up")
        time.sleep(100)
    """
    process = launch(script, "--ranks", 2, "train.py")
    for awaited, number in [("up?", signal.SIGUSR1), ("notice?", signal.SIGTERM)]:
        wait_until(lambda awaited=awaited: len(list(tmp_path.glob(awaited))) == 2)
        process.send_signal(number)
    assert finish(process) == (143, "", "zeroshard: stopped by SIGTERM\n")
    assert len(list(tmp_path.glob("saved?"))) == 2


def test_ranks_get_their_grace_to_save_and_no_more(launch, tmp_path):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(100 if RANK else 0.5), mark("saved"), sys.exit()))
        mark("up")
        time.sleep(100)
    """
    process = launch(script, "--ranks", 2, "--grace", 2, "train.py")
    wait_until(lambda: len(list(tmp_path.glob("up?"))) == 2)
    process.send_signal(signal.SIGTERM)
    status, _, err = finish(process)
    assert (status, [path.name for path in tmp_path.glob("saved?")]) == (143, ["saved0"])
    assert "ranks still ran 2 seconds after the signal" in err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process that its parent has died")
def test_no_rank_outlives_a_killed_launcher(launch, tmp_path):
    process = launch('mark("up", str(os.getpid())); time.sleep(300)', "--ranks", 1, "train.py")
    wait_until((tmp_path / "up0").exists)
    status = Path("/proc", (tmp_path / "up0").read_text(), "status")
    process.send_signal(signal.SIGKILL)

    def gone():
        with contextlib.suppress(OSError):
            return "zombie" in status.read_text()
        return True

    wait_until(gone)
    assert finish(process)[0] == -signal.SIGKILL


@pytest.mark.parametrize("has_a_port", [False, True])
def test_a_job_on_one_host_listens_on_loopback_alone(launch, monkeypatch, has_a_port):
    monkeypatch.setattr(Launcher, "names_the_interface", False)
    script = """
    import psutil, torch, zeroshard
    zeroshard.prepare(torch.nn.Linear(2, 2))
    sockets = [each for pid in (os.getpid(), os.getppid()) for each in psutil.Process(pid).net_connections()]
    sys.stdout.write("".join(f"{each.laddr.ip} " for each in sockets if each.status == psutil.CONN_LISTEN))
    """
    status, out, err = finish(launch(script, "--ranks", 2, *["--port", free_port()] * has_a_port, "train.py"))
    assert status == 0, err
    assert len(out.split()) == 4 and set(out.split()) == {"127.0.0.1"}


def test_a_port_in_use_is_named(launch):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        status, _, err = finish(launch("", "--ranks", 1, "--port", port, "train.py"))
    assert status == 1
    assert err.splitlines()[-1].startswith(f"zeroshard: error: The job could not meet at 127.0.0.1:{port}")


def test_a_mistake_is_reported_before_any_rank_starts(tmp_path, capsys):
    (tmp_path / "ds.json").write_text('{"sequence_parallel_size": 2}')
    for arguments, message in [
        ([], "no script to run"),
        ([str(tmp_path / "absent.py")], "no script"),
        (["--config", str(tmp_path / "ds.json"), "-m", "this"], "sequence_parallel_size"),
        (["--grace", "-1", "-m", "this"], "--grace"),
    ]:
        assert main(["launch", *arguments]) == 1
        assert message in capsys.readouterr().err


def test_one_host_meets_on_loopback_whatever_address_the_file_names():
    assert place(Launch(ranks=4, host_rank=0, address="elsewhere.invalid")) == Job(4, 1, None, "127.0.0.1", 0)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (Launch(ranks=0), "cannot have 0 ranks"),
        (Launch(ranks=3, hosts=2), "do not divide"),
        (Launch(ranks=2, hosts=2, host_rank=0), "--address"),
        (Launch(ranks=2, hosts=2, address="127.0.0.1"), "--host-rank"),
        (Launch(ranks=2, hosts=2, host_rank=2), "from 0 to 1"),
        (Launch(ranks=1, port=70000), "no port"),
    ],
)
def test_an_impossible_placement_is_refused(stated, message):
    with pytest.raises(ZeroshardError, match=message):
        place(stated)
