"""A steady step stays short enough to read. `python -m simdevice.calls` lists all that runs in it."""

import pytest
from simdevice import calls


@pytest.mark.ranks(2, fresh=True)
def test_a_steady_step_takes_a_short_path_down_to_the_transport():
    step = calls.of_a_steady_step()
    assert len(step.files) <= 57 and len(step.functions) <= 330
    assert step.to_launch[-1] == "Launcher.launch" and len(step.to_launch) <= 10
    # comm/ never calls the engine, but to hand over the terms of a sum, and to merge two ranks' payloads.
    assert {callee for _, callee in step.upward} <= {"Sum.__call__", "_merge", "Reports.merge"}
