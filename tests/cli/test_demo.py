"""`zeroshard demo`, run as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from zeroshard.cli.main import main
from zeroshard.demo.text import BATCH_SIZE, CONTEXT, batch

pytestmark = pytest.mark.timeout(120)
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")

DEMO = [sys.executable, "-m", "zeroshard", "demo"]
ON_THE_CPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
LOOPBACK = {"0100007F", "00000000000000000000000001000000", "0000000000000000FFFF00000100007F"}


def demo(*options: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([*DEMO, *options], env=ON_THE_CPU, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done


def test_the_loss_falls_and_each_rank_holds_about_half():
    result = json.loads(demo("--json", "--steps", "12").stdout)

    assert len(result["losses"]) == 12
    assert result["losses"][-1] < 0.8 * result["losses"][0]
    assert [memory["rank"] for memory in result["memory"]] == [0, 1]
    whole = result["unsharded_model_state_bytes"]
    assert all(0.4 * whole < memory["model_state_bytes"] < 0.7 * whole for memory in result["memory"])


def test_a_person_sees_progress_a_sample_of_their_text_and_the_memory(tmp_path):
    text = tmp_path / "shortest.txt"
    text.write_bytes(("caf\N{LATIN SMALL LETTER E WITH ACUTE} au lait, " * 9).encode("latin-1")[: CONTEXT + 1])

    done = demo("--text", str(text), "--steps", "2", "--ranks", "1", "--stage", "1")

    assert re.search(r"2/2 .*loss \d\.\d+, [\d,]+ tokens/s", done.stderr)
    assert " au lait, " in done.stdout
    assert re.search(r"unsharded +[\d.]+ MB.*\n +rank 0 +[\d.]+ MB", done.stdout)


@pytest.mark.parametrize("ranks", [2, 3, BATCH_SIZE])
def test_a_step_has_the_same_batch_at_any_number_of_ranks(ranks):
    tokens = torch.arange(10_000)
    inputs, targets = batch(tokens, step=7, rank=0, ranks=1)

    assert torch.equal(torch.cat([batch(tokens, 7, rank, ranks)[0] for rank in range(ranks)]), inputs)
    assert torch.equal(targets, inputs + 1)
    assert not torch.equal(batch(tokens, step=8, rank=0, ranks=1)[0], inputs)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b" \n" * 100, "is empty"),
        (b"x" * CONTEXT, "too short"),
        (bytes(range(256)), "binary"),
        (bytes(range(128, 256)), "binary"),
    ],
    ids=["missing", "empty", "blank", "short", "nul", "undecodable"],
)
def test_an_unusable_text_is_refused_in_one_line(tmp_path, capsys, content, complaint):
    text = tmp_path / "input.txt"
    if content is not None:
        text.write_bytes(content)

    assert main(["demo", "--json", "--text", str(text)]) == 1

    output, errors = capsys.readouterr()
    (line,) = errors.splitlines()
    assert str(text) in line and complaint in line
    assert output == ""


@pytest.mark.parametrize(
    "option", ["--steps=0", "--steps=-3", "--steps=1.5", "--ranks=0", "--stage=4", "--precision=8"]
)
def test_a_bad_number_is_refused_by_name(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", option])

    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


def test_more_ranks_than_sequences_are_refused(capsys):
    assert main(["demo", "--ranks", "1000"]) == 1
    assert f"at most {BATCH_SIZE}" in capsys.readouterr().err


class RunningDemo:
    """A long demo in a process group of its own, as a shell starts it."""

    def __init__(self, folder: Path, *options: str) -> None:
        self.temporary, self.log = folder / "temporary", folder / "log"
        self.temporary.mkdir()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*DEMO, "--steps", "100000", *options],
                env={**ON_THE_CPU, "TMPDIR": str(self.temporary)},
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # Tests that run in the background inherit an ignored SIGINT, which a terminal's job does not.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def ranks(self) -> list[int]:
        members = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
                if int(group) == self.process.pid and state != "Z":
                    members.append(int(stat.parent.name))
        return sorted(member for member in members if member != self.process.pid)

    def wait_for(self, condition) -> None:
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)

    def wait_for_training(self) -> None:
        self.wait_for(lambda: "tokens/s" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def assert_nothing_is_left(self) -> None:
        assert self.ranks() == []
        assert list(self.temporary.glob("zeroshard-demo-*")) == []
        assert "Traceback" not in self.log.read_text()


@pytest.fixture
def running(tmp_path, request) -> Iterator[RunningDemo]:
    job = RunningDemo(tmp_path, *getattr(request, "param", ()))
    yield job
    for rank in job.ranks():
        os.kill(rank, signal.SIGKILL)
    job.process.kill()
    job.process.wait()


def local_addresses(process: int) -> set[str]:
    """Of the process's TCP sockets, as the kernel writes them."""
    sockets = set()
    for descriptor in Path(f"/proc/{process}/fd").iterdir():
        with suppress(OSError):
            sockets.add(os.readlink(descriptor))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in sockets}


@needs_proc
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_ctrl_c_or_sigterm_leaves_nothing_behind(running, send, number):
    running.wait_for(lambda: len(running.ranks()) == 2)

    send(running.process.pid, number)

    assert running.process.wait(30) == 128 + number
    running.assert_nothing_is_left()


@needs_proc
@pytest.mark.parametrize("running", [("--save", "saved")], indirect=True)
def test_with_a_folder_ctrl_c_saves_before_it_stops(running, tmp_path):
    running.wait_for_training()

    os.killpg(running.process.pid, signal.SIGINT)

    assert running.process.wait(60) == 128 + signal.SIGINT
    assert "stopped and saved after" in running.log.read_text()
    assert main(["verify", str(tmp_path / "saved")]) == 0
    running.assert_nothing_is_left()


@needs_proc
def test_ranks_use_loopback_alone_and_leave_when_the_command_is_killed(running):
    running.wait_for_training()
    addresses = set().union(*map(local_addresses, [running.process.pid, *running.ranks()]))
    assert addresses and addresses <= LOOPBACK

    running.process.kill()

    running.wait_for(lambda: not running.ranks())
    running.assert_nothing_is_left()


@needs_proc
def test_a_rank_that_dies_ends_the_job_with_the_cause(running):
    running.wait_for(lambda: len(running.ranks()) == 2)

    os.kill(running.ranks()[-1], signal.SIGKILL)

    assert running.process.wait(60) == 1
    assert re.search(r"error: Rank \d was killed by SIGKILL", running.log.read_text())
    running.assert_nothing_is_left()
