"""A test run's path through the engine, which ZEROSHARD_TEST_PATH names. See docs/internals/testing.md."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@dataclass(frozen=True)
class EnginePath:
    device: str
    backend: str
    # As if each rank had a host of its own: no shared memory, and a tree in which every rank but the last relays.
    across_hosts: bool


PATHS = {
    "cpu": EnginePath("cpu", "gloo", across_hosts=False),
    "cpu-hosts": EnginePath("cpu", "gloo", across_hosts=True),
    "sim": EnginePath("sim", "nccl", across_hosts=False),
    "sim-hosts": EnginePath("sim", "cpu:gloo,sim:nccl", across_hosts=True),
    "cuda": EnginePath("cuda", "nccl", across_hosts=False),
    "cuda-gloo": EnginePath("cuda", "gloo", across_hosts=False),
}
_name = os.environ.get("ZEROSHARD_TEST_PATH", "cpu")
if _name not in PATHS:
    raise pytest.UsageError(f"ZEROSHARD_TEST_PATH={_name} names no path. Choose one of {', '.join(PATHS)}.")
PATH = PATHS[_name]
DEVICE = PATH.device
SIMULATED = DEVICE == "sim"
ON_DEVICE = DEVICE != "cpu"


def enter():
    """Put this process, and every process that it starts, on the path."""
    if PATH.across_hosts:
        os.environ["ZEROSHARD_SHARED_MEMORY"] = "0"
    if SIMULATED:
        import simdevice  # noqa: F401

        folders = [TESTS, TESTS / "simdevice" / "autoload", os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)


def share_a_gpu(rank):
    """Let several NCCL ranks use one GPU. NCCL refuses that within a host, so each claims a host of its own.

    NCCL reads these variables at its first collective. It then sends over the loopback interface.
    """
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")


def cpu_only(reason):
    """For a test of something that exists only on the CPU."""
    return pytest.mark.skipif(ON_DEVICE, reason=reason)


def not_simulated(reason):
    """For a test of something that a GPU has, and the simulated device lacks."""
    return pytest.mark.skipif(SIMULATED, reason=reason)


def marked(cases, mark, *some):
    """The cases of a parametrized test, of which `some` get the mark."""
    assert set(some) <= set(cases)
    return [pytest.param(case, marks=[mark] if case in some else []) for case in cases]
