"""`zeroshard check`, and `zeroshard --version`."""

import importlib.metadata
import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support.checking import check, outcomes

import zeroshard
from zeroshard.check.page import Page
from zeroshard.check.parts import PARTS
from zeroshard.check.results import Outcome, Result
from zeroshard.cli.main import main


def test_it_passes_on_two_ranks_whatever_the_launcher_has_set_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROSHARD_OPTIONS", json.dumps(["precision=bf16"]))
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    command = [sys.executable, "-m", "zeroshard", "check", "--folder", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)

    assert done.returncode == 0, done.stdout + done.stderr
    for expected in (f"zeroshard {zeroshard.__version__}, torch {torch.__version__}", "NCCL_DEBUG=WARN", "of FSDP2's"):
        assert expected in done.stdout
    assert done.stdout.count(" passed ") == len(PARTS)
    assert done.stdout.endswith("The check has passed.\n")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("fault", ["wrong_divisor", "stale_shard", "missed_wait"])
def test_it_catches_a_planted_fault_and_goes_on(fault):
    done = check("--json", fault=fault, parts=["stage 2", "stage 3, AdamW"])
    found = outcomes(done)

    assert done.returncode == 1
    assert found["stage 2"][0] == "FAILED" and "are off by" in found["stage 2"][1]
    assert found["stage 3, AdamW"][0] == "FAILED" or fault == "missed_wait"  # here stage 3 maps the others' shards


@pytest.mark.parametrize(
    ("fault", "outcome", "cause"),
    [("error_on_one_rank", "FAILED", "rank 1 raised OSError: the disk is on fire"), ("hang_on_one_rank", "TIMED", "")],
)
def test_an_error_or_a_hang_ends_it_with_the_part_and_what_to_try(fault, outcome, cause):
    done = check(fault=fault, parts=["saving and resuming", "a step at stage 3"], seconds=None if cause else 8)
    lines = {line[:27].strip(): line[27:] for line in reversed(done.stdout.splitlines())}

    assert done.returncode == 1
    assert lines["saving and resuming"].startswith(outcome) and cause in lines["saving and resuming"]
    assert lines["a step at stage 3"].startswith("not run")
    assert "saving and resuming: Check the room" in done.stdout
    assert "in _resuming" in done.stderr


def test_a_job_that_fails_after_its_last_part_has_not_passed():
    results = {part.title: Result(Outcome.PASSED) for part in PARTS}
    assert Page(2, 1, {}, {}, results, status=0).as_data()["passed"]
    assert not Page(2, 1, {}, {}, results, status=134).as_data()["passed"]


@pytest.mark.parametrize(
    ("arguments", "gpus", "message"),
    [
        (["--ranks", "0"], 0, "from 1 up"),
        (["--ranks", "3"], 2, "need a GPU each"),
        (["--hosts", "2"], 0, "need an address"),
        (["--folder", "/no/such/folder"], 0, "Give another as --folder"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(arguments, gpus, message, capsys):
    with mock.patch.object(torch.accelerator, "device_count", return_value=gpus):
        assert main(["check", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"zeroshard {importlib.metadata.version('zeroshard')}\n"
