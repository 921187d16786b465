"""The benchmark runs, on shrunken models. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("matplotlib")
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmark measures memory through /proc"),
    pytest.mark.timeout(170),
]

SYSTEMS = ["zero-redundancy", "fsdp2-reshard", "zeroshard-3"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Path:
    out = tmp_path_factory.mktemp("benchmark")
    options = ["--tiny", "--device", "cpu", "--rounds", "1", "--steps", "1", "--out", str(out), "--systems", *SYSTEMS]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "gpt", "slow-link", *options],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=160,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return out


@pytest.mark.parametrize("workload", ["gpt", "slow-link"])
@pytest.mark.long
def test_every_system_learns_the_same_and_meets_the_peer_of_its_stage(folder, workload):
    results = json.loads((folder / "results.json").read_text())
    if workload == "slow-link" and workload not in results["workloads"]:
        pytest.skip(next(note for note in results["notes"] if workload in note))
    summary = results["workloads"][workload]
    trials = {system: rounds[0] for system, rounds in summary["rounds"]["measurements"].items()}

    assert list(trials) == ["floor", *SYSTEMS]
    for system in SYSTEMS:
        assert trials[system]["losses"] == pytest.approx(trials["zero-redundancy"]["losses"], abs=1e-4)
        assert trials[system]["losses"][-1] < trials["floor"]["losses"][-1] - 0.01
        assert trials[system]["peak_bytes"] > 0
    peers = {comparison["system"]: comparison["fastest_peer"] for comparison in summary["comparisons"]}
    assert peers == {"zeroshard-3": "fsdp2-reshard"}


def test_it_writes_a_table_and_a_plot(folder):
    table = (folder / "results.md").read_text()

    assert all(f"| {system} " in table for system in SYSTEMS)
    assert "All losses agree" in table
    assert (folder / "results.png").read_bytes().startswith(b"\x89PNG")
