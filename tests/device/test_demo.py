"""`zeroshard demo` on the simulated device, beside the same run on the CPU."""

import json
import os
import subprocess
import sys

import pytest
from support.paths import PATH

pytestmark = pytest.mark.skipif(PATH.across_hosts, reason="the demo starts its own process group")


def demo(environment):
    command = [
        sys.executable,
        "-m",
        "zeroshard",
        "demo",
        "--ranks",
        "2",
        "--steps",
        "8",
        "--precision",
        "fp32",
        "--json",
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_its_losses_are_the_cpus_and_each_device_holds_half():
    on_device = demo(os.environ)
    on_cpu = demo(os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})

    assert (on_device["device"], on_device["stage"], on_cpu["device"]) == ("sim", 3, "cpu")
    assert on_device["losses"] == pytest.approx(on_cpu["losses"], abs=1e-5)
    for memory in on_device["memory"]:
        assert memory["model_state_bytes"] == pytest.approx(on_device["unsharded_model_state_bytes"] / 2, rel=0.01)
        assert memory["peak_bytes"] > memory["model_state_bytes"]
