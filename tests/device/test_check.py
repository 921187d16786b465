"""`zeroshard check` on the simulated device."""

import pytest
from support.checking import check, outcomes
from support.paths import PATH

pytestmark = pytest.mark.skipif(PATH.across_hosts, reason="the check starts its own process group")


def test_it_passes():
    done = check()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 x simulated accelerator" in done.stdout and "skipped" not in done.stdout


@pytest.mark.parametrize("fault", ["wrong_divisor", "stale_shard", "missed_wait"])
def test_it_catches_a_planted_fault(fault):
    found = outcomes(check("--json", fault=fault, parts=["stage 2", "stage 3"]))
    assert [outcome for outcome, _ in found.values()] == ["FAILED", "FAILED"]
